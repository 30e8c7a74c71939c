"""Algebra that the optimizer applies where it does not hold: to another type, rank or sign."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, constant, rank, stored_tensor, type_name
from onnxfix.graph.chains import Match, feeds
from onnxfix.targets.example import Example
from onnxfix.targets.ort.folding import is_folded
from onnxfix.targets.ort.quirks.operands import has_input, is_one_number
from onnxfix.targets.problems import ORT, Effect, runtimes
from onnxfix.targets.quirk import FusionQuirk

_FLOATS = ("bfloat16", "double", "float", "float16")


def _is_integer(value: ir.Value | None) -> bool:
    return "int" in (type_name(value) or "")


def _has_unusual_minimum(match: Match) -> bool:
    low = match[1].inputs[1] if has_input(match[1], 1) else None
    return stored_tensor(low) is not None and (_is_integer(low) or type_name(low) == "double")


def _is_scalar_weight(value: ir.Value | None) -> bool:
    return stored_tensor(value) is not None and is_one_number(value)


def _adds_axes(scalar: ir.Value | None, *others: ir.Value | None) -> bool:
    """Whether broadcasting one stored number gives the result more axes than the others have."""
    ranks = [rank(value) for value in others]
    return _is_scalar_weight(scalar) and all(count is not None and count < (rank(scalar) or 0) for count in ranks)


def _is_no_division(match: Match) -> bool:
    div, mul = match.nodes
    one, divisor = div.inputs
    if not _is_scalar_weight(one) or (known := constant(one)) is None or known.item() != 1:
        return False
    return _is_integer(one) or _adds_axes(one, divisor, *(value for value in mul.inputs if not feeds(div, value)))


def _scale_adds_axes(match: Match) -> bool:
    left, right = match.all("Mul", "Div")[0].inputs
    return _adds_axes(left, right) or _adds_axes(right, left)


def _order(transpose: ir.Node) -> list[int]:
    return list(attribute(transpose, "perm", range(rank(transpose.inputs[0]) or 0)[::-1]))


def _turns_matrix_for_vector(match: Match) -> bool:
    transpose, product = match.nodes
    order = _order(transpose)
    swaps_last = len(order) > 1 and order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]
    return swaps_last and rank(product.inputs[1]) == 1 and type_name(product.inputs[1]) in _FLOATS


def _truncates_before_bool(match: Match) -> bool:
    first, second = match.nodes
    is_truncation = type_name(first.inputs[0]) in _FLOATS and _is_integer(first.outputs[0])
    return is_truncation and type_name(second.outputs[0]) == "bool"


def _starts_below_zero(match: Match) -> bool:
    start = constant(match[0].inputs[0])
    return feeds(match[0], match[1].inputs[1]) and start is not None and bool(start.min() < 0)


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
        runtimes("cpu", first="1.19") | runtimes("cuda", first="1.19"),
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
        "[Mul|Div] MatMul",
        "the optimizer merges a factor into a MatMul, and loses the axes that it adds",
        Effect.WRONG,
        runtimes(last="1.22"),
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
        runtimes(last="1.29"),
        lambda match: _order(match[0]) == [0, 1],
        example=Example(
            14, "(float[4, 4] x) => (y) <float[4, 4] w> { t = Transpose<perm = [0, 1]>(x) y = Gemm(t, w) }"
        ),
    ),
    FusionQuirk(
        "Cast Cast",
        "the optimizer drops a Cast to integers before a Cast to bool, so that fractions become true",
        Effect.WRONG,
        runtimes(last="1.25"),
        _truncates_before_bool,
        example=Example(
            14, "(float[2] x) => (y) { i = Cast<to = 6>(x) b = Cast<to = 9>(i) y = Cast<to = 1>(b) }", x=[0.5, 2]
        ),
    ),
    FusionQuirk(
        "[Range] Gather",
        "the optimizer turns a Gather of a Range into a Slice, which does not wrap around from a negative start",
        Effect.WRONG,
        ORT,
        lambda match: not is_folded(match[0]) and _starts_below_zero(match),
        example=Example(
            14,
            "(float[6] x, int64 stop) => (y) { r = Range(start, stop, step) y = Gather(x, r) }",
            start=-2,
            stop=2,
            step=1,
        ),
    ),
    FusionQuirk(
        "MatMul Mul|Div",
        "the optimizer merges a factor behind a MatMul into it, and loses the axes that it adds",
        Effect.WRONG,
        runtimes(last="1.22"),
        _scale_adds_axes,
        example=Example(
            14, "(float[4, 4] x) => (y) <float[1, 1, 1] s, float[4, 4] w> { d = MatMul(x, w) y = Mul(d, s) }"
        ),
    ),
    FusionQuirk(
        "Gemm Transpose",
        "the optimizer merges a Transpose behind a Gemm into it even if it moves no axis",
        Effect.WRONG,
        runtimes(last="1.29"),
        lambda match: not has_input(match[0], 2) and _order(match[1]) == [0, 1],
        example=Example(
            14, "(float[4, 4] x) => (y) <float[4, 4] w> { t = Gemm(x, w) y = Transpose<perm = [0, 1]>(t) }"
        ),
    ),
]
