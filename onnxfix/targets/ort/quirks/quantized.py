"""Quirks of the kernels for quantized operators."""

import onnx_ir as ir

from onnxfix.graph import attribute, constant, dims, rank
from onnxfix.targets.problems import ORT, Effect, runtimes
from onnxfix.targets.quirk import Quirk

_T = ir.DataType
_BYTES = (_T.INT8, _T.UINT8)
_FLOAT8_ON_CUDA = (_T.FLOAT8E4M3FN, _T.FLOAT8E5M2)
_QUANTIZERS = "QuantizeLinear DequantizeLinear"
_MATMUL_NBITS, _GATHER = "com.microsoft::MatMulNBits", "com.microsoft::GatherBlockQuantized"


def _input(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def _dtype(node: ir.Node, position: int) -> ir.DataType | None:
    return value.dtype if (value := _input(node, position)) else None


def _is_vector(value: ir.Value | None) -> bool:
    """Whether a scale or zero point has, or may have, more than one element."""
    return any(size != 1 for size in dims(value) or ())


def may_differ(zero_point: ir.Value | None) -> bool:
    """Whether the channels can have different zero points."""
    return _is_vector(zero_point) and ((known := constant(zero_point)) is None or len(set(known.flat)) > 1)


def _code_type(node: ir.Node) -> ir.DataType | None:
    return node.outputs[0].dtype if node.op_type == "QuantizeLinear" else _dtype(node, 0)


def _differ(first: ir.DataType | None, second: ir.DataType | None) -> bool:
    return None not in (first, second) and first != second


def _has_odd_packed_zero_points(node: ir.Node) -> bool:
    """Whether each row of 4-bit zero points ends in the middle of a byte."""
    if _dtype(node, 3) != _T.UINT8 or attribute(node, "bits", 4) != 4:
        return False
    if node.op_type == "MatMulNBits":
        return bool(-(-attribute(node, "K") // max(1, attribute(node, "block_size"))) % 2)
    blocks = (dims(node.inputs[2]) or (None,))[-1]
    return not isinstance(blocks, int) or blocks % 2 == 1


def _bits(node: ir.Node) -> int:
    return int(attribute(node, "bits", 4))


def _needs_unpacking(node: ir.Node) -> bool:
    return _dtype(node, 3) not in (None, _T.UINT8) or _input(node, 4) is not None


_LINEAR = [
    Quirk(
        _QUANTIZERS,
        "CUDA refuses a scale for each element of a 1-D tensor",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: (
            rank(node.inputs[0]) == 1
            and _is_vector(node.inputs[1])
            and not attribute(node, "block_size")
            and _code_type(node) in (*_BYTES, *_FLOAT8_ON_CUDA, _T.INT4, _T.UINT4)
        ),
        "x_shape.NumDimensions() > 1 was false",
    ),
    Quirk(
        _QUANTIZERS,
        "CUDA quantizes in blocks only to 4 bits",
        Effect.FAILS,
        runtimes("cuda", first="1.20"),
        lambda node: attribute(node, "block_size") and _code_type(node) in (*_BYTES, *_FLOAT8_ON_CUDA),
        "Unsupported quantization type",
    ),
    Quirk(
        _QUANTIZERS,
        "this release has opset 21 but no blocked quantization",
        Effect.FAILS,
        runtimes("cpu", first="1.18", last="1.18"),
        lambda node: attribute(node, "block_size"),
        "scale must be 1D tensor with size",
    ),
    Quirk(
        _QUANTIZERS,
        "a tensor of one block is taken for a tensor without blocks",
        Effect.FAILS,
        runtimes(first="1.19"),
        lambda node: attribute(node, "block_size") and dims(node.inputs[1]) in ((), (1,)),
        "block_size must be 0 for per-tensor quantization",
    ),
    Quirk(
        "QuantizeLinear",
        "the CPU truncates float16 instead of rounding it",
        Effect.WRONG,
        runtimes("cpu", last="1.29"),
        lambda node: (
            _dtype(node, 0) == _T.FLOAT16
            and (node.version or 0) >= 19
            and (codes := _code_type(node))
            and codes.is_integer()
        ),
    ),
    Quirk(
        "QuantizeLinear",
        "the CPU needs a scale of the input's type",
        Effect.FAILS,
        runtimes("cpu", first="1.23", last="1.31"),
        lambda node: _differ(_dtype(node, 0), _dtype(node, 1)),
        "Tensor type mismatch",
    ),
    Quirk(
        "QuantizeLinear",
        "the precision of the division is ignored",
        Effect.WRONG,
        runtimes("cpu", last="1.31") | runtimes("cuda"),
        lambda node: attribute(node, "precision", 0) not in (0, _T.FLOAT, _dtype(node, 1)),
    ),
    Quirk(
        "DequantizeLinear",
        "the CPU needs a scale of the output's type",
        Effect.FAILS,
        runtimes("cpu", first="1.23", last="1.30"),
        lambda node: _differ(_dtype(node, 1), node.outputs[0].dtype),
        "Tensor type mismatch",
    ),
    Quirk(
        "DequantizeLinear",
        "the CPU refuses a zero point for int32",
        Effect.FAILS,
        runtimes("cpu", last="1.23"),
        lambda node: _dtype(node, 0) == _T.INT32 and (zero := constant(_input(node, 2))) is not None and zero.any(),
        "DequantizeLinear with type int32 or float8 should have no zero point",
    ),
]

_INTEGER = [
    Quirk(
        "ConvInteger",
        "ConvInteger refuses a zero point for each filter",
        Effect.FAILS,
        ORT,
        lambda node: _is_vector(_input(node, 3)),
        "Non per-tensor quantization is not supported now",
    ),
    Quirk(
        "MatMulInteger",
        "MatMulInteger refuses a zero point for each row",
        Effect.FAILS,
        ORT,
        lambda node: _is_vector(_input(node, 2)),
        "input1 zero point must be a scalar or 1D tensor of size 1",
    ),
    Quirk(
        "MatMulInteger",
        "CUDA's MatMulInteger refuses a zero point for each column",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: _dtype(node, 0) == _dtype(node, 1) == _T.INT8 and _is_vector(_input(node, 3)),
        "input2 zero point must be a scalar or 1D tensor of size 1",
    ),
    Quirk(
        "QLinearMatMul",
        "QLinearMatMul refuses a scale or zero point for each row",
        Effect.FAILS,
        ORT,
        lambda node: any(_is_vector(node.inputs[position]) for position in (1, 2, 6, 7)),
        "QLinearMatmul : input zero point must be a scalar or 1D tensor of size 1",
    ),
    Quirk(
        "QLinearConv com.microsoft::QLinearConv",
        "QLinearConv needs the same zero point for every filter",
        Effect.FAILS,
        runtimes(last="1.26"),
        lambda node: may_differ(node.inputs[5]),
        "zero point of per-channel filter must be same",
    ),
]

_BLOCKED = [
    Quirk(
        _MATMUL_NBITS,
        "MatMulNBits has no 8-bit weights in this release",
        Effect.FAILS,
        runtimes("cpu", last="1.22") | runtimes("cuda", last="1.21"),
        lambda node: _bits(node) == 8,
        "Only 4b quantization is supported",
    ),
    Quirk(
        _MATMUL_NBITS,
        "MatMulNBits has no 2-bit weights in this release",
        Effect.FAILS,
        runtimes("cpu", last="1.23") | runtimes("cuda", last="1.30"),
        lambda node: _bits(node) == 2,
        "quantization is supported for MatMulNBits op, additional bits support is planned",
    ),
    Quirk(
        _MATMUL_NBITS,
        "MatMulNBits takes only 2, 4 or 8 bits",
        Effect.FAILS,
        ORT,
        lambda node: _bits(node) not in (2, 4, 8),
    ),
    Quirk(
        _MATMUL_NBITS,
        "MatMulNBits supports float zero points and g_idx only for 4 bits",
        Effect.FAILS,
        ORT,
        lambda node: _bits(node) != 4 and _needs_unpacking(node),
        "quantization is supported for unpacked compute",
    ),
    Quirk(
        _MATMUL_NBITS,
        "CUDA's MatMulNBits has no bias",
        Effect.FAILS,
        runtimes("cuda", first="1.19", last="1.27"),
        lambda node: _input(node, 5) is not None,
        "MatMulNBits does not support bias in CUDA kernel",
    ),
    Quirk(
        _MATMUL_NBITS,
        "this release does not pad the rows of MatMulNBits's zero points",
        Effect.WRONG,
        runtimes(last="1.16"),
        _has_odd_packed_zero_points,
    ),
    Quirk(
        _GATHER,
        "this release does not pad the rows of GatherBlockQuantized's zero points",
        Effect.WRONG,
        runtimes(first="1.23", last="1.26"),
        _has_odd_packed_zero_points,
    ),
    Quirk(
        _GATHER,
        "GatherBlockQuantized has no packed zero points in this release",
        Effect.FAILS,
        runtimes(first="1.22", last="1.22"),
        lambda node: _dtype(node, 3) == _T.UINT8,
    ),
    Quirk(
        _GATHER,
        "GatherBlockQuantized has no 2-bit tables in this release",
        Effect.FAILS,
        runtimes(last="1.26"),
        lambda node: _dtype(node, 0) == _T.UINT8 and _bits(node) == 2,
    ),
]

QUIRKS = [*_LINEAR, *_INTEGER, *_BLOCKED]
