"""Bitwise operators as integer arithmetic. The rewrites rely on a narrowing Cast to drop the high bits."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, attribute, constant, inputs, need_dtype, options
from onnxfix.graph.terms import Term, const, operands
from onnxfix.passes.precision.type_ranges import holds
from onnxfix.rewrite import Unsupported, rewrites

_INT64, _UINT64 = ir.DataType.INT64, ir.DataType.UINT64
_BYTEWISE = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
_POWERS = np.append(np.uint64(1) << np.arange(64, dtype=np.uint64), np.uint64(0)).view(np.int64)  # modulo 2^64


@rewrites("BitwiseNot", *_BYTEWISE, opset=18)
def bitwise_by_arithmetic(op: Builder, node: ir.Node) -> ir.Value:
    """Write a bitwise operator as integer arithmetic, with a table of all pairs of bytes where one is needed.

    CUDA had no bitwise kernels until recently, so each of these nodes ran on the CPU, between two copies. The
    arithmetic is exact.
    """
    x, y = operands(op, node, 2)
    if not x.dtype.is_integer() or x.dtype.bitwidth < 8:
        raise Unsupported("its operands are not integers of whole bytes")
    a: Term = x.to(ir.DataType.INT32 if holds(ir.DataType.INT32, x.dtype) else _INT64)  # WebGPU has no int64
    if node.op_type == "BitwiseNot":
        result = -1 - a
    elif node.op_type == "BitwiseAnd" and (modulus := _modulus_of(y, a.dtype)) is not None:
        result = a % modulus
    else:
        result = _bytewise(_BYTEWISE[node.op_type], a, y.to(a.dtype), x.dtype.bitwidth // 8)
    return result.to(x.dtype).value


def _modulus_of(mask: Term, dtype: ir.DataType) -> Term | None:
    """2^k if the mask is a constant with exactly its lowest k bits set, and otherwise None."""
    known = constant(mask.value)
    if known is None or not all(0 <= bits < dtype.max and bits & (bits + 1) == 0 for bits in map(int, known.flat)):
        return None
    return const(mask.op, known.astype(np.int64) + 1, dtype)


def _bytewise(function: np.ufunc, a: Term, b: Term, count: int) -> Term:
    every = np.arange(256, dtype=np.uint8)
    table = const(a.op, function.outer(every, every).ravel(), ir.DataType.UINT8)
    pairs = zip(_bytes(a, count), _bytes(b, count), strict=True)
    *lower, total = (table.Gather(left * 256 + right).to(a.dtype) for left, right in pairs)
    if count == a.dtype.bitwidth // 8:  # the highest byte holds the sign
        total = (total > 127).Where(total - 256, total)
    for byte in reversed(lower):
        total = total * 256 + byte
    return total


def _bytes(x: Term, count: int) -> Iterator[Term]:
    for _ in range(count):
        byte = x % 256
        yield byte
        x = (x - byte) // 256


@rewrites("BitShift", opset=28)
def shift_by_arithmetic(op: Builder, node: ir.Node) -> ir.Value:
    """Write BitShift as a product with, or a division by, a power of two.

    It fires where the target has no BitShift for the type, as on CUDA in all but recent releases. The result is exact.
    """
    x, y = operands(op, node, 2)
    bits: Term = x.to(_INT64)
    amount: Term = y.to(_INT64)
    amount = ((amount < 0) | (amount > 64)).Where(64, amount)
    direction = options(node, direction="").direction
    if direction == "LEFT":
        return (bits * const(op, _POWERS).Gather(amount)).to(x.dtype).value
    if direction != "RIGHT":
        raise Unsupported(f"its direction {direction!r} is unknown")
    divisor = const(op, _POWERS[np.minimum(np.arange(65), 62)]).Gather(amount)
    shifted = (bits - bits % divisor) // divisor
    if x.dtype.bitwidth == 64:  # the divisor 2^63 does not fit int64
        shifted = (amount > 62).Where(0 - (bits < 0).to(_INT64), shifted)
    if x.dtype == _UINT64:  # a uint64 with its top bit set reads as 2^64 less in int64
        shifted = (bits < 0).Where(shifted + const(op, _POWERS[::-1]).Gather(amount), shifted)
    return shifted.to(x.dtype).value


@rewrites("BitCast", opset=26)
def bitcast_by_cast(op: Builder, node: ir.Node) -> ir.Value:
    """Write a BitCast between integer types as a Cast, which keeps the bits; reinterpret a constant in advance.

    Only the CPU provider of recent releases has BitCast. Between a float and an integer that are known only at run
    time, there is no repair.
    """
    (x,) = inputs(node, 1)
    source, result = need_dtype(x), ir.DataType(attribute(node, "to"))
    if source.bitwidth != result.bitwidth:
        raise Unsupported("its two types differ in width")
    if source == result or (result.is_integer() and (source.is_integer() or source == ir.DataType.BOOL)):
        return op.cast(x, result)
    if source.bitwidth >= 8 and (known := constant(x)) is not None:
        return op.const(known.view(result.numpy()))
    raise Unsupported("no older operator reads or writes the bits of a float")
