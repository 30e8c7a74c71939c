"""Fusions whose result the CUDA provider refuses or computes wrongly: residuals into Conv, and bfloat16 nodes."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import dims, type_name
from onnxfix.graph.axes import aligned
from onnxfix.graph.chains import Match, reachable, readers
from onnxfix.graph.folded import absorbed_input, idle_input
from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import FusionQuirk
from onnxfix.runtimes.ort.quirks.optimizer_elementwise import gates_its_input
from onnxfix.runtimes.ort.quirks.optimizer_normalization import if_fused_with_skip
from onnxfix.runtimes.ort.releases import releases


def _adds_residual_without_bias(match: Match) -> bool:
    conv = match[0]
    # An offset that the Conv absorbs becomes its bias; a factor does not.
    has_bias = has_input(conv, 2) or any(node.op_type != "Mul" for node in _absorbed(conv))
    return type_name(conv.inputs[0]) == "float" and not has_bias


def _absorbed(conv: ir.Node) -> Iterator[ir.Node]:
    behind = reachable(conv, readers, lambda node: bool(idle_input(node) or absorbed_input(node)))
    return (node for node in behind if absorbed_input(node) and not idle_input(node))


def _residual_is_larger(match: Match) -> bool:
    conv, add, _ = match.nodes
    before, after = dims(conv.outputs[0]), dims(add.outputs[0])
    if type_name(conv.outputs[0]) != "float" or not before or not after:
        return False
    pairs = zip(*aligned([before, after]), strict=True)
    return len(before) < len(after) or any(size == 1 and other not in (1, None) for size, other in pairs)


QUIRKS = [
    FusionQuirk(
        "Add LayerNormalization",
        "the optimizer fuses bfloat16 nodes into SkipLayerNormalization, which lacks that type",
        Effect.FAILS,
        releases("cuda", last="1.23"),
        if_fused_with_skip(lambda norm: type_name(norm.inputs[0]) == "bfloat16"),
        example=Example(
            17,
            "(float[2, 3, 8] x) => (y) <bfloat16[8] g>"
            " { b = Cast<to = 16>(x) p = Mul(b, b) t = Add(b, p) n = LayerNormalization(t, g, g) y = Cast<to = 1>(n) }",
        ),
    ),
    FusionQuirk(
        "[Conv] Add Relu",
        "the optimizer fuses a residual into a Conv that has no bias, and passes it as the bias",
        Effect.FAILS,
        releases("cuda", last="1.19"),
        _adds_residual_without_bias,
        "bias should be 1D",
        example=Example(
            14, "(float[1, 4, 5, 5] x, float[4, 4, 1, 1] w) => (y) { c = Conv(x, w) s = Add(x, c) y = Relu(s) }"
        ),
    ),
    FusionQuirk(
        "[Conv] Add Relu",
        "the optimizer fuses a residual into a Conv whose result it would enlarge by broadcasting",
        Effect.WRONG,
        releases("cuda", last="1.19"),
        _residual_is_larger,
        example=Example(
            14,
            "(float[1, 4, 1, 1] x, float[1, 4, 5, 5] z) => (y) <float[4, 4, 1, 1] w, float[4] b>"
            " { c = Conv(x, w, b) s = Add(c, z) y = Relu(s) }",
        ),
    ),
    FusionQuirk(
        "Sigmoid Mul",
        "the optimizer fuses bfloat16 nodes into QuickGelu, which lacks that type",
        Effect.FAILS,
        releases("cuda", last="1.22"),
        lambda match: type_name(match[0].outputs[0]) == "bfloat16" and gates_its_input(match),
        "implemented only for the following types",
        example=Example(
            14, "(float[n, 8] x) => (y) { b = Cast<to = 16>(x) s = Sigmoid(b) m = Mul(b, s) y = Cast<to = 1>(m) }"
        ),
    ),
]
