"""Code that goes by the length of a node's list of inputs or outputs, and so reads a trailing one that is omitted."""

import onnx_ir as ir

from onnxfix.targets.problems import ORT, Effect, runtimes
from onnxfix.targets.quirk import Quirk

_REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
_COUNT_INPUTS = {
    "Concat DFT LayerNormalization Max MaxUnpool Mean Min Sum": ORT,
    "com.microsoft::QLinearAdd com.microsoft::QLinearMul": ORT,
    "Conv ConvTranspose com.microsoft::FusedConv": runtimes("cuda", last="1.30"),
    "ConvInteger": runtimes("cpu", last="1.21"),
    "DequantizeLinear": runtimes(last="1.16"),
    "Squeeze": runtimes("cpu") | runtimes("cuda", last="1.30"),
    _REDUCTIONS: runtimes("cpu", last="1.16") | runtimes("cuda", last="1.19"),
}


def _ends_in_empty_input(node: ir.Node) -> bool:
    return bool(node.inputs) and node.inputs[-1] is None


QUIRKS = [
    *(
        Quirk(ops, "a trailing empty input is refused, or crashes the process", Effect.FAILS, on, _ends_in_empty_input)
        for ops, on in _COUNT_INPUTS.items()
    ),
    Quirk(
        "BatchNormalization",
        "BatchNormalization takes trailing empty outputs for a request to train",
        Effect.FAILS,
        ORT,
        lambda node: len(node.outputs) > 1 and all(value.name == "" for value in node.outputs[1:]),
    ),
    Quirk(
        "com.microsoft::GroupQueryAttention",
        "GroupQueryAttention takes a trailing empty output for a request for its scores",
        Effect.FAILS,
        runtimes("cpu", first="1.23", last="1.30") | runtimes("cuda", first="1.23"),
        lambda node: len(node.outputs) > 3 and node.outputs[-1].name == "",
        "buffer was provided but qk_output attribute was not configured",
    ),
]
