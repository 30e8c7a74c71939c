"""Faults of the optimizer when it merges a Transpose, a factor or a BatchNormalization into a MatMul or Gemm."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, type_name
from onnxfix.graph.chains import Match
from onnxfix.graph.folded import is_constant, is_scalar_constant
from onnxfix.graph.values import Dim
from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import FusionQuirk
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.quirks import FUSES_OPSET_21
from onnxfix.runtimes.ort.quirks.optimizer_elementwise import FLOATS, adds_axes
from onnxfix.runtimes.ort.releases import ORT, releases


def _merges_batch_norm(match: Match) -> frozenset[Release]:
    matmul, *moves, norm = match.nodes
    if len(matmul.inputs) != 2 or len(norm.inputs) != 5:
        return frozenset()
    if not all(map(is_constant, (matmul.inputs[1], *norm.inputs[1:]))):
        return frozenset()
    if (dims(matmul.inputs[1]) or ())[1:2] != (dims(norm.inputs[1]) or ()):
        return frozenset()
    return releases(first=FUSES_OPSET_21) if any((node.version or 1) >= 21 for node in moves) else ORT


def _multiplies_matrices(match: Match) -> bool:
    return all(rank(value) == 2 for value in match[0].inputs)


def _keeps_columns_as_channels(match: Match) -> bool:
    """Whether the product's columns arrive on axis 1. A Reshape keeps their stride, and a Transpose changes it."""
    _, *moves, norm = match.nodes
    channels = (dims(norm.inputs[1]) or (None,))[0]
    stride: int | None = 1
    for node in match.all("Transpose"):
        before, after = dims(node.inputs[0]) or (), dims(node.outputs[0]) or ()
        axes = [axis for axis, size in enumerate(before) if size == channels and _stride(before, axis) == stride]
        order = attribute(node, "perm", list(reversed(range(len(before)))))
        stride = _stride(after, order.index(axes[0])) if stride and axes and axes[0] in order else None
    shape = dims(norm.inputs[0])
    return not moves or (stride is not None and shape is not None and _stride(shape, 1) == stride)


def _stride(shape: Sequence[Dim], axis: int) -> int | None:
    sizes = [size for size in shape[axis + 1 :] if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(shape[axis + 1 :]) else None


def _scale_adds_axes(match: Match) -> bool:
    """Whether the factor farthest from the MatMul adds axes. The optimizer merges the factors one after another."""
    scalings = match.all("Mul", "Div")
    left, right = scalings[0 if scalings[0] is match[0] else -1].inputs
    are_merged = all(any(map(is_scalar_constant, node.inputs)) for node in scalings)
    return are_merged and (adds_axes(left, right) or adds_axes(right, left))


def _permutation(transpose: ir.Node) -> list[int]:
    return list(attribute(transpose, "perm", range(rank(transpose.inputs[0]) or 0)[::-1]))


def _multiplies_transpose_by_vector(match: Match) -> bool:
    transpose, product = match.nodes
    order = _permutation(transpose)
    swaps_last = len(order) > 1 and order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]
    return (
        swaps_last
        and rank(product.inputs[1]) == 1
        and type_name(product.inputs[1]) in FLOATS
        and not is_constant(transpose.outputs[0])
    )


def _abandons_batch_transpose(match: Match) -> bool:
    """The fusion swaps the Cast and the Transpose first, and only then finds that the operands' ranks differ."""
    perm = attribute(match[0], "perm") or []
    last = len(perm) - 1
    moves_batch = last >= 2 and perm in ([*range(1, last), 0, last], [*range(1, last + 1), 0])
    return moves_batch and any(rank(value) != len(perm) for value in match[2].inputs)


