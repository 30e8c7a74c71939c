"""The CPU provider's quirks in quantized operators.

On x86 without VNNI, the integer kernels add two products of uint8 by int8 in 16 bits, where the sum can saturate.
"""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute
from onnxfix.graph.folded import folded_constant
from onnxfix.legality.conditions.operands import differ, has_input, operand
from onnxfix.legality.conditions.quantized import loses_zero_points
from onnxfix.legality.conditions.saturation import INTEGER_KERNELS, LAYERS, saturating_operands
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import SATURATION
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.quirks.quantized import QUANTIZERS, code_type, has_scale_unlike_output, input_type
from onnxfix.runtimes.ort.releases import releases

_MESSAGE = "products of uint8 by int8 saturate on x86 processors without VNNI"


QUIRKS = [
    Quirk(
        "ConvInteger",
        "ConvInteger with a zero point for the weight alone crashes the process",
        Effect.FAILS,
        releases("cpu", last="1.21"),
        lambda node: has_input(node, 3) and not has_input(node, 2),
        example=Example(
            13, '(uint8[1, 1, 3, 3] x) => (y) <uint8[1, 1, 1, 1] w> { y = ConvInteger(x, w, "", z) }', z=np.uint8(5)
        ),
    ),
    Quirk(
        " ".join(INTEGER_KERNELS),
        _MESSAGE,
        Effect.WRONG,
        releases("cpu"),
        saturating_operands,
        kind=SATURATION,
        example=Example(13, "(uint8[2, 4] x) => (y) <int8[4, 2] w> { y = MatMulInteger(x, w) }", x=255, w=127),
        basis=Basis.SPECIFICATION,
        is_regional=True,
    ),
    Quirk(
        " ".join(LAYERS),
        f"the optimizer fuses a quantized layer into an integer kernel, whose {_MESSAGE}",
        Effect.WRONG,
        releases("cpu"),
        saturating_operands,
        kind=SATURATION,
        example=Example(
            13,
            "(uint8[2, 4] x) => (y) <int8[4, 2] w, uint8 z, int8 u>"
            " { a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, s, u) y = MatMul(a, b) }",
            x=255,
            w=127,
            s=0.1,
            u=0,
        ),
        basis=Basis.SPECIFICATION,
        is_regional=True,
    ),
    Quirk(
        QUANTIZERS,
        "this release has opset 21 but no blocked quantization",
        Effect.FAILS,
        releases("cpu", first="1.18", last="1.18"),
        lambda node: attribute(node, "block_size"),
        "scale must be 1D tensor with size",
        example=Example(
            21, "(int8[2, 4] x) => (y) <float[2, 2] scale> { y = DequantizeLinear<block_size = 2>(x, scale) }"
        ),
    ),
    Quirk(
        "QuantizeLinear",
        "the CPU truncates float16 instead of rounding it",
        Effect.WRONG,
        releases("cpu", last="1.29"),
        lambda node: (
            input_type(node, 0) == ir.DataType.FLOAT16
            and (node.version or 0) >= 19
            and (codes := code_type(node))
            and codes.is_integer()
        ),
        example=Example(
            19,
            "(float16[2] x) => (y) <float16 scale, int8 zero> { y = QuantizeLinear(x, scale, zero) }",
            x=[0.75, 2.75],
            scale=1,
        ),
    ),
    Quirk(
        "QuantizeLinear",
        "the CPU needs a scale of the input's type",
        Effect.FAILS,
        releases("cpu", first="1.23", last="1.31"),
        lambda node: differ(input_type(node, 0), input_type(node, 1)),
        "Tensor type mismatch",
        example=Example(
            23, "(float[4] x) => (y) <float16 scale, int8 zero> { y = QuantizeLinear(x, scale, zero) }", scale=0.125
        ),
    ),
    Quirk(
        "DequantizeLinear",
        "the CPU needs a scale of the output's type",
        Effect.FAILS,
        releases("cpu", first="1.23", last="1.30"),
        has_scale_unlike_output,
        "Tensor type mismatch",
        example=Example(23, "(int8[4] x) => (y) { y = DequantizeLinear<output_dtype = 10>(x, scale) }", scale=0.5),
    ),
    Quirk(
        "DequantizeLinear",
        "the CPU refuses a zero point for int32",
        Effect.FAILS,
        releases("cpu", last="1.23"),
        lambda node: (
            input_type(node, 0) == ir.DataType.INT32
            and (zero := folded_constant(operand(node, 2))) is not None
            and zero.any()
        ),
        "DequantizeLinear with type int32 or float8 should have no zero point",
        example=Example(
            13, "(int32[4] x) => (y) <int32 zero> { y = DequantizeLinear(x, scale, zero) }", scale=0.5, zero=2
        ),
    ),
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
