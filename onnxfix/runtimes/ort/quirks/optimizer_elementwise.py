"""Faults of the optimizer when it merges elementwise nodes: Relu and Clip, Div and Mul, or several Casts."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import origin, rank, stored_tensor, type_name
from onnxfix.graph.chains import Match, feeds, is_returned, producers, reachable, readers
from onnxfix.graph.folded import idle_input, is_constant, is_number, is_scalar_constant, producer, source
from onnxfix.graph.spans import span, span_of_type
from onnxfix.legality import Trait, releases_with
from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import FusionQuirk
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.releases import ORT, releases

_DROPS_WRAPPING_CASTS = ORT & releases_with(Trait.DROPS_WRAPPING_CASTS)
FLOATS = ("bfloat16", "double", "float", "float16")


def _is_integer(value: ir.Value | None) -> bool:
    return "int" in (type_name(value) or "")


def _has_integer_or_float64_minimum(match: Match) -> bool:
    low = match[1].inputs[1] if has_input(match[1], 1) else None
    return is_constant(low) and (_is_integer(low) or type_name(low) == "double")


def adds_axes(scalar: ir.Value | None, *others: ir.Value | None) -> bool:
    """Whether broadcasting a constant of one element gives the result more axes than the other operands have."""
    ranks = [rank(value) for value in others]
    return is_scalar_constant(scalar) and all(count is not None and count < (rank(scalar) or 0) for count in ranks)


def _differs_from_one_division(match: Match) -> bool:
    div, mul = match.nodes
    one, divisor = div.inputs
    if not is_number(one, 1):
        return False
    return _is_integer(one) or adds_axes(one, divisor, *(value for value in mul.inputs if not feeds(div, value)))


def _merges_casts(match: Match) -> frozenset[Release]:
    """The releases that remove the first Cast, which they do if only Casts read it.

    The oldest release also removes a round trip between two types, and longer chains of Casts.
    """
    first, second = match.nodes[:2]
    if not is_returned(first) and all(node.op_type == "Cast" or idle_input(node) for node in readers(first)):
        return _DROPS_WRAPPING_CASTS if not all(map(idle_input, match.nodes[1:-1])) else ORT
    return _DROPS_WRAPPING_CASTS if type_name(first.inputs[0]) == type_name(second.outputs[0]) else frozenset()


def _drops_lossy_cast(match: Match) -> frozenset[Release]:
    """The releases that take the first Cast for lossless, though it changes the result by more than rounding."""
    first = match[0]
    x, between, y = first.inputs[0], first.outputs[0], match[-1].outputs[0]
    if x is None or x.dtype is None or between.dtype is None or y.dtype is None or is_constant(x):
        return frozenset()
    if _is_integer(x) and _is_integer(between):
        keeps_low_bits = _is_integer(y) and y.dtype.bitwidth <= between.dtype.bitwidth
        # Casts that a pass has added are often merged later, so `protect-wrapping-casts` handles them at the end.
        is_rewritten = first.graph is None or origin(first)
        if keeps_low_bits or is_rewritten or span(x).within(span_of_type(between.dtype)):
            return frozenset()
        return ORT if type_name(y) == "bool" else _DROPS_WRAPPING_CASTS
    is_float = type_name(x) in FLOATS
    rounds = is_float and type_name(between) in FLOATS and between.dtype.bitwidth < x.dtype.bitwidth
    if type_name(y) == "bool" and (rounds or (is_float and _is_integer(between))):
        return ORT
    return _DROPS_WRAPPING_CASTS if rounds and _is_integer(y) else frozenset()


def _loses_an_operand(match: Match) -> bool:
    """Whether the Mul's other operand comes from a no-op node that the optimizer removes after this fusion.

    The fusion adds no edge from that node to the Div, so the Div keeps a reference to the removed output. A no-op that
    the Div already depends on is removed before the fusion, and does no harm.
    """
    div, mul = match.nodes
    if stored_tensor(source(div.inputs[0])) is None or not is_number(div.inputs[0], 1):
        return False
    others = (value.producer() for value in mul.inputs if value and not feeds(div, value))
    idle = [node for node in others if node and idle_input(node) and not node.outputs[0].is_graph_output()]
    return any(node not in reachable(div, producers, lambda _: True) for node in idle)


def gates_its_input(match: Match) -> bool:
    """Whether the match is `x * Sigmoid(x)` or `x * Sigmoid(alpha * x)`, which the optimizer fuses into QuickGelu."""
    sigmoid, product = match.nodes
    scaling = producer(sigmoid.inputs[0])
    gated = (*sigmoid.inputs, *(scaling.inputs if scaling and scaling.op_type == "Mul" else ()))
    return not set(map(source, gated)).isdisjoint(map(source, product.inputs))


QUIRKS = [
    FusionQuirk(
        "Relu Clip",
        "the optimizer merges a Relu into a Clip, and knows no float64 or integer minimum",
        Effect.FAILS,
        ORT,
        _has_integer_or_float64_minimum,
        "Unexpected data type for Clip 'min' input",
        example=Example(14, "(double[6] x) => (y) { r = Relu(x) y = Clip(r, low) }", low=np.float64(-0.5)),
    ),
    FusionQuirk(
        "Div Mul",
        "the optimizer turns 1 / x * y into y / x, even for integers or where the 1 adds axes",
        Effect.WRONG,
        ORT,
        _differs_from_one_division,
        example=Example(14, "(int64[2] x, int64[2] v) => (y) { d = Div(one, x) y = Mul(d, v) }", one=1, x=2, v=8),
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
        "Cast! Cast* Cast",
        "the optimizer drops a Cast that truncates or wraps, because another Cast follows",
        Effect.WRONG,
        releases(last="1.25"),
        lambda match: _merges_casts(match) & _drops_lossy_cast(match),
        example=Example(
            14, "(float[2] x) => (y) { i = Cast<to = 6>(x) b = Cast<to = 9>(i) y = Cast<to = 1>(b) }", x=[0.5, 2]
        ),
    ),
]
