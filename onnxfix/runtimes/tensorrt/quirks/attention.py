"""TensorRT's quirks in RotaryEmbedding."""

import onnx_ir as ir

from onnxfix.graph import dims
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.example import Example
from onnxfix.runtimes.tensorrt.quirks import refused


def _broadcasts_rotations(node: ir.Node) -> bool:
    x, by_token = dims(node.inputs[0]), dims(operand(node, 3) or node.inputs[1])
    return bool(x and by_token and by_token[0] == 1 and x[0] != 1)


QUIRKS = [
    refused(
        "RotaryEmbedding",
        "does not broadcast RotaryEmbedding's tables over the batch",
        _broadcasts_rotations,
        Example(23, "(float[2, 2, 3, 8] x, float[1, 3, 4] table) => (y) { y = RotaryEmbedding(x, table, table) }"),
    ),
]
