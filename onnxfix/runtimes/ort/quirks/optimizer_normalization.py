"""Faults of the optimizer when it fuses nodes into LayerNormalization and its variants."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, op_name, rank, wants
from onnxfix.graph.chains import Chain, Match, feeds, producers, reachable, readers
from onnxfix.graph.folded import folded_constant, idle_input, is_scalar_constant, producer
from onnxfix.legality.conditions.operands import has_input, is_one_number
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import FusionQuirk, Quirk
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.releases import ORT, releases

_ROOT_MEAN_SQUARE = Chain("Pow [ReduceMean] Add Sqrt Div")
# The quirks are reported on the Sqrt, since the variance is the smallest tensor that a repair can copy.
_SPELLED_OUT = "Pow ReduceMean Add [Sqrt] Div Cast? Mul"
_DEFAULT_EPSILON = 1e-5


def _looks_like_start_of_attention(norm: ir.Node) -> bool:
    """AttentionFusion reads the bias of any normalization whose result is read two to six times."""
    left = [node for node in reachable(norm, readers, lambda node: bool(idle_input(node))) if not idle_input(node)]
    return not has_input(norm, 2) and sum(feeds(norm, value) for node in left for value in node.inputs) > 1


def is_in_layer_norm(mean: ir.Node) -> bool:
    """Whether a ReduceMean is part of a decomposed LayerNormalization, whose fused kernel adds in float32."""

    def centres(sub: ir.Node) -> bool:
        return op_name(sub) == "Sub" and "Pow" in map(op_name, readers(sub))

    squared = (source for square in producers(mean) if op_name(square) == "Pow" for source in producers(square))
    return op_name(mean) == "ReduceMean" and any(map(centres, (*readers(mean), *squared)))


def is_in_rms_norm(mean: ir.Node) -> bool:
    return any(_ROOT_MEAN_SQUARE.matches(mean))


def _centring(match: Match) -> tuple[ir.Node, ir.Node] | None:
    """The ReduceMean and the Sub before the Pow, if the normalization subtracts the mean."""
    sub = producer(match["Pow"].inputs[0])
    sub = producer(sub.inputs[0]) if sub and sub.op_type == "Cast" else sub
    if sub is None or sub.op_type != "Sub":
        return None
    return next(((mean, sub) for mean in map(producer, sub.inputs) if mean and mean.op_type == "ReduceMean"), None)


def _drops_an_axis(match: Match) -> bool:
    means = (match["ReduceMean"], *(_centring(match) or ())[:1])
    return any(not attribute(mean, "keepdims", 1) and rank(mean.outputs[0]) != 0 for mean in means)


def _has_other_exponent(match: Match) -> frozenset[Release]:
    exponent = folded_constant(match["Pow"].inputs[1])
    if exponent is not None and (exponent == 2).all():
        return frozenset()
    return ORT if _centring(match) else releases(last="1.27")


def _subtracts_from_the_mean(match: Match) -> bool:
    centring = _centring(match)
    return centring is not None and feeds(centring[0], centring[1].inputs[0])


def _loses_epsilon(match: Match) -> frozenset[Release]:
    """The fusion expects one stored float32 as the Add's second input, and otherwise takes its default."""
    first, second = match["Add"].inputs
    is_swapped = feeds(match["ReduceMean"], second)
    epsilon = first if is_swapped else second
    known = folded_constant(epsilon)
    if not is_scalar_constant(epsilon):
        return releases(last="1.31")
    if known is None or known.dtype not in (np.float32, np.float64) or np.allclose(known, _DEFAULT_EPSILON, atol=0):
        return frozenset()
    if is_swapped:
        return releases(last="1.31" if _centring(match) else "1.27")
    return releases(last="1.29") if known.dtype == np.float64 and _centring(match) else frozenset()


def _has_gain_of_one_element(match: Match) -> bool:
    width = (dims(match["Pow"].inputs[0]) or (None,))[-1]
    return width != 1 and any(rank(value) == 1 and is_one_number(value) for value in match["Mul"].inputs)


