"""Rewrites of a DequantizeLinear of a stored weight, so that its codes are signed and its zero point is 0.

The pass that chooses among them is in `symmetric.py`.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, attribute, inputs, need_constant, need_dtype, stored_tensor
from onnxfix.graph.values import Array
from onnxfix.passes.quantized.scaling import derived, need_stored

_INT4, _INT8 = ir.DataType.INT4, ir.DataType.INT8


def _array(value: ir.Value) -> Array:
    return need_constant(value, "scale or zero point")


def _broadcastable(node: ir.Node, parameter: Array, shape: Sequence[int]) -> Array:
    """Reshape or repeat a scale or zero point so that it broadcasts against codes of `shape`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = attribute(node, "axis", 1) % len(shape)
    if block_size := attribute(node, "block_size"):
        return np.asarray(parameter.take(np.arange(shape[axis]) // block_size, axis))
    return parameter.reshape(-1, *[1] * (len(shape) - axis - 1))


def _centring_function(node: ir.Node, *, by_sign: bool) -> Callable[[Array], Array]:
    """A function that subtracts the zero point from codes. With `by_sign`, it also multiplies by the scale's sign."""
    _, scale, zero_point = inputs(node, 3)
    zeros = np.zeros((), np.int16) if zero_point is None else _array(zero_point).astype(np.int16)
    signs = np.sign(_array(scale).astype(np.float32)) if by_sign and stored_tensor(scale) else np.ones(())
    return lambda codes: (
        (codes.astype(np.int16) - _broadcastable(node, zeros, codes.shape))
        * _broadcastable(node, signs.astype(np.int16), codes.shape)
    )


def signed_type(node: ir.Node) -> ir.DataType | None:
    """The narrowest of int4 and int8 that holds the weight's codes minus their zero point, or None if neither does.

    For int8 the scales must be positive, so their signs move into the codes. int4 keeps its scales as they are.
    """
    codes = _array(inputs(node, 3)[0])
    may_stay_narrow = need_dtype(node.inputs[0]).bitwidth == 4 and codes.size % 2 == 0
    for dtype in [_INT4] * may_stay_narrow + [_INT8]:
        centred = _centring_function(node, by_sign=dtype == _INT8)(codes)
        if dtype.min <= centred.min(initial=0) and centred.max(initial=0) <= dtype.max:
            return dtype
    return None


def values_of(node: ir.Node) -> Array:
    """The float32 result of a DequantizeLinear whose inputs are all constant."""
    codes, scale, zero_point = inputs(node, 3)
    values = _array(codes).astype(np.int64)
    if zero_point is not None:
        values = values - _broadcastable(node, _array(zero_point).astype(np.int64), values.shape)
    steps = _broadcastable(node, _array(scale).astype(np.float32), values.shape)
    return values.astype(np.float32) * steps


def as_constant(op: Builder, node: ir.Node) -> ir.Value:
    return op.const(values_of(node), need_dtype(node.outputs[0]))


def shifted_weight(op: Builder, node: ir.Node) -> ir.Value:
    codes, scale, _ = inputs(node, 3)
    dtype, tensor = signed_type(node), stored_tensor(codes)
    assert dtype and tensor
    signed = derived(op, tensor, dtype, tensor.shape.numpy(), _centring_function(node, by_sign=dtype == _INT8))
    if dtype == _INT8 and stored_tensor(scale) and not (steps := _array(scale).astype(np.float32)).min() > 0:
        scale = op.const(np.where(steps == 0, 1, np.abs(steps)), scale.dtype)
    return _without_zero_point(op, node, signed, scale)


def weight_and_offset(op: Builder, node: ir.Node) -> ir.Value:
    """Shift 8-bit codes into the range of int8, and add the difference back after the DequantizeLinear.

    This is for weights whose codes do not fit int8 once the zero point is subtracted.
    """
    codes, scale, zero_point = inputs(node, 3)
    tensor, middle = need_stored(codes, "weight"), int(codes.dtype.min) + 128
    shape = tensor.shape.numpy()
    zeros = np.zeros(()) if zero_point is None else _array(zero_point).astype(np.float32)
    offset = (middle - _broadcastable(node, zeros, shape)) * _broadcastable(node, _array(scale), shape)
    signed = derived(op, tensor, _INT8, shape, lambda array: array.astype(np.int16) - middle)
    return op.Add(_without_zero_point(op, node, signed, scale), op.const(offset, scale.dtype))


def _without_zero_point(op: Builder, node: ir.Node, codes: ir.Value, scale: ir.Value) -> ir.Value:
    op.opset = node.version or op.opset
    return op.like(node, [codes, scale])[0]
