"""MatMulNBits with `g_idx`, where an H100 computes what the operator's description says, and the CPU does not."""

import numpy as np

from onnxfix.graph import type_name
from onnxfix.targets.example import Example
from onnxfix.targets.ort.quirks.operands import has_input, operand
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Quirk

QUIRKS = [
    Quirk(
        "com.microsoft::MatMulNBits",
        "with g_idx, the CPU's MatMulNBits takes every packed zero point for 8",
        Effect.WRONG,
        runtimes("cpu", first="1.18"),
        lambda node: has_input(node, 4) and type_name(operand(node, 3)) == "uint8",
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
