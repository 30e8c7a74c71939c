"""Fusions whose result CUDA refuses."""

from onnxfix.graph import dims, stored_tensor, type_name
from onnxfix.graph.chains import Match
from onnxfix.targets.example import Example
from onnxfix.targets.ort.quirks.operands import has_input
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.providers.cpu.quirks.optimizer import gates_its_input
from onnxfix.targets.quirk import FusionQuirk


def _adds_residual_without_bias(match: Match) -> bool:
    conv, add, _ = match.nodes
    becomes_bias = any(stored_tensor(value) is not None and (dims(value) or (1,))[-1] == 1 for value in add.inputs)
    return type_name(conv.inputs[0]) == "float" and not has_input(conv, 2) and not becomes_bias


QUIRKS = [
    FusionQuirk(
        "[Conv] Add Relu",
        "the optimizer fuses a residual into a Conv that has no bias, and passes it as the bias",
        Effect.FAILS,
        runtimes("cuda", last="1.19"),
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
        runtimes("cuda", last="1.22"),
        lambda match: type_name(match[0].outputs[0]) == "bfloat16" and gates_its_input(match),
        "implemented only for the following types",
        example=Example(
            14, "(float[n, 8] x) => (y) { b = Cast<to = 16>(x) s = Sigmoid(b) m = Mul(b, s) y = Cast<to = 1>(m) }"
        ),
    ),
]
