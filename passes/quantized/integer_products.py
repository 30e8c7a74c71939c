"""Passes for the standard integer operators MatMulInteger, ConvInteger, QLinearMatMul and QLinearConv."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Outputs,
    attributes,
    dims,
    inputs,
    need_dtype,
    need_rank,
    op_name,
    origin,
    rank,
)
from onnxfix.graph.values import contents
from onnxfix.legality.conditions.operands import is_one_number
from onnxfix.legality.conditions.quantized import may_differ
from onnxfix.passes.precision.type_ranges import KEEPS_EVERY_VALUE
from onnxfix.passes.quantized.scaling import (
    BYTES,
    FLOAT,
    LEAVES_INTEGER_KERNELS,
    along,
    as_unsigned,
    centred,
    dequantize,
    is_zero,
    quantize,
    reshaped,
    scalar,
)
from onnxfix.rewrite import Unsupported, rewrites

_INT8, _INT32 = ir.DataType.INT8, ir.DataType.INT32
_LARGEST_EXACT_SUM = 2**24  # float32 holds every integer up to here


@rewrites("MatMulInteger", "ConvInteger", opset=13)
def integer_product_in_float(op: Builder, node: ir.Node) -> ir.Value:
    """Multiply the integers in float32, which the GPU can do.

    This is exact while no sum can exceed 2^24. Longer sums need `--allow-lossy`, and so do the layers of a
    quantized network. The file keeps its 8-bit weights; ONNX Runtime expands them when it loads the model.
    """
    x, w, x_zero, w_zero = inputs(node, 4)
    is_part_of_a_layer = node.graph is None or origin(node) is not None
    if is_part_of_a_layer or ((source := x.producer()) and op_name(source) == "DynamicQuantizeLinear"):
        op.lossy(LEAVES_INTEGER_KERNELS)
    elif _products_per_sum(node) * _largest_distance(x, x_zero) * _largest_distance(w, w_zero) > _LARGEST_EXACT_SUM:
        op.lossy("it adds integers in float32, which rounds sums beyond 2^24")
    if node.op_type == "MatMulInteger":
        y = op.MatMul(centred(op, x, x_zero and _per_row(op, x_zero)), centred(op, w, w_zero))
    else:
        filters = centred(op, w, w_zero and along(op, w_zero, 0, w))
        # cuDNN may choose an inexact algorithm, so the result is rounded to whole numbers.
        y = op.Round(op.Conv(centred(op, x, x_zero), filters, **attributes(node)))
    y = op.Cast(y, to=_INT32)
    if cast := y.producer():
        cast.meta[KEEPS_EVERY_VALUE] = True
    return y


def _products_per_sum(node: ir.Node) -> float:
    left, right = (dims(value) or (None, None) for value in node.inputs[:2])
    inner = left[-1] if isinstance(left[-1], int) else right[max(0, len(right) - 2)]
    sizes = right[1:] if node.op_type == "ConvInteger" else (inner,)
    return math.prod(size if isinstance(size, int) else math.inf for size in sizes)


def _largest_distance(codes: ir.Value, zero_point: ir.Value | None) -> int:
    """The largest possible value of `abs(code - zero_point)`."""
    dtype = need_dtype(codes)
    zeros = np.zeros(1) if is_zero(zero_point) else contents(zero_point)
    if zeros is None or zeros.dtype == object:
        return 255
    return int(max(dtype.max - int(zeros.min()), int(zeros.max()) - dtype.min))


@rewrites("MatMulInteger", "ConvInteger", opset=13)
def unsigned_integer_product(op: Builder, node: ir.Node) -> ir.Value:
    """Shift the operands to uint8, and subtract per-channel zero points afterwards. The result is the same.

    The CPU lacks int8 ConvInteger before 1.24, and refuses a zero point for each filter or row in every release.
    """
    x, w, x_zero, w_zero = inputs(node, 4)
    (x, x_zero), (w, w_zero) = _unsigned(op, x, x_zero), _unsigned(op, w, w_zero)
    if node.op_type == "ConvInteger" and w_zero is not None and not is_one_number(w_zero):
        window_sums = op.like(node, [x, _ones_like(op, w), x_zero])[0]
        excess = op.Mul(window_sums, along(op, op.cast(w_zero, _INT32), 1, w))
        return op.Sub(op.like(node, [x, w, x_zero])[0], excess)
    if node.op_type == "MatMulInteger" and x_zero is not None and not is_one_number(x_zero):
        column_sums = op.like(node, [_ones_like(op, x), w, None, w_zero])[0]
        excess = op.Mul(column_sums, _per_row(op, op.cast(x_zero, _INT32)))
        return op.Sub(op.like(node, [x, w, None, w_zero])[0], excess)
    return op.like(node, [x, w, x_zero, w_zero])[0]


def _unsigned(op: Builder, codes: ir.Value, zero_point: ir.Value | None) -> tuple[ir.Value, ir.Value | None]:
    """Convert int8 codes and their zero point to uint8. Adding 128 to both keeps their difference."""
    if need_dtype(codes) != _INT8:
        return codes, zero_point
    return as_unsigned(op, codes), as_unsigned(op, zero_point or op.const(0, _INT8))


def _ones_like(op: Builder, codes: ir.Value) -> ir.Value:
    return op.ConstantOfShape(op.Shape(codes), value=np.ones(1, np.uint8))


def _per_row(op: Builder, parameter: ir.Value) -> ir.Value:
    """Reshape a scale or zero point of MatMul's left operand, so that it broadcasts along the rows."""
    if is_one_number(parameter):
        return scalar(op, parameter)
    return reshaped(op, parameter, [-1, 1]) if need_rank(parameter, "zero point") == 1 else parameter


