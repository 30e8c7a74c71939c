"""Quirks of the kernels for reductions, scatters, recurrent layers and the remaining standard operators."""

import itertools

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, type_name
from onnxfix.graph.folded import (
    folded_constant,
)
from onnxfix.legality.conditions.empty import emptied_axes
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import ORT, releases

_REDUCTIONS_BUT_MAX = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
_REDUCTIONS = f"{_REDUCTIONS_BUT_MAX} ReduceMax"


def reduces_no_axis(node: ir.Node) -> bool:
    axes = operand(node, 1)
    if not attribute(node, "noop_with_empty_axes"):
        return False
    return axes is None or (dims(axes) == (0,) and node.op_type != "ReduceSum")


def reduces_empty_axis(node: ir.Node) -> bool:
    shape, given = dims(node.inputs[0]) or (), operand(node, 1)
    if 0 not in shape:
        return False
    axes = attribute(node, "axes", []) if given is None else folded_constant(given)
    if axes is not None and np.size(axes) == 0:
        return not attribute(node, "noop_with_empty_axes")
    return axes is None or any(shape[axis % len(shape)] == 0 for axis in np.ravel(axes))


def reduced_type(node: ir.Node) -> str | None:
    """The type in which a scatter adds, multiplies or compares, if it does."""
    return type_name(node.inputs[0]) if attribute(node, "reduction") in ("add", "mul", "max", "min") else None


def _sums_no_products(matmul: ir.Node) -> bool:
    """Whether a batch of rows without elements meets a single matrix."""
    left, right = (dims(value) or () for value in matmul.inputs)
    return len(left) > 2 and len(right) == 2 and left[-1] == 0


def _broadcasts_weights(norm: ir.Node) -> bool:
    """Whether a scale or bias can have another size than the normalized axes."""
    shape = dims(norm.inputs[0])
    normalized = shape[attribute(norm, "axis", -1) :] if shape else (None,) * -attribute(norm, "axis", -1)
    for weight in map(dims, norm.inputs[1:]) if normalized else ():
        pairs = itertools.zip_longest(reversed(weight or ()), reversed(normalized), fillvalue=1)
        if weight is not None and any(ours != theirs and 1 in (ours, theirs) for ours, theirs in pairs):
            return True
    return False


def broadcasts_beyond_rows(norm: ir.Node) -> bool:
    """All but the form of adaptive layer normalization: weights of one shape, with three axes like the input."""
    x, scale, *bias = (dims(value) or () for value in norm.inputs if value is not None)
    is_adaptive = len(x) == len(scale) == 3 and scale[-1] != 1 and attribute(norm, "axis", -1) in (-1, 2)
    return _broadcasts_weights(norm) and not (is_adaptive and bias in ([], [scale]))


QUIRKS = [
    Quirk(
        _REDUCTIONS,
        "a reduction mishandles noop_with_empty_axes",
        Effect.WRONG,
        releases(last="1.23"),
        reduces_no_axis,
        "Reduction on all axes, output size should be 1",
        example=Example(18, "(float[2, 3] x) => (y) { y = ReduceSumSquare<noop_with_empty_axes = 1>(x) }"),
    ),
    Quirk(
        _REDUCTIONS_BUT_MAX,
        "a reduction cannot run over an empty axis",
        Effect.FAILS,
        releases("cpu", last="1.16") | releases("cuda"),
        reduces_empty_axis,
        "Can't reduce on dim with value of 0",
        example=Example(13, "(float[2, 0] x) => (y) { y = ReduceMin<axes = [1], keepdims = 0>(x) }"),
    ),
    Quirk(
        "ReduceMax",
        "a reduction cannot run over an empty axis",
        Effect.FAILS,
        releases("cpu", last="1.20") | releases("cuda"),
        reduces_empty_axis,
        "Can't reduce on dim with value of 0",
        example=Example(13, "(float[2, 0] x) => (y) { y = ReduceMax<axes = [1], keepdims = 0>(x) }"),
    ),
    Quirk(
        "RNN GRU LSTM",
        "no recurrent layer takes layout=1",
        Effect.FAILS,
        ORT,
        lambda node: attribute(node, "layout"),
        "Batchwise recurrent operations (layout == 1) are not supported",
        example=Example(
            14,
            "(float[2, 3, 4] x) => (y) <float[1, 5, 4] w, float[1, 5, 5] r>"
            " { y = RNN<hidden_size = 5, layout = 1>(x, w, r) }",
        ),
    ),
    Quirk(
        "RNN GRU LSTM",
        "a recurrent layer needs its hidden_size stated",
        Effect.FAILS,
        ORT,
        lambda node: "hidden_size" not in node.attributes,
        'GetAttr("hidden_size"',
        example=Example(14, "(float[3, 2, 4] x) => (y) <float[1, 5, 4] w, float[1, 5, 5] r> { y = RNN(x, w, r) }"),
    ),
    Quirk(
        "LayerNormalization",
        "a normalization cannot broadcast its scale or bias",
        Effect.FAILS,
        releases(last="1.20"),
        _broadcasts_weights,
        "Size of scale and bias (if provided) must match this",
        example=Example(17, "(float[2, 3, 4] x) => (y) <float[2, 1, 4] scale> { y = LayerNormalization(x, scale) }"),
    ),
    Quirk(
        "LayerNormalization RMSNormalization",
        "a normalization cannot broadcast its scale or bias",
        Effect.FAILS,
        releases(first="1.21", last="1.23"),
        broadcasts_beyond_rows,
        example=Example(17, "(float[2, 3, 4] x) => (y) <float[1] scale> { y = LayerNormalization(x, scale) }"),
    ),
    Quirk(
        "Expand",
        "the optimizer removes an Expand from size 1 to size 0",
        Effect.WRONG,
        ORT,
        emptied_axes,
        example=Example(
            13, "(float[1, 3] x) => (y) { h = Abs(x) none = Expand(h, shape) y = Neg(none) }", shape=[0, 3]
        ),
    ),
    Quirk(
        "Gemm",
        "Gemm takes no empty inner axis",
        Effect.FAILS,
        releases(last="1.19"),
        lambda node: (dims(node.inputs[0]) or ())[1 - attribute(node, "transA", 0) :][:1] == (0,),
        "K_ > 0",
        example=Example(13, "(float[2, 0] a, float[0, 3] b) => (y) { y = Gemm(a, b) }"),
    ),
    Quirk(
        "MatMul",
        "the optimizer cannot merge a bias into a batched MatMul whose inner axis is empty",
        Effect.FAILS,
        releases(first="1.21", last="1.31"),
        _sums_no_products,
        example=Example(13, "(float[2, 3, 0] x) => (y) <float[0, 4] w, float[4] b> { h = MatMul(x, w) y = Add(h, b) }"),
    ),
    Quirk(
        "DFT",
        "DFT has no one-sided inverse",
        Effect.FAILS,  # 1.25 and 1.26 load it, and return the wrong shape
        releases(last="1.26"),
        lambda node: attribute(node, "inverse") and attribute(node, "onesided"),
        "is_onesided and inverse attributes cannot be enabled at the same time",
        example=Example(17, "(float[1, 5, 2] x) => (y) { y = DFT<inverse = 1, onesided = 1>(x) }"),
    ),
]
