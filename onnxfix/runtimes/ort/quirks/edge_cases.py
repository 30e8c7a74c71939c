"""Kernels that miss one form of their operator."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, inputs, rank, type_name
from onnxfix.graph.einsum_equations import equation
from onnxfix.graph.folded import (
    folded_constant,
)
from onnxfix.legality.conditions.operands import fixed, has_input
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk, is_model_input
from onnxfix.runtimes.ort.releases import releases


def _strides_or_pads_no_image(col2im: ir.Node) -> bool:
    is_plain = set(attribute(col2im, "strides", [])) <= {1} and not any(attribute(col2im, "pads", []))
    return fixed(col2im, 1, 0) not in (None, 2) and not is_plain


def _may_replace_whole_axis(pad: ir.Node) -> bool:
    """Whether it can crop all of an axis that it also pads, as a shift by one does to a sequence of one."""
    _, pads, _, axes = inputs(pad, 4)
    amounts, shape = folded_constant(pads), dims(pad.inputs[0])
    chosen = range(len(shape or ())) if axes is None else folded_constant(axes)
    if attribute(pad, "mode", "constant") != "constant" or amounts is None or not shape or chosen is None:
        return False
    sizes = [shape[axis % len(shape)] for axis in chosen]
    return any(
        min(ends) < 0 < max(ends) and (not isinstance(size, int) or size + min(ends) == 0)
        for size, *ends in zip(sizes, amounts.flat, amounts.flat[len(sizes) :], strict=False)
    )


def _masks_other_length(attention: ir.Node) -> bool:
    if not (has_input(attention, 1) and has_input(attention, 4)):
        return False
    queries, keys = (dims(value) or () for value in attention.inputs[:2])
    lengths = {*queries[1:2], *keys[-2:-1]}
    return len(keys) in (3, 4) and len(lengths) == 2 and None not in lengths


def _stashes_other_type(norm: ir.Node) -> bool:
    stash = attribute(norm, "stash_type", ir.DataType.FLOAT)
    is_double = all(type_name(value) == "double" for value in norm.inputs)
    return stash != ir.DataType.FLOAT and not (stash == ir.DataType.DOUBLE and is_double)


def _has_roi_of_other_type(resize: ir.Node) -> bool:
    is_crop = attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return is_crop and type_name(resize.inputs[1]) not in (None, "float")


def _lists_axes_out_of_order(squeeze: ir.Node) -> bool:
    axes: list[int] = attribute(squeeze, "axes", [])
    return (squeeze.version or 1) < 11 and axes != sorted(axes)


def _reorders_after_inner_sum(einsum: ir.Node) -> bool:
    """The kernel takes the leading axes of the sum for those that are left. Its order has an ellipsis first."""
    (labels, *others), wanted = equation(einsum)
    axes = sorted(dict.fromkeys(labels), key=str.isalpha)
    kept = [label for label in axes if label in wanted]
    return not others and kept != wanted and kept != axes[: len(kept)]


QUIRKS = [
    Quirk(
        "Einsum",
        "an Einsum of one operand cannot both sum over an inner axis and reorder the rest",
        Effect.FAILS,
        releases("cpu", last="1.24") | releases("cuda", last="1.24"),
        _reorders_after_inner_sum,
        "The candidate output does not match the actual output's shape",
        example=Example(13, '(float[2, 3, 4] x) => (y) { y = Einsum<equation = "ijk->ki">(x) }'),
    ),
    Quirk(
        "Squeeze",
        "before opset 11, a Squeeze's shape is inferred wrongly if its axes are out of order",
        Effect.WRONG,
        releases(),
        _lists_axes_out_of_order,
        example=Example(
            10, "(float[4, 1, 1, 3] x) => (int64[n] y) { s = Squeeze<axes = [2, 1]>(x) y = Shape(s) }", y=[4, 3]
        ),
    ),
    Quirk(
        "Col2Im",
        "Col2Im miscounts the blocks under strides or pads, unless it has two spatial axes",
        Effect.WRONG,
        releases("cpu", last="1.27"),
        _strides_or_pads_no_image,
        example=Example(
            18, "(float[2, 3, 2] x) => (y) { y = Col2Im<strides = [3]>(x, image, block) }", image=[6], block=[3]
        ),
    ),
    Quirk(
        "ConvInteger",
        "ConvInteger with a zero point for the weight alone crashes the process",
        Effect.FAILS,
        releases("cpu", last="1.21"),
        lambda node: has_input(node, 3) and not has_input(node, 2),
        example=Example(
            13, '(uint8[1, 1, 3, 3] x) => (y) <uint8[1, 1, 1, 1] w> { y = ConvInteger(x, w, "", z) }', z=np.uint8(5)
        ),
    ),
    Quirk(
        "Pad",
        "Pad leaves its result unwritten when it crops all of an axis",
        Effect.WRONG,
        releases(last="1.23"),
        _may_replace_whole_axis,
        example=Example(13, "(float[n, 2] x) => (y) { y = Pad(x, pads, fill) }", n=1, pads=[2, 0, -1, 0], fill=1.5),
    ),
    Quirk(
        "Pad",
        "Pad cannot wrap around more than once, which the caller's amounts may ask for",
        Effect.WRONG,
        releases("cpu", last="1.30"),
        lambda node: attribute(node, "mode") == "wrap" and is_model_input(node.inputs[1]),
        example=Example(19, '(float[2] x, int64[2] pads) => (y) { y = Pad<mode = "wrap">(x, pads) }', pads=[5, 0]),
    ),
    Quirk(
        "Resize",
        "cubic Resize with antialias crashes the process on a matrix",
        Effect.FAILS,
        releases("cpu", last="1.17"),
        lambda node: attribute(node, "antialias") and attribute(node, "mode") == "cubic" and rank(node.inputs[0]) == 2,
        example=Example(
            18, '(float[4, 4] x) => (y) { y = Resize<antialias = 1, mode = "cubic">(x, "", "", sizes) }', sizes=[2, 6]
        ),
    ),
    Quirk(
        "ScatterElements ScatterND",
        "the CPU's scatter takes no minimum or maximum of booleans",
        Effect.FAILS,
        releases("cpu"),
        lambda node: attribute(node, "reduction") in ("min", "max") and type_name(node.inputs[0]) == "bool",
        "bool data type is not supported with Scatter",
        example=Example(
            18, '(bool[3] x, bool[2] new) => (y) { y = ScatterElements<reduction = "min">(x, at, new) }', at=[0, 2]
        ),
    ),
    Quirk(
        "RMSNormalization",
        "CUDA's RMSNormalization computes only in float32, or in float64 for float64 tensors",
        Effect.FAILS,
        releases("cuda", first="1.32"),
        _stashes_other_type,
        "CUDA RMSNormalization supports stash_type=1",
        example=Example(23, "(float[2, 8] x) => (y) <float[8] g> { y = RMSNormalization<stash_type = 11>(x, g) }"),
    ),
    Quirk(
        "com.microsoft::MultiHeadAttention",
        "MultiHeadAttention reads its mask as if there were as many keys as queries",
        Effect.WRONG,
        releases(last="1.20"),
        _masks_other_length,
        example=Example(
            17,
            "(float[2, 3, 4] q, float[2, 2, 4] k, float[2, 2, 4] v, int32[2, 2] mask) => (y)"
            ' { y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v, "", mask) }',
            mask=[1, 0],
        ),
    ),
    Quirk(
        "Resize",
        "Resize reads its roi as float32, whatever its type",
        Effect.FAILS,
        releases(),
        _has_roi_of_other_type,
        "Tensor type mismatch",
        example=Example(
            13,
            """(float[1, 1, 4, 4] x) => (y) {
            y = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, roi, "", sizes) }""",
            roi=np.array([0, 0, 0, 0, 1, 1, 0.5, 0.5]),
            sizes=[1, 1, 2, 2],
        ),
    ),
]
