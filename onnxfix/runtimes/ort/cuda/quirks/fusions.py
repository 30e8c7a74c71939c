"""Fusions whose result CUDA refuses."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import type_name
from onnxfix.graph.chains import Match, reachable, readers
from onnxfix.graph.folded import (
    absorbed_input,
    idle_input,
)
from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import FusionQuirk
from onnxfix.runtimes.ort.cpu.quirks.optimizer import gates_its_input
from onnxfix.runtimes.ort.releases import releases


def _adds_residual_without_bias(match: Match) -> bool:
    conv = match[0]
    # An offset that the Conv absorbs becomes its bias; a factor does not.
    has_bias = has_input(conv, 2) or any(node.op_type != "Mul" for node in _absorbed(conv))
    return type_name(conv.inputs[0]) == "float" and not has_bias


def _absorbed(conv: ir.Node) -> Iterator[ir.Node]:
    behind = reachable(conv, readers, lambda node: bool(idle_input(node) or absorbed_input(node)))
    return (node for node in behind if absorbed_input(node) and not idle_input(node))


QUIRKS = [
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
