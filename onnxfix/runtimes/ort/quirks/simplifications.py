"""Algebra that the optimizer applies where it does not hold: to another type, rank or sign."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, origin, rank, stored_tensor, type_name
from onnxfix.graph.chains import Match, feeds, is_returned, producers, reachable, readers, successions
from onnxfix.graph.folded import (
    idle_input,
    is_constant,
    is_number,
    is_scalar_constant,
    source,
)
from onnxfix.graph.inference import declared
from onnxfix.graph.spans import span, span_of_type
from onnxfix.graph.values import Dim, shape_dims
from onnxfix.legality import Trait, releases_with
from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import FusionQuirk
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.releases import ORT, releases

DROPS_WRAPPING_CASTS = ORT & releases_with(Trait.DROPS_WRAPPING_CASTS)

_NOWHERE = frozenset[Release]()
_RESHAPES = "Reshape Reshape|Squeeze|Unsqueeze* Reshape|Squeeze|Unsqueeze"
_FLOATS = ("bfloat16", "double", "float", "float16")


def _is_integer(value: ir.Value | None) -> bool:
    return "int" in (type_name(value) or "")


def _has_unusual_minimum(match: Match) -> bool:
    low = match[1].inputs[1] if has_input(match[1], 1) else None
    return is_constant(low) and (_is_integer(low) or type_name(low) == "double")


def _adds_axes(scalar: ir.Value | None, *others: ir.Value | None) -> bool:
    """Whether broadcasting one stored number gives the result more axes than the others have."""
    ranks = [rank(value) for value in others]
    return is_scalar_constant(scalar) and all(count is not None and count < (rank(scalar) or 0) for count in ranks)


def _is_no_division(match: Match) -> bool:
    div, mul = match.nodes
    one, divisor = div.inputs
    if not is_number(one, 1):
        return False
    return _is_integer(one) or _adds_axes(one, divisor, *(value for value in mul.inputs if not feeds(div, value)))


def _scale_adds_axes(match: Match) -> bool:
    """The factors are merged one after another, so the farthest one counts too."""
    scalings = match.all("Mul", "Div")
    left, right = scalings[0 if scalings[0] is match[0] else -1].inputs
    are_merged = all(any(map(is_scalar_constant, node.inputs)) for node in scalings)
    return are_merged and (_adds_axes(left, right) or _adds_axes(right, left))


def _order(transpose: ir.Node) -> list[int]:
    return list(attribute(transpose, "perm", range(rank(transpose.inputs[0]) or 0)[::-1]))


def _turns_matrix_for_vector(match: Match) -> bool:
    transpose, product = match.nodes
    order = _order(transpose)
    swaps_last = len(order) > 1 and order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]
    return (
        swaps_last
        and rank(product.inputs[1]) == 1
        and type_name(product.inputs[1]) in _FLOATS
        and not is_constant(transpose.outputs[0])
    )


def _merges_casts(match: Match) -> frozenset[Release]:
    """A Cast goes if only Casts read it. The oldest release also cancels a round trip, and goes on along a row."""
    first, second = match.nodes[:2]
    if not is_returned(first) and all(node.op_type == "Cast" or idle_input(node) for node in readers(first)):
        return DROPS_WRAPPING_CASTS if not all(map(idle_input, match.nodes[1:-1])) else ORT
    return DROPS_WRAPPING_CASTS if type_name(first.inputs[0]) == type_name(second.outputs[0]) else _NOWHERE


def _drops_lossy_cast(match: Match) -> frozenset[Release]:
    """Where the first Cast is taken for exact, though it changes the last one's result by more than rounding."""
    first = match[0]
    x, between, y = first.inputs[0], first.outputs[0], match[-1].outputs[0]
    if x is None or x.dtype is None or between.dtype is None or y.dtype is None or is_constant(x):
        return _NOWHERE
    if _is_integer(x) and _is_integer(between):
        keeps_low_bits = _is_integer(y) and y.dtype.bitwidth <= between.dtype.bitwidth
        # A rewrite's own Casts are often merged again, so `protect-wrapping-casts` sees to those at the end.
        is_rewritten = first.graph is None or origin(first)
        if keeps_low_bits or is_rewritten or span(x).within(span_of_type(between.dtype)):
            return _NOWHERE
        return ORT if type_name(y) == "bool" else DROPS_WRAPPING_CASTS
    is_float = type_name(x) in _FLOATS
    rounds = is_float and type_name(between) in _FLOATS and between.dtype.bitwidth < x.dtype.bitwidth
    if type_name(y) == "bool" and (rounds or (is_float and _is_integer(between))):
        return ORT
    return DROPS_WRAPPING_CASTS if rounds and _is_integer(y) else _NOWHERE


def _may_count_from_the_end(match: Match) -> bool:
    """A Slice is right if both bounds count from the same end."""
    indices, gather = match.nodes
    if is_constant(indices.outputs[0]) or not feeds(indices, gather.inputs[1]):
        return False
    bounds = [span(value) for value in indices.inputs[:2]]
    return any(bound.low < 0 for bound in bounds) and any(bound.high >= 0 for bound in bounds)


def _loses_an_operand(match: Match) -> bool:
    """The fusion does not link the Div to its new operand, so it is not told when that operand's node is removed.

    A node that the Div depends on has been removed by then.
    """
    div, mul = match.nodes
    if stored_tensor(source(div.inputs[0])) is None or not is_number(div.inputs[0], 1):
        return False
    others = (value.producer() for value in mul.inputs if value and not feeds(div, value))
    idle = [node for node in others if node and idle_input(node) and not node.outputs[0].is_graph_output()]
    return any(node not in reachable(div, producers, lambda _: True) for node in idle)


