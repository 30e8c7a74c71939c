"""Quirks of CUDA's kernels for quantized operators."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, constant, rank
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.conditions.quantized import is_vector
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.quirks.quantized import MATMUL_NBITS, QUANTIZERS, code_type, input_type
from onnxfix.runtimes.ort.releases import releases

_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_FLOAT8_ON_CUDA = (ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E5M2)
_WITH_BIAS = Example(
    13,
    "(float[2, 32] x) => (y) <uint8[4, 1, 16] w, float[4] scales, float[4] bias>"
    ' { y = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 4, block_size = 32>(x, w, scales, "", "", bias) }',
)


def _ignores_groups(node: ir.Node) -> bool:
    if operand(node, 4) is None or operand(node, 3) is None or input_type(node, 3) == ir.DataType.UINT8:
        return False
    groups, block = constant(node.inputs[4]), attribute(node, "block_size") or 1
    return groups is None or not np.array_equal(groups.ravel(), np.arange(groups.size) // block)


QUIRKS = [
    Quirk(
        QUANTIZERS,
        "CUDA refuses a scale for each element of a 1-D tensor",
        Effect.FAILS,
        releases("cuda"),
        lambda node: (
            rank(node.inputs[0]) == 1
            and is_vector(node.inputs[1])
            and not attribute(node, "block_size")
            and code_type(node) in (*_BYTES, *_FLOAT8_ON_CUDA, ir.DataType.INT4, ir.DataType.UINT4)
        ),
        "x_shape.NumDimensions() > 1 was false",
        example=Example(
            13, "(int8[3] x) => (y) <float[3] scale, int8[3] zero> { y = DequantizeLinear<axis = 0>(x, scale, zero) }"
        ),
    ),
    Quirk(
        QUANTIZERS,
        "CUDA quantizes in blocks only to 4 bits",
        Effect.FAILS,
        releases("cuda", first="1.20"),
        lambda node: attribute(node, "block_size") and code_type(node) in (*_BYTES, *_FLOAT8_ON_CUDA),
        "Unsupported quantization type",
        example=Example(
            21, "(int8[2, 4] x) => (y) <float[2, 2] scale> { y = DequantizeLinear<block_size = 2>(x, scale) }"
        ),
    ),
    Quirk(
        "MatMulInteger",
        "CUDA's MatMulInteger refuses a zero point for each column",
        Effect.FAILS,
        releases("cuda"),
        lambda node: input_type(node, 0) == input_type(node, 1) == ir.DataType.INT8 and is_vector(operand(node, 3)),
        "input2 zero point must be a scalar or 1D tensor of size 1",
        example=Example(
            13, '(int8[2, 4] x) => (y) <int8[4, 4] w, int8[4] zero> { y = MatMulInteger(x, w, "", zero) }', zero=[1, 2]
        ),
    ),
    Quirk(
        MATMUL_NBITS,
        "CUDA's MatMulNBits has no bias",
        Effect.FAILS,
        releases("cuda", first="1.22", last="1.27"),
        lambda node: operand(node, 5) is not None,
        "MatMulNBits does not support bias in CUDA kernel",
        example=_WITH_BIAS,
    ),
    Quirk(
        MATMUL_NBITS,
        "CUDA's MatMulNBits ignores its bias",
        Effect.WRONG,
        releases("cuda", first="1.19", last="1.21"),
        lambda node: operand(node, 5) is not None,
        example=_WITH_BIAS,
        basis=Basis.SOURCE,
    ),
    Quirk(
        MATMUL_NBITS,
        "CUDA's MatMulNBits ignores g_idx if its zero points are floats",
        Effect.WRONG,
        releases("cuda", first="1.18"),
        _ignores_groups,
        example=Example(
            13,
            "(float[2, 32] x) => (y) <uint8[4, 2, 8] w, float[8] scales, float[8] zeros, int32[32] groups> {"
            " y = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 4, block_size = 16>(x, w, scales, zeros, groups) }",
            groups=[0, 1],
        ),
        basis=Basis.SOURCE,
    ),
]