def if_fused_with_skip(when: Callable[[ir.Node], object]) -> Callable[[Match], object]:
    return lambda match: all(rank(value) == 3 for value in match[0].inputs) and when(match[1])


def _layer_norm(
    *, keepdims: int = 1, centred: str = "x, m", power: float = 2.0, epsilon: float | list[float] = 0.1, width: int = 4
) -> Example:
    mean = f"ReduceMean<axes = [-1], keepdims = {keepdims}>"
    shape = "" if isinstance(epsilon, float) else "[4]"
    return Example(
        17,
        f"""(float[4, 4, 4] x) => (y) <float[{width}] gain, float[4] shift, float{shape} epsilon> {{
            m = {mean}(x) c = Sub({centred}) p = Pow(c, power) v = {mean}(p) e = Add(v, epsilon)
            s = Sqrt(e) u = Div(c, s) g = Mul(u, gain) y = Add(g, shift)
        }}""",
        power=power,
        epsilon=epsilon,
    )


QUIRKS = [
    Quirk(
        "LayerNormalization",
        "the optimizer crashes the process on a LayerNormalization that has several readers and no bias",
        Effect.FAILS,
        releases(last="1.18"),
        _looks_like_start_of_attention,
        kind=OPTIMIZER_BUG,
        example=Example(
            17, "(float[2, 4] x) => (y, z) <float[4] scale> { t = LayerNormalization(x, scale) y = Neg(t) z = Abs(t) }"
        ),
    ),
    FusionQuirk(
        _SPELLED_OUT,
        "the optimizer fuses a normalization without regard to keepdims",
        Effect.WRONG,
        ORT,
        _drops_an_axis,
        example=_layer_norm(keepdims=0),
    ),
    FusionQuirk(
        _SPELLED_OUT,
        "the optimizer fuses a normalization as if its power were a square",
        Effect.WRONG,
        ORT,
        _has_other_exponent,
        example=_layer_norm(power=4.0),
    ),
    FusionQuirk(
        _SPELLED_OUT,
        "the optimizer fuses a normalization that subtracts its input from the mean, and loses the sign",
        Effect.WRONG,
        ORT,
        _subtracts_from_the_mean,
        example=_layer_norm(centred="m, x"),
    ),
    FusionQuirk(
        _SPELLED_OUT,
        "the optimizer fuses a normalization with another epsilon than its own",
        Effect.WRONG,
        releases(last="1.31"),
        _loses_epsilon,
        example=_layer_norm(epsilon=[0.1, 1, 2, 3]),
    ),
    FusionQuirk(
        _SPELLED_OUT,
        "the optimizer fuses a normalization into a kernel that cannot broadcast its gain",
        Effect.FAILS,
        releases(last="1.23"),
        _has_gain_of_one_element,
        example=_layer_norm(width=1),
    ),
    FusionQuirk(
        "Add LayerNormalization",
        "the optimizer fuses an Add into SkipLayerNormalization, which takes only vectors as its gain and bias",
        Effect.FAILS,
        releases(last="1.23"),
        if_fused_with_skip(lambda norm: any((rank(value) or 1) > 1 for value in norm.inputs[1:])),
        "is expected to have 1 dimension, got",
        example=Example(
            17,
            "(float[1, 3, 8] x, float[1, 3, 8] z) => (y) <float[1, 1, 8] g, float[1, 1, 8] b>"
            " { t = Add(x, z) y = LayerNormalization(t, g, b) }",
        ),
    ),
    FusionQuirk(
        "Add LayerNormalization",
        "the optimizer fuses an Add into SkipLayerNormalization, and loses the mean and the deviation",
        Effect.FAILS,
        releases("cpu", last="1.29") | releases("cuda"),
        if_fused_with_skip(lambda norm: wants(norm, 1) or wants(norm, 2)),
        example=Example(
            17,
            "(float[2, 3, 8] x, float[2, 3, 8] z) => (y, m) <float[8] g, float[8] b>"
            " { t = Add(x, z) y, m = LayerNormalization(t, g, b) }",
        ),
    ),
]