def _merged_shape(match: Match) -> tuple[Dim, ...] | None:
    """The shape of the one Reshape that replaces these nodes, if they are replaced."""
    if attribute(match[0], "allowzero") or is_constant(match[0].outputs[0]):
        return None
    results = list(successions(match[-1]))
    stated = (found.shape for found in map(declared, results) if found and found.shape is not None)
    shapes = (*map(dims, results), *map(shape_dims, stated))  # the optimizer believes what the file declares
    return next((shape for shape in shapes if shape is not None and all(isinstance(n, int) for n in shape)), None)


def _merges_reshapes(match: Match) -> frozenset[Release]:
    return releases(first="1.25") if (match[0].version or 1) >= 21 else ORT


def _copies_a_size_for_zero(match: Match) -> bool:
    before = dims(match[0].inputs[0]) or ()
    zeros = (axis for axis, size in enumerate(_merged_shape(match) or ()) if size == 0)
    return any(before[axis : axis + 1] != (0,) for axis in zeros) and feeds(match[-2], match[-1].inputs[0])


def _takes_shape_for_data(match: Match) -> bool:
    return _merged_shape(match) is not None and not feeds(match[-2], match[-1].inputs[0])


def _abandons_batch_transpose(match: Match) -> bool:
    """It swaps the Cast and the Transpose first, and only then finds that the operands' ranks differ."""
    perm = attribute(match[0], "perm") or []
    last = len(perm) - 1
    moves_batch = last >= 2 and perm in ([*range(1, last), 0, last], [*range(1, last + 1), 0])
    return moves_batch and any(rank(value) != len(perm) for value in match[2].inputs)


QUIRKS = [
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
        "Relu Clip",
        "the optimizer merges a Relu into a Clip, and knows no float64 or integer minimum",
        Effect.FAILS,
        ORT,
        _has_unusual_minimum,
        "Unexpected data type for Clip 'min' input",
        example=Example(14, "(double[6] x) => (y) { r = Relu(x) y = Clip(r, low) }", low=np.float64(-0.5)),
    ),
    FusionQuirk(
        "Div Mul",
        "the optimizer turns 1 / x * y into y / x, even for integers or where the 1 adds axes",
        Effect.WRONG,
        ORT,
        _is_no_division,
        example=Example(14, "(int64[2] x, int64[2] v) => (y) { d = Div(one, x) y = Mul(d, v) }", one=1, x=2, v=8),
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
        _turns_matrix_for_vector,
        example=Example(14, "(float[4, 3] x, float[4] v) => (y) { t = Transpose(x) y = MatMul(t, v) }"),
    ),
    FusionQuirk(
        "[Transpose]! Gemm",
        "the optimizer merges a Transpose into a Gemm even if it moves no axis",
        Effect.WRONG,
        releases(last="1.29"),
        lambda match: _order(match[0]) == [0, 1],
        example=Example(
            14, "(float[4, 4] x) => (y) <float[4, 4] w> { t = Transpose<perm = [0, 1]>(x) y = Gemm(t, w) }"
        ),
    ),
    FusionQuirk(
        "Cast! Cast* Cast",
        "the optimizer drops a Cast that truncates or wraps, because another Cast follows",
        Effect.WRONG,
        releases(last="1.25"),
        lambda match: _merges_casts(match) & _drops_lossy_cast(match),
        example=Example(
            14, "(float[2] x) => (y) { i = Cast<to = 6>(x) b = Cast<to = 9>(i) y = Cast<to = 1>(b) }", x=[0.5, 2]
        ),
    ),
    FusionQuirk(
        "[Range] Gather",
        "the optimizer turns a Gather of a Range into a Slice, which counts a negative bound from the end",
        Effect.WRONG,
        ORT,
        _may_count_from_the_end,
        example=Example(
            14,
            "(float[6] x, int64 stop) => (y) { r = Range(start, stop, step) y = Gather(x, r) }",
            start=-2,
            stop=2,
            step=1,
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
        lambda match: not has_input(match[0], 2) and _order(match[1]) == [0, 1],
        example=Example(
            14, "(float[4, 4] x) => (y) <float[4, 4] w> { t = Gemm(x, w) y = Transpose<perm = [0, 1]>(t) }"
        ),
    ),
    FusionQuirk(
        "Div Mul",
        "the optimizer turns y * (1 / x) into y / x, and loses y if it comes from a node that does nothing",
        Effect.FAILS,
        ORT,
        _loses_an_operand,
        example=Example(
            14, "(float[3] x, float[3] v) => (y) { c = Cast<to = 1>(v) d = Div(one, x) y = Mul(c, d) }", one=1.0
        ),
    ),
    FusionQuirk(
        _RESHAPES,
        "the optimizer merges Reshapes into one, which takes a size of 0 for a size to copy",
        Effect.WRONG,
        releases(first="1.21", last="1.26"),
        lambda match: _copies_a_size_for_zero(match) and _merges_reshapes(match),
        example=Example(
            14,
            "(float[0, 4, 5] x) => (y) { r = Reshape(x, first) y = Reshape<allowzero = 1>(r, second) }",
            first=[2, 10, -1],
            second=[0, 0, 2],
        ),
    ),
    FusionQuirk(
        _RESHAPES,
        "the optimizer merges a Reshape with the one that computes its shape",
        Effect.FAILS,
        releases(first="1.21"),
        lambda match: _takes_shape_for_data(match) and _merges_reshapes(match),
        "of node (_new_reshape) does not match expected type",
        example=Example(
            14,
            "(float[2, 6] x, float[n, 4] like) => (float[3, 4] y)"
            " { sizes = Shape(like) s = Reshape(sizes, flat) y = Reshape(x, s) }",
            flat=[2],
        ),
    ),
]
