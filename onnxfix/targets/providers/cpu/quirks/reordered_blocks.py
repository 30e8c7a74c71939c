"""MatMulNBits with `g_idx`, where an H100 computes what the operator's description says, and the CPU does not."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, type_name
from onnxfix.graph.folded import (
    folded_constant,
)
from onnxfix.targets.example import Example
from onnxfix.targets.ort.quirks.operands import has_input, operand
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Quirk


def loses_zero_points(node: ir.Node) -> bool:
    """Symmetric quantizers store the 8 that the kernel assumes."""
    if not has_input(node, 4) or type_name(operand(node, 3)) != "uint8":
        return False
    packed, rows = folded_constant(node.inputs[3]), attribute(node, "N", 0)
    if packed is None or rows < 1 or packed.size % rows:
        return True
    blocks = -(-attribute(node, "K", 0) // (attribute(node, "block_size") or 1))
    zeros = np.stack([packed & 15, packed >> 4], axis=-1).reshape(rows, -1)
    return bool((zeros[:, :blocks] != 8).any())


QUIRKS = [
    Quirk(
        "com.microsoft::MatMulNBits",
        "with g_idx, the CPU's MatMulNBits takes every packed zero point for 8",
        Effect.WRONG,
        runtimes("cpu", first="1.18"),
        loses_zero_points,
        example=Example(
            17,
            """(float[1, 32] x) => (float[1, 1] y) <uint8[1, 2, 8] w, float[2] scales, uint8[1] zeros> {
            y = com.microsoft.MatMulNBits<K = 32, N = 1, bits = 4, block_size = 16>(x, w, scales, zeros, groups) }""",
            x=[1],
            w=[0x33],
            scales=[1],
            zeros=[0x11],
            groups=np.arange(32, dtype=np.int32) // 16,
            y=[[64]],
        ),
    ),
]
