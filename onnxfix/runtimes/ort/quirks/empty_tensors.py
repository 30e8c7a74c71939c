"""Quirks that several providers have with empty tensors.

A 0 in a fixed shape is reported. Any dynamic size could be 0 in theory, and that alone is no finding. A dynamic size
counts if the data decides it, as behind NonZero, Compress or NonMaxSuppression, since it is then 0 on everyday inputs.
It also counts if the node maps a model input straight to an output.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, unreliable_sizes
from onnxfix.graph.chains import is_returned, readers
from onnxfix.graph.folded import folded_constant
from onnxfix.legality.conditions.empty import PADDABLE, REDUCTIONS, emptied_axes, is_empty, named_axes, vanishing_axes
from onnxfix.legality.conditions.operands import fixed, operand
from onnxfix.legality.example import Example
from onnxfix.legality.folding import is_known_at_load
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk, is_model_input
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.releases import ORT, releases

IMAGES = "(float[0, 2, 4, 4] x) => (y)"
_BROADCASTING = frozenset("Add Div Mul Sqrt Sub".split())
_DETECTIONS = "(float[5, 4] x, bool[5] keep) => (y) { boxes = Compress<axis = 0>(x, keep)"
_REDUCTIONS_BUT_MAX = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)


def _broadcasts_empty_batch(matmul: ir.Node) -> bool:
    if rank(matmul.inputs[1]) == 1:  # against a vector, the rows count as a batch too
        return 0 in (dims(matmul.inputs[0]) or ())[:-1]
    left, right = ((dims(value) or ())[:-2] for value in matmul.inputs)
    return 0 in (*left, *right) and left != right and rank(matmul.inputs[1]) != 2


def _has_one_empty_constant(node: ir.Node) -> bool:
    return any(map(is_empty, node.inputs)) and [is_empty(x) for x in node.inputs if is_known_at_load(x)] == [True]


def fails_on_empty_input(
    ops: str,
    on: frozenset[Release],
    example: Example,
    error: str = "",
    also: Callable[[ir.Node], object] = lambda node: True,
    basis: Basis = Basis.MEASURED,
) -> Quirk:
    """A kernel that fails, or crashes the process, if its first input is empty."""
    *others, last = ops.split()
    subject = f"{', '.join(others)} and {last} take" if others else f"{last} takes"
    return Quirk(
        ops,
        f"{subject} no empty tensor",
        Effect.FAILS,
        on,
        lambda node: is_empty(node.inputs[0]) and also(node),
        error,
        example=example,
        basis=basis,
    )


def _fails_on_empty_selection(node: ir.Node) -> frozenset[Release]:
    if not vanishing_axes(node):
        return frozenset()
    on_cpu = releases("cpu", last="1.20" if node.op_type == "ReduceMax" else "1.16")
    return on_cpu | (releases("cuda", last="1.26") if attribute(node, "keepdims", 1) else releases("cuda"))


def _shows_unreduced_axis(node: ir.Node) -> bool:
    """Whether the wrong shape can be noticed. It cannot where the empty result is only broadcast, as in a norm."""
    x, shape, axes = node.inputs[0], dims(node.inputs[0]), named_axes(node) or []
    if x is None or not shape or min(axes, default=0) >= 0:
        return False
    if 0 in shape:
        return True
    kept = [size for axis, size in enumerate(shape) if axis not in axes and axis - len(shape) not in axes]
    if all(isinstance(size, int) for size in kept):
        return False
    if is_returned(node):
        return is_model_input(x) or unreliable_sizes.SELECTED in x.meta
    is_absorbed = attribute(node, "keepdims", 1) and all(other.op_type in _BROADCASTING for other in readers(node))
    return unreliable_sizes.SELECTED in x.meta and not is_absorbed


def reduces_empty_axis(node: ir.Node) -> bool:
    shape, given = dims(node.inputs[0]) or (), operand(node, 1)
    if 0 not in shape:
        return False
    axes = attribute(node, "axes", []) if given is None else folded_constant(given)
    if axes is not None and np.size(axes) == 0:
        return not attribute(node, "noop_with_empty_axes")
    return axes is None or any(shape[axis % len(shape)] == 0 for axis in np.ravel(axes))


def _is_batched_with_empty_inner_axis(matmul: ir.Node) -> bool:
    """Whether a batch of matrices with no columns is multiplied by a single matrix."""
    left, right = (dims(value) or () for value in matmul.inputs)
    return len(left) > 2 and len(right) == 2 and left[-1] == 0


QUIRKS = [
    Quirk(
        "Pad",
        "Pad cannot wrap an empty tensor",
        Effect.FAILS,
        ORT,
        lambda node: is_empty(node.inputs[0]) and attribute(node, "mode") == "wrap",
        "Unexpected mode of 3",
        example=Example(19, f'{IMAGES} {{ y = Pad<mode = "wrap">(x, pads) }}', pads=[0, 0, 1, 1] * 2),
    ),
    Quirk(
        "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool",
        "a pooling takes no empty axis but the batch",
        Effect.FAILS,
        ORT,
        lambda node: is_empty(node.inputs[0]) and fixed(node, 0, 0) != 0,
        "Only N can be zero",
        example=Example(13, "(float[2, 0, 4] x) => (y) { y = MaxPool<kernel_shape = [2]>(x) }", y=np.empty((2, 0, 3))),
    ),
    Quirk(
        "Add Div Mul Sub",
        "the optimizer takes an empty constant for a neutral operand",
        Effect.FAILS,
        releases(last="1.26"),
        _has_one_empty_constant,
        "Should be unreachable if CanRemoveNodeAndMergeEdges",
        example=Example(13, "(float[2, 0] x) => (y) <float[2, 0] w> { y = Add(x, w) }"),
    ),
    fails_on_empty_input(
        "TopK",
        releases("cuda", last="1.17") | releases("cpu", last="1.30"),
        Example(13, "(float[0, 4] x) => (y, at) { y, at = TopK(x, k) }", k=[1]),
    ),
    fails_on_empty_input(
        "Attention",
        releases(first="1.23"),
        Example(23, f"{IMAGES} {{ y = Attention(x, x, x) }}"),
        "must be greater than 0",
    ),
    fails_on_empty_input(
        "OneHot",
        releases(last="1.26"),
        Example(11, "(int64[0, 2] x) => (y) { y = OneHot(x, depth, values) }", depth=3, values=[0.0, 1.0]),
    ),
    fails_on_empty_input(
        "LayerNormalization",
        releases(first="1.21"),
        Example(17, "(float[2, 0] x, float[0] scale) => (y) { y = LayerNormalization(x, scale) }", y=[[], []]),
        "Size of X.shape[axis:] must be",
        lambda node: 0 in (dims(node.inputs[0]) or ())[attribute(node, "axis", -1) :],
    ),
    fails_on_empty_input(
        "RNN GRU LSTM",
        releases("cuda") | releases("cpu", last="1.25"),
        Example(
            13,
            '(float[0, 1, 2] x) => (y) <float[1, 2, 2] w> { "", y = RNN<hidden_size = 2>(x, w, w) }',
            y=[[[0, 0]]],
        ),
        "cudnnSetRNNDataDescriptor",
        basis=Basis.GPU,
    ),
    Quirk(
        "MatMul",
        "MatMul cannot broadcast over an empty batch",
        Effect.FAILS,
        releases(last="1.31"),
        _broadcasts_empty_batch,
        "operand cannot broadcast on dim",
        example=Example(13, f"{IMAGES} <float[1, 2, 4, 3] w> {{ y = MatMul(x, w) }}"),
    ),
    Quirk(
        "MatMul",
        "the optimizer cannot merge a bias into a batched MatMul whose inner axis is empty",
        Effect.FAILS,
        releases(first="1.21", last="1.31"),
        _is_batched_with_empty_inner_axis,
        example=Example(13, "(float[2, 3, 0] x) => (y) <float[0, 4] w, float[4] b> { h = MatMul(x, w) y = Add(h, b) }"),
    ),
    Quirk(
        PADDABLE,
        "a reduction fails when the data leaves it no elements",
        Effect.FAILS,
        releases("cpu", last="1.20") | releases("cuda"),
        _fails_on_empty_selection,
        example=Example(13, _DETECTIONS + " y = ReduceMax<keepdims = 0>(boxes) }", keep=False),
    ),
    Quirk(
        REDUCTIONS,
        "a reduction of an empty tensor ignores a negative axis",
        Effect.WRONG,
        releases(first="1.17", last="1.31"),
        _shows_unreduced_axis,
        example=Example(13, _DETECTIONS + " y = ReduceMax<axes = [-1]>(boxes) }", keep=False),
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
]
