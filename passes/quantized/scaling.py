"""Helpers for the quantized passes: shaping scales and zero points, converting codes, and reading packed weights."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, dims, need_dim, need_dtype, need_rank, rank, stored_tensor
from onnxfix.graph.nodes import SMALL
from onnxfix.graph.values import Array, contents
from onnxfix.legality.conditions.operands import is_one_number
from onnxfix.rewrite import Unsupported

FLOAT = ir.DataType.FLOAT
BYTES = (ir.DataType.UINT8, ir.DataType.INT8)
LEAVES_INTEGER_KERNELS = "it computes a quantized layer in float32, so activations can move by a quantization step"


def is_zero(zero_point: ir.Value | None) -> bool:
    known = contents(zero_point)
    return zero_point is None or (known is not None and known.dtype != object and not known.astype(np.float32).any())


def scalar(op: Builder, value: ir.Value) -> ir.Value:
    return value if rank(value) == 0 else reshaped(op, value, [])


def reshaped(op: Builder, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    if dims(value) == tuple(shape):
        return value
    tensor = stored_tensor(value)
    if tensor is None or tensor.size > SMALL:
        return op.Reshape(value, np.array(shape, np.int64))
    return op.const(tensor.numpy().reshape(shape))


def along(op: Builder, parameter: ir.Value, axis: int, x: ir.Value) -> ir.Value:
    """A per-tensor or per-axis parameter, shaped to broadcast against `x`."""
    if is_one_number(parameter):
        return scalar(op, parameter)
    if rank(parameter) not in (None, 1):
        raise Unsupported("a scale or zero point is neither one number nor one for each channel")
    following = -axis - 1 if axis < 0 else need_rank(x) - axis - 1
    if following < 0:
        raise Unsupported(f"its input has no axis {axis}")
    return reshaped(op, parameter, [-1] + [1] * following) if following else parameter


def dequantize(op: Builder, x: ir.Value, scale: ir.Value, zero_point: ir.Value | None, axis: int = 1) -> ir.Value:
    """Emit a DequantizeLinear.

    The integer operators allow a per-channel scale with a single zero point, or the reverse. DequantizeLinear does not,
    so the single value is repeated.
    """
    if is_one_number(scale) and (zero_point is None or is_one_number(zero_point)):
        # The zero point is always stated. Without one, ONNX Runtime up to 1.23 treats int8 as uint8 when it moves
        # quantizers across a Reshape or Transpose.
        zero_point = op.const(0, need_dtype(x)) if zero_point is None else scalar(op, zero_point)
        return op.DequantizeLinear(x, scalar(op, scale), zero_point)
    if zero_point is not None and is_one_number(zero_point):
        zero_point = _repeated(op, zero_point, like=scale)
    elif zero_point is not None and is_one_number(scale):
        scale = _repeated(op, scale, like=zero_point)
    return op.DequantizeLinear(x, scale, zero_point, axis=axis % need_rank(x) if rank(x) else axis)


def _repeated(op: Builder, single: ir.Value, like: ir.Value) -> ir.Value:
    return op.Expand(single, op.const([need_dim(like, 0, "scale")]))


def quantize(op: Builder, y: ir.Value, scale: ir.Value, zero_point: ir.Value) -> ir.Value:
    if not is_one_number(scale) and dims(scale) is not None:
        raise Unsupported("its output has more than one scale")
    return op.QuantizeLinear(y, scalar(op, scale), scalar(op, zero_point))


def as_float(op: Builder, codes: ir.Value) -> ir.Value:
    """Convert quantized codes to float32.

    A large 8-bit weight goes through DequantizeLinear and so stays small in memory. ONNX Runtime would constant-fold a
    Cast when it loads the model.
    """
    codes = in_whole_bytes(op, codes)
    tensor = stored_tensor(codes)
    if tensor is not None and tensor.size > SMALL and codes.dtype in BYTES:
        return dequantize(op, codes, op.const(1, FLOAT), None)
    return op.cast(codes, FLOAT)


def centred(op: Builder, codes: ir.Value, zero_point: ir.Value | None) -> ir.Value:
    """`codes - zero_point` in float32. For a weight, ONNX Runtime computes it once, at load."""
    wide = op.cast(codes, FLOAT)
    return wide if zero_point is None or is_zero(zero_point) else op.Sub(wide, op.cast(zero_point, FLOAT))


def in_whole_bytes(op: Builder, codes: ir.Value) -> ir.Value:
    """Widen a stored tensor of 2-bit or 4-bit integers to 8 bits, which every release can read."""
    dtype = need_dtype(codes)
    if not dtype.is_integer() or dtype.bitwidth >= 8 or (tensor := stored_tensor(codes)) is None:
        return codes
    wide = ir.DataType.INT8 if dtype.is_signed() else ir.DataType.UINT8
    return derived(op, tensor, wide, tensor.shape.numpy(), lambda array: array)


def as_unsigned(op: Builder, codes: ir.Value) -> ir.Value:
    """Convert int8 codes to uint8 by adding 128."""
    if (tensor := stored_tensor(codes)) is not None:
        return derived(op, tensor, ir.DataType.UINT8, tensor.shape.numpy(), lambda array: array.view(np.uint8) ^ 128)
    return op.Cast(op.Add(op.Cast(codes, to=ir.DataType.INT32), 128), to=ir.DataType.UINT8)


def derived(
    op: Builder, source: ir.TensorProtocol, dtype: ir.DataType, shape: Sequence[int], convert: Callable[[Array], Array]
) -> ir.Value:
    """A constant that `convert` computes from `source`. A large one is not computed until its values are needed."""

    def compute() -> ir.TensorProtocol:
        return ir.Tensor(np.ascontiguousarray(convert(source.numpy())).astype(dtype.numpy()).reshape(shape))

    return op.tensor(compute() if math.prod(shape) <= SMALL else ir.LazyTensor(compute, dtype, ir.Shape(shape)))


def need_stored(value: ir.Value | None, role: str) -> ir.TensorProtocol:
    if (tensor := stored_tensor(value)) is None:
        raise Unsupported(f"its {role} is not stored in the model")
    return tensor


def unpacked(packed: Array, bits: int) -> Array:
    """Split each byte of the last axis into codes of `bits` bits, low bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return ((packed[..., None] >> shifts) & np.uint8(2**bits - 1)).reshape(*packed.shape[:-1], -1)
