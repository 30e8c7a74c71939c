import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfix
from tests.passes.forms import Fixed, Node, floats

TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [("nearest", (3, 4, 5)), ("linear", (3, 4, 5)), ("linear", (4, 5)), ("cubic", (4, 5)), ("linear", (1, 5))],
)
def test_grid_sample(mode, sizes, padding_mode, align_corners):
    x, grid = floats(2, 3, *sizes), 1.5 * floats(2, *[5] * len(sizes), len(sizes))
    given = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    Node("GridSample", x, grid, dynamic=[0, 1, 2], **given).check("grid-sample-by-gather", tolerance=3e-5)


def test_grid_sample_outside_an_image_with_an_infinite_border():
    x, grid = np.full((1, 1, 2, 2), np.inf, np.float32), np.full((1, 1, 1, 2), 9, np.float32)
    Node("GridSample", x, grid).check("grid-sample-by-gather", np.zeros((1, 1, 1, 1), np.float32))


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize(
    "interpolation",
    [
        {"mode": "nearest"},
        {"mode": "nearest", "nearest_mode": "floor"},
        {"mode": "nearest", "nearest_mode": "ceil"},
        {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
        {"mode": "linear"},
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
        {"mode": "linear", "antialias": 1, "exclude_outside": 1},
        {"mode": "cubic", "antialias": 1},
    ],
    ids=str,
)
def test_resize(interpolation, transformation):
    x, given = floats(2, 2, 11, 7), {"coordinate_transformation_mode": transformation, **interpolation}
    Node("Resize", x, None, Fixed([1, 1, 0.37, 2], np.float32), dynamic=[2], **given).check("resize-by-gather")
    Node("Resize", x, None, None, np.array([2, 2, 17, 1]), dynamic=[3], **given).check("resize-by-gather")


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_resize_of_some_axes(policy):
    given = {"mode": "linear", "axes": [-1, 2], "keep_aspect_ratio_policy": policy}
    node = Node("Resize", floats(1, 2, 5, 8), None, None, Fixed([5, 9]), dynamic=[2], **given)
    want = ReferenceEvaluator(node.model).run(None, node.feeds)
    node.check("resize-by-gather", *want)
    assert onnxfix.check(node.model, target="cpu@1.32").ok == (node.in_ort()[0].shape == want[0].shape)


@pytest.mark.parametrize(
    ("mode", "scales"), [("linear", [2]), ("linear", [1, 2, 2, 2]), ("cubic", [1, 1, 2]), ("cubic", [1, 2, 0.5, 1])]
)
def test_resize_along_axes_that_no_kernel_takes(mode, scales):
    node = Node("Resize", floats(*[4] * len(scales)), None, Fixed(scales, np.float32), mode=mode)
    assert not onnxfix.check(node.model, target="cpu@1.32").ok
    node.check("resize-by-gather", *ReferenceEvaluator(node.model).run(None, node.feeds))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("amounts", [(1, 2), (9, 7), (-1, 5), (3, -2), (0, 0)])
def test_pad(mode, amounts):
    x, (begin, end) = floats(3, 4), amounts
    fill = {"constant_values": 7} if mode == "constant" else {}
    cropped = x[:, max(-begin, 0) : 4 + min(end, 0)]
    want = np.pad(cropped, [(0, 0), (max(begin, 0), max(end, 0))], mode, **fill)
    for pads, axes in ((Fixed([0, begin, 0, end]), None), (Fixed(amounts), Fixed([-1])), (amounts, [-1])):
        Node("Pad", x, pads, np.float32(7), axes, mode=mode, dynamic=[1]).check("pad-by-gather", want)


def as_pairs(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)


@pytest.mark.parametrize("length", [None, 4, 11])
@pytest.mark.parametrize("axis", [0, -2])
def test_dft(axis, length):
    x = floats(6, 2, 7, 2)
    signal, along = x[..., 0] + 1j * x[..., 1], axis + (axis < 0)

    def check(given, want, **kind):
        Node("DFT", given, length and Fixed(length), Fixed(axis), dynamic=[1], **kind).check("dft-by-matmul", want)

    check(x, as_pairs(np.fft.fft(signal, length, along)))
    check(x, as_pairs(np.fft.ifft(signal, length, along)), inverse=1)
    check(x[..., :1].copy(), as_pairs(np.fft.fft(signal.real, length, along)))
    check(x[..., :1].copy(), as_pairs(np.fft.rfft(signal.real, length, along)), onesided=1)
    check(x, as_pairs(np.fft.irfft(signal, length, along))[..., :1], inverse=1, onesided=1)


@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (1, 0), (2, 0)])
@pytest.mark.parametrize("hop", [Fixed(3), np.int32(5)])
def test_stft(parts, onesided, hop):
    x = floats(2, 41, parts)
    Node("STFT", x, hop, floats(10), onesided=onesided, dynamic=[1]).check("stft-by-matmul")
    length = Fixed(8, getattr(hop, "dtype", None))
    Node("STFT", x, hop, None, length, onesided=onesided, dynamic=[0, 1]).check("stft-by-matmul")
