"""The faults that only a GPU shows: their conditions spare ordinary models, and their repairs are no disguises."""

import onnx
import pytest

import onnxfix
from onnxfix.legality.example import Example
from onnxfix.runtimes.ort.cuda.quirks import elementwise, normalization, resize
from tests.helpers import NEWEST, OLD, assert_same, ops, run

ANTIALIAS = '(float[1, 3, 4, 4] x) => (y) { y = Resize<mode = "linear", antialias = 1>(x, "", by) }'
HEALTHY = {
    "antialias-upwards": Example(18, ANTIALIAS, by=[1.0, 1, 2, 2]),
    "whole-upsample": Example(9, "(float[n, 3, 4, 4] x) => (y) { y = Upsample(x, by) }", by=[1.0, 1, 2, 3]),
    "crop-at-run-time": Example(
        13,
        """(float[1, 1, 4, 4] x, float[8] roi) => (y) {
        y = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, roi, by) }""",
        by=[1.0, 1, 2, 2],
    ),
    "mean-of-features": Example(
        13, "(float16[n, 8, 56, 56] x) => (y) { r = Relu(x) y = ReduceMean<axes = [2, 3]>(r) }"
    ),
    "mean-by-cudnn": Example(13, "(float16[2, 70000, 2] x) => (y) { y = ReduceMean<axes = [1]>(x) }"),
    "norm-of-dynamic-axis": Example(13, "(float[2, n] x) => (y) { r = Relu(x) y = ReduceL2<axes = [1]>(r) }"),
    "even-gelu": Example(20, '(float16[3, 2] x) => (y) { y = Gelu<approximate = "tanh">(x) }'),
    "dynamic-batch": Example(14, "(float[n, 2] x) => (y) <float[2] p> { y = BatchNormalization(x, p, p, p, p) }"),
    "dynamic-image": Example(14, "(float[n, 2, h, w] x) => (y) <float[2] p> { y = BatchNormalization(x, p, p, p, p) }"),
    "detections-through-a-conv": Example(
        14,
        """(float[5, 2, 3] x, bool[5] keep) => (y) <float[2] p, float[2, 2, 1] w> {
        kept = Compress<axis = 0>(x, keep) c = Conv(kept, w) y = BatchNormalization(c, p, p, p, p) }""",
    ),
    "stride-of-two": Example(
        13,
        """(float[n, 1, h, w] x) => (y) <float[1, 1, 1, 1] k> {
        y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, k) }""",
    ),
    "stored-bias": Example(
        14, "(float[t, 1, 2] x) => (y) <float[1, 2, 2] w, float[1, 4] b> { y = RNN<hidden_size = 2>(x, w, w, b) }"
    ),
}
CAUSAL = "(float[1, 2, 4, 8] x) => (y) { y = Attention<is_causal = 1>(x, x, x) }"


def example_of(module, words):
    return next(quirk.example for quirk in module.QUIRKS if words in quirk.message)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_neighbour_of_a_fault_stays(name):
    result = onnxfix.repair(HEALTHY[name].model(), target=["cuda@1.23", "cuda@1.32"], verify=False)
    assert result.ok and not result.changed


def test_a_causal_attention_moves_to_the_opset_that_has_a_kernel():
    result = onnxfix.repair(Example(25, CAUSAL).model(), target="cuda@1.32", verify=False)
    assert result.ok and ops(result.model) == {"Attention": 1} and result.model.opset_import[0].version == 24


@pytest.mark.parametrize(
    ("given", "selection"),
    [
        ("float[5, 2] all, bool[5] keep", "x = Compress<axis = 0>(all, keep)"),
        ("float[5, 2, 2, 2, 2] all, bool[5] keep", "x = Compress<axis = 0>(all, keep)"),
        ("float[1, 2, t] x", ""),
    ],
)
def test_a_batch_norm_that_can_be_empty_leaves_cudnn(given, selection):
    text = f"({given}) => (y) <float[2] p> {{ {selection} y = BatchNormalization(x, p, p, p, p) }}"
    result = onnxfix.repair(Example(14, text).model(), target="cuda@1.32", verify=False)
    assert result.ok and "BatchNormalization" not in ops(result.model)


def test_an_upsample_by_a_fraction_becomes_a_resize():
    example = example_of(resize, "rounds its scales up")
    repaired = onnxfix.repair(example.model(), target="cuda@1.17", verify=False).model
    assert ops(repaired) == {"Resize": 1}
    assert_same(run(repaired, example.feeds()), run(example.model(), example.feeds()))


@pytest.mark.parametrize(
    ("words", "version", "kernel"),
    [
        ("odd number", OLD, "FastGelu"),
        ("odd number", NEWEST, "FastGelu"),
        ("into FastGelu", OLD, "FastGelu"),
        ("into FastGelu", NEWEST, "FastGelu"),
        ("reads past its end", NEWEST, "LayerNormalization"),
    ],
)
def test_the_optimizer_does_not_bring_the_kernel_back(words, version, kernel, release, tmp_path):
    example = example_of(elementwise if kernel == "FastGelu" else normalization, words)
    repaired = onnxfix.repair(example.model(), target=f"cuda@{version}", verify=False).save(tmp_path / "m.onnx")
    release(version).place(repaired, "cuda", save_as=tmp_path / "optimized.onnx")
    assert kernel not in ops(onnx.load(tmp_path / "optimized.onnx"))