@rewrites("QLinearMatMul", "QLinearConv", opset=21)
def dequantize_integer_layer(op: Builder, node: ir.Node) -> ir.Value:
    """Run it in float32, between DequantizeLinear and QuantizeLinear. The weights stay quantized.

    CUDA has neither operator, so every such layer would run on the CPU. Float sums can round a result to the
    neighbouring code, so this needs `--allow-lossy`.
    """
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = _with_float_scales(op, node)
    is_conv = node.op_type == "QLinearConv"
    if not all(map(is_one_number, (x_scale, x_zero, y_scale))) or rank(w_scale) not in (0, 1):
        raise Unsupported("its scales are not for whole tensors and output channels")
    if is_conv and may_differ(w_zero):
        raise Unsupported("ONNX Runtime would fuse it again, and refuse its zero points")
    op.lossy(LEAVES_INTEGER_KERNELS)
    operands = dequantize(op, x, x_scale, x_zero), dequantize(op, w, w_scale, w_zero, axis=0 if is_conv else -1)
    if is_conv:
        float_bias = bias and op.Mul(op.cast(bias, FLOAT), op.Mul(x_scale, w_scale))
        return quantize(op, op.Conv(*operands, float_bias, **attributes(node)), y_scale, y_zero)
    return quantize(op, op.MatMul(*operands), y_scale, y_zero)


@rewrites("QLinearMatMul", "QLinearConv", opset=21)
def requantize_integer_product(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Give it float32 scales, or write it as the plain integer product followed by QuantizeLinear.

    This handles the mixtures of int8 and uint8, and the zero points for each row or filter, that the CPU refuses.
    """
    yield op.like(node, _with_float_scales(op, node))[0]
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = _with_float_scales(op, node)
    if not is_one_number(y_scale):
        raise Unsupported("its output has more than one scale")
    if node.op_type == "QLinearMatMul":
        sums, x_scale = op.MatMulInteger(x, w, x_zero, w_zero), _per_row(op, x_scale)
    else:
        sums, w_scale = op.ConvInteger(x, w, x_zero, w_zero, **attributes(node)), along(op, w_scale, 1, w)
        if bias is not None:
            sums = op.Add(sums, along(op, bias, 1, w))
    steps = op.Mul(op.Cast(sums, to=FLOAT), op.Div(op.Mul(x_scale, w_scale), y_scale))
    yield quantize(op, steps, op.const(1, FLOAT), y_zero)


def _with_float_scales(op: Builder, node: ir.Node) -> list[Any]:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = inputs(node, 9)
    if any(need_dtype(value) not in BYTES for value in (x, w, y_zero)):
        raise Unsupported("it multiplies 8-bit floats")
    x_scale, w_scale, y_scale = (op.cast(scale, FLOAT) for scale in (x_scale, w_scale, y_scale))
    return [x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias]


@rewrites("ConvInteger")
def add_input_zero_point(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Give ConvInteger's input a zero point of 0.

    Old releases crash if the weight has a zero point and the input has none.
    """
    x, w, x_zero, w_zero = inputs(node, 4)
    if x_zero is None and w_zero is not None:
        yield op.like(node, [x, w, op.const(0, need_dtype(x)), w_zero])
