"""Quirks of the CPU's kernels for quantized operators."""

import onnx_ir as ir

from onnxfix.graph import attribute, constant
from onnxfix.legality.conditions.operands import differ, operand
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.quantized import QUANTIZERS, code_type, has_scale_unlike_output, input_type
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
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
            input_type(node, 0) == ir.DataType.INT32 and (zero := constant(operand(node, 2))) is not None and zero.any()
        ),
        "DequantizeLinear with type int32 or float8 should have no zero point",
        example=Example(
            13, "(int32[4] x) => (y) <int32 zero> { y = DequantizeLinear(x, scale, zero) }", scale=0.5, zero=2
        ),
    ),
]
