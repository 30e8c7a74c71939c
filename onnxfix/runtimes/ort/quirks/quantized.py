"""Quirks that several providers have in quantized operators."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims
from onnxfix.legality.conditions.operands import differ, operand
from onnxfix.legality.conditions.quantized import is_vector, may_differ
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import ORT, releases

QUANTIZERS = "QuantizeLinear DequantizeLinear"
MATMUL_NBITS, GATHER_BLOCKS = "com.microsoft::MatMulNBits", "com.microsoft::GatherBlockQuantized"


def input_type(node: ir.Node, position: int) -> ir.DataType | None:
    return value.dtype if (value := operand(node, position)) else None


def has_scale_unlike_output(node: ir.Node) -> bool:
    return differ(input_type(node, 1), node.outputs[0].dtype)


def code_type(node: ir.Node) -> ir.DataType | None:
    return node.outputs[0].dtype if node.op_type == "QuantizeLinear" else input_type(node, 0)


def _has_odd_packed_zero_points(node: ir.Node) -> bool:
    """Whether each row of 4-bit zero points ends in the middle of a byte."""
    if input_type(node, 3) != ir.DataType.UINT8 or attribute(node, "bits", 4) != 4:
        return False
    if node.op_type == "MatMulNBits":
        return bool(-(-attribute(node, "K") // max(1, attribute(node, "block_size"))) % 2)
    blocks = (dims(node.inputs[2]) or (None,))[-1]
    return not isinstance(blocks, int) or blocks % 2 == 1


def _bits(node: ir.Node) -> int:
    return int(attribute(node, "bits", 4))


def _needs_unpacking(node: ir.Node) -> bool:
    return input_type(node, 3) not in (None, ir.DataType.UINT8) or operand(node, 4) is not None


QUIRKS = [
    Quirk(
        QUANTIZERS,
        "a tensor of one block is taken for a tensor without blocks",
        Effect.FAILS,
        releases(first="1.19"),
        lambda node: attribute(node, "block_size") and dims(node.inputs[1]) in ((), (1,)),
        "block_size must be 0 for per-tensor quantization",
        example=Example(
            21, "(int8[4] x) => (y) <float[1] scale> { y = DequantizeLinear<axis = 0, block_size = 4>(x, scale) }"
        ),
    ),
    Quirk(
        "QuantizeLinear",
        "the precision of the division is ignored",
        Effect.WRONG,
        releases("cpu", last="1.31") | releases("cuda"),
        lambda node: attribute(node, "precision", 0) not in (0, ir.DataType.FLOAT, input_type(node, 1)),
        example=Example(
            23,
            "(float[2] x) => (y) <int8 zero> { y = QuantizeLinear<precision = 10>(x, scale, zero) }",
            x=[100.51, 1],
            scale=1.0,
        ),
    ),
    Quirk(
        "ConvInteger",
        "ConvInteger refuses a zero point for each filter",
        Effect.FAILS,
        ORT,
        lambda node: is_vector(operand(node, 3)),
        "Non per-tensor quantization is not supported now",
        example=Example(
            13,
            '(uint8[1, 1, 3, 3] x) => (y) <uint8[2, 1, 2, 2] w, uint8[2] zero> { y = ConvInteger(x, w, "", zero) }',
            zero=[1, 2],
        ),
    ),
    Quirk(
        "MatMulInteger",
        "MatMulInteger refuses a zero point for each row",
        Effect.FAILS,
        ORT,
        lambda node: is_vector(operand(node, 2)),
        "input1 zero point must be a scalar or 1D tensor of size 1",
        example=Example(
            13, "(int8[2, 4] x) => (y) <int8[4, 4] w, int8[2, 1] zero> { y = MatMulInteger(x, w, zero) }", zero=[1, 2]
        ),
    ),
    Quirk(
        "QLinearMatMul",
        "QLinearMatMul refuses a scale or zero point for each row",
        Effect.FAILS,
        ORT,
        lambda node: any(is_vector(node.inputs[position]) for position in (1, 2, 6, 7)),
        "QLinearMatmul : input zero point must be a scalar or 1D tensor of size 1",
        example=Example(
            13,
            "(uint8[2, 4] x) => (y) <uint8[4, 3] w, uint8[2, 1] zeros, uint8 zero>"
            " { y = QLinearMatMul(x, scales, zeros, w, one, zero, one, zero) }",
            scales=[[1.0], [2.0]],
            one=1.0,
        ),
    ),
    Quirk(
        "QLinearConv com.microsoft::QLinearConv",
        "QLinearConv needs the same zero point for every filter",
        Effect.FAILS,
        releases(last="1.26"),
        lambda node: may_differ(node.inputs[5]),
        "zero point of per-channel filter must be same",
        example=Example(
            13,
            "(uint8[1, 1, 3, 3] x) => (y) <uint8[2, 1, 2, 2] w, uint8 zero, uint8[2] zeros>"
            " { y = QLinearConv(x, one, zero, w, ones, zeros, one, zero) }",
            one=1.0,
            ones=[1.0, 1.0],
            zero=0,
            zeros=[0, 1],
        ),
    ),
    Quirk(
        MATMUL_NBITS,
        "MatMulNBits has no 8-bit weights in this release",
        Effect.FAILS,
        releases("cpu", last="1.22") | releases("cuda", last="1.21"),
        lambda node: _bits(node) == 8,
        "Only 4b quantization is supported",
        example=Example(
            13,
            "(float[2, 32] x) => (y) <uint8[4, 1, 32] w, float[4] scales>"
            " { y = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 8, block_size = 32>(x, w, scales) }",
        ),
    ),
    Quirk(
        MATMUL_NBITS,
        "MatMulNBits has no 2-bit weights in this release",
        Effect.FAILS,
        releases("cpu", last="1.23") | releases("cuda", last="1.30"),
        lambda node: _bits(node) == 2,
        "quantization is supported for MatMulNBits op, additional bits support is planned",
        example=Example(
            13,
            "(float[2, 32] x) => (y) <uint8[4, 1, 8] w, float[4] scales>"
            " { y = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 2, block_size = 32>(x, w, scales) }",
        ),
    ),
    Quirk(
        MATMUL_NBITS,
        "MatMulNBits takes only 2, 4 or 8 bits",
        Effect.FAILS,
        ORT,
        lambda node: _bits(node) not in (2, 4, 8),
        example=Example(
            13,
            "(float[2, 32] x) => (y) <uint8[4, 1, 12] w, float[4] scales>"
            " { y = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 3, block_size = 32>(x, w, scales) }",
        ),
    ),
    Quirk(
        MATMUL_NBITS,
        "MatMulNBits supports float zero points and g_idx only for 4 bits",
        Effect.FAILS,
        ORT,
        lambda node: _bits(node) != 4 and _needs_unpacking(node),
        "quantization is supported for unpacked compute",
        example=Example(
            13,
            "(float[2, 32] x) => (y) <uint8[4, 1, 32] w, float[4] scales, float[4] zeros>"
            " { y = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 8, block_size = 32>(x, w, scales, zeros) }",
        ),
    ),
    Quirk(
        MATMUL_NBITS,
        "this release does not pad the rows of MatMulNBits's zero points",
        Effect.WRONG,
        releases(last="1.16"),
        _has_odd_packed_zero_points,
        example=Example(
            13,
            "(float[2, 32] x) => (y) <uint8[4, 1, 16] w, float[4] scales, uint8[4] zeros>"
            " { y = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 4, block_size = 32>(x, w, scales, zeros) }",
        ),
    ),
    Quirk(
        GATHER_BLOCKS,
        "this release does not pad the rows of GatherBlockQuantized's zero points",
        Effect.WRONG,
        releases(first="1.23", last="1.26"),
        _has_odd_packed_zero_points,
        example=Example(
            13,
            "(int64[2] at) => (float[2, 32] y) <uint8[4, 16] table, float[4, 1] scales, uint8[4, 1] zeros>"
            " { y = com.microsoft.GatherBlockQuantized<block_size = 32>(table, at, scales, zeros) }",
            at=[1, 3],
            zeros=[1, 2, 3, 4],
        ),
    ),
    Quirk(
        GATHER_BLOCKS,
        "GatherBlockQuantized has no packed zero points in this release",
        Effect.FAILS,
        releases(first="1.22", last="1.22"),
        lambda node: input_type(node, 3) == ir.DataType.UINT8,
        example=Example(
            13,
            "(int64[2] at) => (float[2, 32] y) <uint8[4, 16] table, float[4, 1] scales, uint8[4, 1] zeros>"
            " { y = com.microsoft.GatherBlockQuantized<block_size = 32>(table, at, scales, zeros) }",
        ),
    ),
    Quirk(
        GATHER_BLOCKS,
        "GatherBlockQuantized has no 2-bit tables in this release",
        Effect.FAILS,
        releases(last="1.26"),
        lambda node: input_type(node, 0) == ir.DataType.UINT8 and _bits(node) == 2,
        example=Example(
            13,
            "(int64[2] at) => (float[2, 32] y) <uint8[4, 8] table, float[4, 1] scales>"
            " { y = com.microsoft.GatherBlockQuantized<bits = 2, block_size = 32>(table, at, scales) }",
        ),
    ),
]
