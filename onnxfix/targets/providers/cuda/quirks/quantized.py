"""Quirks of CUDA's kernels for quantized operators."""

import onnx_ir as ir

from onnxfix.graph import attribute, rank
from onnxfix.targets.ort.quirks.operands import operand
from onnxfix.targets.ort.quirks.quantized import MATMUL_NBITS, QUANTIZERS, code_type, input_type, is_vector
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Quirk

_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_FLOAT8_ON_CUDA = (ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E5M2)

QUIRKS = [
    Quirk(
        QUANTIZERS,
        "CUDA refuses a scale for each element of a 1-D tensor",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: (
            rank(node.inputs[0]) == 1
            and is_vector(node.inputs[1])
            and not attribute(node, "block_size")
            and code_type(node) in (*_BYTES, *_FLOAT8_ON_CUDA, ir.DataType.INT4, ir.DataType.UINT4)
        ),
        "x_shape.NumDimensions() > 1 was false",
    ),
    Quirk(
        QUANTIZERS,
        "CUDA quantizes in blocks only to 4 bits",
        Effect.FAILS,
        runtimes("cuda", first="1.20"),
        lambda node: attribute(node, "block_size") and code_type(node) in (*_BYTES, *_FLOAT8_ON_CUDA),
        "Unsupported quantization type",
    ),
    Quirk(
        "MatMulInteger",
        "CUDA's MatMulInteger refuses a zero point for each column",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: input_type(node, 0) == input_type(node, 1) == ir.DataType.INT8 and is_vector(operand(node, 3)),
        "input2 zero point must be a scalar or 1D tensor of size 1",
    ),
    Quirk(
        MATMUL_NBITS,
        "CUDA's MatMulNBits has no bias",
        Effect.FAILS,
        runtimes("cuda", first="1.19", last="1.27"),
        lambda node: operand(node, 5) is not None,
        "MatMulNBits does not support bias in CUDA kernel",
    ),
]