QUIRKS = [
    FusionQuirk(
        "MatMul Reshape|Transpose* BatchNormalization",
        "the optimizer merges a BatchNormalization into the wrong axis of a MatMul",
        Effect.WRONG,
        releases(first="1.17", last="1.31"),
        lambda match: (
            _multiplies_matrices(match) and not _keeps_columns_as_channels(match) and _merges_batch_norm(match)
        ),
        example=Example(
            15,
            "(float[4, 3] x) => (y) <float[3, 4] w, float[4] s, float[4] v>"
            " { h = MatMul(x, w) t = Transpose(h) y = BatchNormalization(t, s, s, s, v) }",
            v=1,
        ),
    ),
    FusionQuirk(
        "MatMul Reshape|Transpose* BatchNormalization",
        "the optimizer merges a BatchNormalization into a MatMul that is not of matrices",
        Effect.FAILS,
        releases(first="1.17", last="1.20"),
        lambda match: not _multiplies_matrices(match) and _merges_batch_norm(match),
        "Node (MatMulBnFusion_Gemm) Op (Gemm) [ShapeInferenceError] First input does not have rank 2",
        example=Example(
            15,
            "(float[2, 4, 3] x) => (y) <float[3, 4] w, float[4] s, float[4] v>"
            " { h = MatMul(x, w) y = BatchNormalization(h, s, s, s, v) }",
            v=1,
        ),
    ),
    FusionQuirk(
        "Transpose! Cast MatMul",
        "the optimizer gives up fusing a Transpose into a MatMul, and leaves a Cast without a version behind",
        Effect.FAILS,
        releases("cpu", first="1.19") | releases("cuda", first="1.19"),
        _abandons_batch_transpose,
        "Failed to find kernel for Cast(-1)",
        example=Example(
            17,
            "(float16[2, 3, 4] x) => (y) <float[4, 2] w>"
            "{ t = Transpose<perm = [1, 0, 2]>(x) c = Cast<to = 1>(t) y = MatMul(c, w) }",
        ),
    ),
    FusionQuirk(
        "[Mul|Div] Mul|Div* MatMul",
        "the optimizer merges a factor into a MatMul, and loses the axes that it adds",
        Effect.WRONG,
        releases(last="1.22"),
        _scale_adds_axes,
        example=Example(
            14, "(float[4, 4] x) => (y) <float[1, 1, 1] s, float[4, 4] w> { d = Mul(x, s) y = MatMul(d, w) }"
        ),
    ),
    FusionQuirk(
        "Transpose! MatMul",
        "the optimizer merges a Transpose into a MatMul, which then misreads the matrix beside a vector",
        Effect.WRONG,
        ORT,
        _multiplies_transpose_by_vector,
        example=Example(14, "(float[4, 3] x, float[4] v) => (y) { t = Transpose(x) y = MatMul(t, v) }"),
    ),
    FusionQuirk(
        "[Transpose]! Gemm",
        "the optimizer merges a Transpose into a Gemm even if it moves no axis",
        Effect.WRONG,
        releases(last="1.29"),
        lambda match: _permutation(match[0]) == [0, 1],
        example=Example(
            14, "(float[4, 4] x) => (y) <float[4, 4] w> { t = Transpose<perm = [0, 1]>(x) y = Gemm(t, w) }"
        ),
    ),
    FusionQuirk(
        "MatMul Mul|Div* Mul|Div",
        "the optimizer merges a factor behind a MatMul into it, and loses the axes that it adds",
        Effect.WRONG,
        releases(last="1.22"),
        _scale_adds_axes,
        example=Example(
            14, "(float[4, 4] x) => (y) <float[1, 1, 1] s, float[4, 4] w> { d = MatMul(x, w) y = Mul(d, s) }"
        ),
    ),
    FusionQuirk(
        "Gemm Transpose",
        "the optimizer merges a Transpose behind a Gemm into it even if it moves no axis",
        Effect.WRONG,
        releases(last="1.29"),
        lambda match: not has_input(match[0], 2) and _permutation(match[1]) == [0, 1],
        example=Example(
            14, "(float[4, 4] x) => (y) <float[4, 4] w> { t = Gemm(x, w) y = Transpose<perm = [0, 1]>(t) }"
        ),
    ),
]
