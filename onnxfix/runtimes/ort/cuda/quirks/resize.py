"""The CUDA provider's quirks in GridSample, Resize and Upsample."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, type_name
from onnxfix.legality.conditions.operands import fixed, operand
from onnxfix.legality.conditions.resize import is_linear_in_integers, known_scales
from onnxfix.legality.example import Example
from onnxfix.legality.folding import is_known_at_load
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.quirks.resize import is_channels_last, may_scale_to_the_same_size
from onnxfix.runtimes.ort.releases import releases


def _scale(node: ir.Node, axis: int) -> float:
    """The scale of an axis that is counted from the back, or 0 if it is not known."""
    scales = None if attribute(node, "axes") else known_scales(node)
    if scales and len(scales) >= -axis:
        return scales[axis]
    old, new = fixed(node, 0, axis), (dims(node.outputs[0]) or (None,) * 3)[axis:][0]
    return new / old if old and isinstance(new, int) else 0


def _has_faulty_antialiasing(node: ir.Node) -> frozenset[Release] | bool:
    """The kernel filters one axis at a time, with threads for the final size only and a buffer for one image."""
    if attribute(node, "mode") != "linear" or not attribute(node, "antialias"):
        return False
    if rank(node.inputs[0]) in (3, 5):
        return _scale(node, -3) != 1 or _scale(node, -2) < 1  # the last pass takes the old depth for the new
    is_batched = rank(node.inputs[0]) != 2 and fixed(node, 0, 0) != 1
    # From 1.27 on, images of floats take a single pass.
    two_passes = releases("cuda") if "int" in (type_name(node.inputs[0]) or "") else releases("cuda", last="1.26")
    return (is_batched or _scale(node, -2) < 1) and two_passes


def _has_constant_crop(node: ir.Node) -> bool:
    is_crop = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return is_crop and is_known_at_load(operand(node, 1))


def _is_linear_across_channels(node: ir.Node) -> bool:
    scales = known_scales(node) or []
    return attribute(node, "mode") == "linear" and len(scales) == 4 and scales[1] != 1


QUIRKS = [
    Quirk(
        "Resize",
        "CUDA's linear Resize with antialias is wrong for a batch, a smaller image, or a volume of another depth",
        Effect.WRONG,
        releases("cuda", first="1.18"),
        _has_faulty_antialiasing,
        example=Example(
            18,
            '(float[2, 2, 6, 6, 6] x) => (y) { y = Resize<mode = "linear", antialias = 1>(x, "", scales) }',
            scales=[1, 1, 0.5, 0.5, 0.5],
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "Resize",
        "CUDA's Resize takes a constant roi for all zeros",
        Effect.WRONG,
        releases("cuda", first="1.18"),
        _has_constant_crop,
        example=Example(
            13,
            """(float[1, 1, 4, 4] x) => (y) {
            y = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">(x, roi, scales) }""",
            roi=[0, 0, 0.4, 0.6, 1, 1, 1.2, 1.7],
            scales=[1.0, 1, 2, 2],
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "Resize",
        "CUDA's Resize resamples an image whose scales leave its size as it is, where the CPU copies it",
        Effect.WRONG,
        releases("cuda"),
        may_scale_to_the_same_size,
        example=Example(
            13, '(float[1, 1, 4, 4] x) => (y) { y = Resize<mode = "linear">(x, "", scales) }', scales=[1, 1, 1.2, 1.2]
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "Resize",
        "CUDA's Resize interpolates along the last two axes, even of a channels-last image",
        Effect.WRONG,
        releases("cuda"),
        is_channels_last,
        example=Example(
            13, '(float[1, 4, 4, 3] x) => (y) { y = Resize<mode = "linear">(x, "", scales) }', scales=[1, 2.0, 2, 1]
        ),
        basis=Basis.SOURCE,
    ),
    Quirk(
        "Resize",
        "CUDA's cubic Resize with antialias ignores cubic_coeff_a, and leaves part of a smaller image unwritten",
        Effect.WRONG,
        releases("cuda", last="1.23"),
        lambda node: attribute(node, "mode") == "cubic" and attribute(node, "antialias"),
        example=Example(
            18,
            "(float[1, 1, 8, 8] x) => (y)"
            ' { y = Resize<mode = "cubic", antialias = 1, cubic_coeff_a = -0.5>(x, "", scales) }',
            scales=[1, 1, 0.5, 0.5],
        ),
        basis=Basis.SOURCE,
    ),
    Quirk(
        "Resize Upsample",
        "CUDA's linear interpolation of integers rounds its weights to integers too",
        Effect.WRONG,
        releases("cuda"),
        is_linear_in_integers,
        example=Example(
            13,
            '(int32[1, 1, 2, 2] x) => (y) { y = Resize<mode = "linear">(x, "", scales) }',
            x=[16, 160, 320, 640],
            scales=[1.0, 1, 2, 2],
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "Upsample",
        "CUDA's Upsample rounds its scales up to whole numbers",
        Effect.WRONG,
        releases("cuda"),
        lambda node: any(scale % 1 for scale in known_scales(node) or ()),
        example=Example(9, "(float[1, 1, 4, 4] x) => (y) { y = Upsample(x, scales) }", scales=[1, 1, 1.5, 1.5]),
        basis=Basis.GPU,
    ),
    Quirk(
        "Upsample",
        "CUDA's Upsample is right only if the scales that it gets at run time are whole numbers",
        Effect.HINT,
        releases("cuda"),
        lambda node: known_scales(node) is None and not is_known_at_load(operand(node, 1)),
        example=Example(9, "(float[1, 1, 4, 4] x, float[4] by) => (y) { y = Upsample(x, by) }", by=[1, 1, 1.5, 1.5]),
        basis=Basis.SOURCE,
    ),
    Quirk(
        "Upsample",
        "CUDA's Upsample interpolates along the last two axes, even of a channels-last image",
        Effect.WRONG,
        releases("cuda"),
        _is_linear_across_channels,
        example=Example(
            9, '(float[1, 3, 3, 2] x) => (y) { y = Upsample<mode = "linear">(x, scales) }', scales=[1.0, 2, 2, 1]
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "GridSample",
        "CUDA's GridSample takes only 4-D input",
        Effect.FAILS,
        releases("cuda", last="1.24"),
        lambda node: rank(node.inputs[0]) == 5,
        "Only 4-D tensor is supported",
        example=Example(20, "(float[1, 1, 3, 3, 3] x, float[1, 2, 2, 2, 3] grid) => (y) { y = GridSample(x, grid) }"),
    ),
]
