"""The WebGPU provider's quirks in quantized operators."""

from onnxfix.graph import type_name
from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import PARTIAL_SUMS
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.quantized import has_scale_unlike_output
from onnxfix.runtimes.ort.releases import releases
from onnxfix.runtimes.ort.webgpu.quirks import NO_SHADER

QUIRKS = [
    Quirk(
        "com.microsoft::MatMulNBits",
        "WebGPU's MatMulNBits takes no g_idx",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: has_input(node, 4),
        "group_idx as input is not supported yet",
        example=Example(
            13,
            "(float[1, 32] x) => (y) <uint8[2, 2, 8] w, float[2, 2] s, int32[32] g>"
            ' { y = com.microsoft.MatMulNBits<K = 32, N = 2, bits = 4, block_size = 16>(x, w, s, "", g) }',
            g=[0, 1],
        ),
    ),
    Quirk(
        "com.microsoft::MatMulNBits",
        "WebGPU's MatMulNBits adds in float16, so a partial sum of large activations overflows",
        Effect.WRONG,
        releases("webgpu"),
        lambda node: type_name(node.inputs[0]) == "float16",
        kind=PARTIAL_SUMS,
        example=Example(
            13,
            "(float16[1, 256] x) => (y) <uint8[8, 8, 16] w, float16[64] s>"
            " { y = com.microsoft.MatMulNBits<K = 256, N = 8, bits = 4, block_size = 32>(x, w, s) }",
            x=[8000] * 128 + [-7000] * 128,
            w=0x99,
            s=0.25,
        ),
    ),
    Quirk(
        "DequantizeLinear",
        "WebGPU's DequantizeLinear needs a scale of the output's type",
        Effect.FAILS,
        releases("webgpu"),
        has_scale_unlike_output,
        NO_SHADER,
        example=Example(23, "(int8[4] x) => (y) { y = DequantizeLinear<output_dtype = 10>(x, s) }", s=0.5),
    ),
]
