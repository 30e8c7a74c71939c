"""MatMulNBits with `g_idx`, where an H100 computes what the operator's description says, and the CPU does not."""

import numpy as np

from onnxfix.legality.conditions.quantized import loses_zero_points
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "com.microsoft::MatMulNBits",
        "with g_idx, the CPU's MatMulNBits takes every packed zero point for 8",
        Effect.WRONG,
        releases("cpu", first="1.18"),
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
