"""The WebGPU provider's quirks in Pad."""

import onnx_ir as ir

from onnxfix.graph import attribute
from onnxfix.graph.folded import folded_constant
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases


def _wraps_what_it_crops(pad: ir.Node) -> bool:
    amounts = folded_constant(operand(pad, 1))
    return attribute(pad, "mode") == "wrap" and amounts is not None and amounts.min(initial=0) < 0


QUIRKS = [
    Quirk(
        "Pad",
        "WebGPU's Pad wraps around elements that it has cropped",
        Effect.WRONG,
        releases("webgpu"),
        _wraps_what_it_crops,
        example=Example(19, '(float[5] x) => (y) { y = Pad<mode = "wrap">(x, p) }', p=[2, -2]),
    ),
]
