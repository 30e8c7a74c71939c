"""The CUDA provider's quirks in quantized operators."""

import math

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, type_name
from onnxfix.graph.folded import folded_constant
from onnxfix.legality.conditions.dynamic_sizes import ordinary_count
from onnxfix.legality.conditions.operands import fixed, has_input, operand
from onnxfix.legality.conditions.quantized import implies_zero_points, is_vector
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Basis, Quirk
from onnxfix.runtimes.ort.cuda.quirks import MOST_ROWS
from onnxfix.runtimes.ort.quirks.quantized import GATHER_BLOCKS, MATMUL_NBITS, QUANTIZERS, code_type, input_type
from onnxfix.runtimes.ort.releases import releases

_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_FLOAT8_ON_CUDA = (ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E5M2)
_WITH_BIAS = Example(
    13,
    "(float[2, 32] x) => (y) <uint8[4, 1, 16] w, float[4] scales, float[4] bias>"
    ' { y = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 4, block_size = 32>(x, w, scales, "", "", bias) }',
)


def _multiplies_too_many_rows(node: ir.Node) -> bool | Avoid:
    """With a single matrix on the right, the batch counts as rows."""
    rows = (dims(node.inputs[0]) or ())[0 if rank(node.inputs[1]) in (1, 2) else -2 : -1]
    is_certain = math.prod(size for size in rows if isinstance(size, int)) > MOST_ROWS
    return is_certain or (ordinary_count(rows) > MOST_ROWS and Avoid("a batch that has more rows in all"))


def _ignores_groups(node: ir.Node) -> bool:
    if operand(node, 4) is None or operand(node, 3) is None or input_type(node, 3) == ir.DataType.UINT8:
        return False
    groups, block = folded_constant(node.inputs[4]), attribute(node, "block_size") or 1
    return groups is None or not np.array_equal(groups.ravel(), np.arange(groups.size) // block)


def _has_partial_block(node: ir.Node) -> bool:
    codes_a_byte = 8 // max(1, attribute(node, "bits", 4)) if type_name(node.inputs[0]) == "uint8" else 1
    length = (fixed(node, 0, attribute(node, "quantize_axis", 1)) or 0) * codes_a_byte
    return bool(length % (attribute(node, "block_size", 128) or 1))


def _pads_zero_points(node: ir.Node) -> bool:
    """Each row's zero points are padded to whole bytes, and the kernel indexes them as if they were not."""
    if type_name(node.inputs[0]) != "uint8" or not has_input(node, 3):
        return False
    bits = attribute(node, "bits", 4)
    if not (fixed(node, 2, -1) or 0) * bits % 8:
        return False
    packed = folded_constant(node.inputs[3])
    return packed is None or not (packed == (int(packed.max(initial=0)) % 2**bits) * (255 // (2**bits - 1))).all()


QUIRKS = [
    Quirk(
        "MatMulInteger",
        "cuBLAS multiplies at most 65,535 rows of int8",
        Effect.FAILS,
        releases("cuda"),
        _multiplies_too_many_rows,
        "cublasGemmEx",
        example=Example(13, "(int8[70000, 4] x) => (y) <int8[4, 3] w> { y = MatMulInteger(x, w) }"),
        basis=Basis.GPU,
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
    Quirk(
        GATHER_BLOCKS,
        "CUDA's GatherBlockQuantized takes a missing zero point for 0, not for the middle of the range",
        Effect.WRONG,
        releases("cuda", first="1.23", last="1.31"),  # 1.32 is right; no earlier release is known to have the fix
        implies_zero_points,
        example=Example(
            17,
            """(int64[3] at) => (float[3, 64] y) <uint8[4, 32] table, float[4, 2] scales> {
            y = com.microsoft.GatherBlockQuantized<block_size = 32>(table, at, scales) }""",
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        GATHER_BLOCKS,
        "CUDA's GatherBlockQuantized takes the wrong scales if a row ends in a partial block",
        Effect.WRONG,
        releases("cuda", first="1.23"),
        _has_partial_block,
        example=Example(
            17,
            """(int64[3] at) => (float[3, 48] y) <uint8[4, 24] table, float[4, 2] scales, uint8[4, 1] zeros> {
            y = com.microsoft.GatherBlockQuantized<block_size = 32>(table, at, scales, zeros) }""",
            at=[1, 2, 3],
        ),
        basis=Basis.SOURCE,
    ),
    Quirk(
        GATHER_BLOCKS,
        "CUDA's GatherBlockQuantized takes the wrong zero points if a row has an odd number of blocks",
        Effect.WRONG,
        releases("cuda", first="1.23"),
        _pads_zero_points,
        example=Example(
            17,
            """(int64[3] at) => (float[3, 96] y) <uint8[4, 48] table, float[4, 3] scales, uint8[4, 2] zeros> {
            y = com.microsoft.GatherBlockQuantized<block_size = 32>(table, at, scales, zeros) }""",
            at=[1, 2, 3],
            zeros=[0x21, 0x03, 0x54, 0x06],
        ),
        basis=Basis.SOURCE,
    ),
]
