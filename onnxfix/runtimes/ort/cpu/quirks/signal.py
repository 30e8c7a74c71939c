"""The CPU provider's quirks in STFT."""

import onnx_ir as ir

from onnxfix.graph import dims
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases


def _is_complex(node: ir.Node) -> bool:
    return (dims(node.inputs[0]) or ())[2:] == (2,)


QUIRKS = [
    Quirk(
        "STFT",
        "STFT misreads a complex signal",
        Effect.WRONG,
        releases("cpu", last="1.27"),
        _is_complex,
        example=Example(
            17, '(float[1, 16, 2] x) => (y) { y = STFT<onesided = 0>(x, step, "", length) }', step=4, length=8
        ),
    ),
    Quirk(
        "STFT",
        "STFT misapplies its window to a complex signal",
        Effect.WRONG,
        releases("cpu", first="1.28", last="1.30"),
        lambda node: _is_complex(node) and operand(node, 2),
        example=Example(
            17, "(float[1, 16, 2] x) => (y) <float[8] window> { y = STFT<onesided = 0>(x, step, window) }", step=4
        ),
    ),
]
