"""Opset steps for elementwise arithmetic, Gemm and signal processing."""

import functools

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, inputs, need_constant, need_dtype, need_rank, options, rank
from onnxfix.passes.unfuse.matmul import scaled_product
from onnxfix.passes.versions.shared_steps import INT64, listed, without
from onnxfix.rewrite import Step, Unsupported

_OLD_HAMMING = {"alpha": 25 / 46, "beta": 21 / 46}


def _power_of_one_type(op: Builder, node: ir.Node) -> Outputs | None:
    """Before opset 12, the base and the exponent must have the same type."""
    base, exponent = inputs(node, 2)
    if base.dtype == exponent.dtype or not need_dtype(base).is_floating_point():
        return None
    known = listed(exponent)
    if known is not None and np.array(known).astype(base.dtype.numpy()).tolist() == known:
        return op.Pow(base, op.const(need_constant(exponent, "exponent"), base.dtype))
    fit_float32 = all(dtype == ir.DataType.FLOAT or dtype.bitwidth <= 16 for dtype in map(need_dtype, node.inputs))
    wide = ir.DataType.FLOAT if fit_float32 else ir.DataType.DOUBLE
    return op.cast(op.Pow(op.cast(base, wide), op.cast(exponent, wide)), base.dtype)


def _extreme_by_comparison(op: Builder, node: ir.Node) -> Outputs | None:
    """Before opset 12, Max and Min take only floats, whereas sizes are integers."""
    if not any(value and value.dtype and value.dtype.is_integer() for value in node.inputs):
        return None
    beats = op.Greater if node.op_type == "Max" else op.Less
    return functools.reduce(lambda a, b: op.Where(beats(a, b), a, b), filter(None, node.inputs))


def _floored_remainder(op: Builder, node: ir.Node) -> Outputs | None:
    """Before opset 28, the remainder of floats always takes the sign of the dividend."""
    dividend, divisor = inputs(node, 2)
    if attribute(node, "fmod") or need_dtype(dividend).is_integer():
        return None
    remainder, sign = op.Mod(dividend, divisor, fmod=1), op.Sign(divisor)
    opposed = op.Less(op.Mul(remainder, sign), 0)
    return op.Mul(op.Abs(op.Where(opposed, op.Add(remainder, divisor), remainder)), sign)


def _shift_unsigned_within_range(op: Builder, node: ir.Node) -> Outputs | None:
    """Opset 28 adds signed types, and defines a shift out of range: it gives 0, or -1 for a negative shifted right."""
    x, amount = inputs(node, 2)
    dtype, known = need_dtype(x), listed(amount)
    if not dtype.is_signed() and known is not None and max(known, default=0) < dtype.bitwidth:
        return None
    x, amount = op.cast(x, INT64), op.cast(amount, INT64)
    in_range = op.cast(op.And(op.Greater(amount, -1), op.Less(amount, dtype.bitwidth)), INT64)

    def shifted(bits: ir.Value) -> ir.Value:
        operands = [op.cast(value, ir.DataType.UINT64) for value in (bits, op.Mul(amount, in_range))]
        return op.Mul(op.cast(op.like(node, operands)[0], INT64), in_range)

    if not dtype.is_signed() or attribute(node, "direction") == "LEFT":
        return op.cast(shifted(x), dtype)
    negative = op.Less(x, 0)
    magnitude = shifted(op.Where(negative, op.Sub(-1, x), x))
    return op.cast(op.Where(negative, op.Sub(-1, magnitude), magnitude), dtype)


def _gemm_of_matrices(op: Builder, node: ir.Node) -> Outputs | None:
    a, b, c = inputs(node, 3)
    given = options(node, alpha=1.0, beta=1.0, transA=0, transB=0)
    if rank(a) == 2:
        return op.like(node, [a, b]) if c is not None and given.beta == 0 else None
    if need_dtype(a).is_integer() and not (given.alpha.is_integer() and given.beta.is_integer()):
        raise Unsupported("before opset 29, only a Gemm of matrices can scale integers by a fraction")
    if given.transA and (count := need_rank(a)) > 1:
        a = op.Transpose(a, perm=[*range(count - 2), count - 1, count - 2])
    y = scaled_product(op, a, op.Transpose(b, perm=[1, 0]) if given.transB else b, given.alpha)
    return y if c is None or given.beta == 0 else op.Add(y, c if given.beta == 1 else op.Mul(c, given.beta))


def _dft_axis_to_attribute(op: Builder, node: ir.Node) -> Outputs:
    x, length, axis = inputs(node, 3)
    chosen = -2 if axis is None else need_constant(axis, "axis").item()
    return op.like(node, [x, length], axis=chosen + need_rank(x) if chosen < 0 else chosen)


def _dft_axis_to_input(op: Builder, node: ir.Node) -> Outputs:
    return op.like(node, [*inputs(node, 2), attribute(node, "axis", 1)], axis=None)


def _hamming_with_fixed_coefficients(op: Builder, node: ir.Node) -> Outputs | None:
    if any(np.float32(attribute(node, name, 0)) != np.float32(value) for name, value in _OLD_HAMMING.items()):
        raise Unsupported("HammingWindow has other coefficients before opset 29")
    return without(op, node, *_OLD_HAMMING)


STEPS = [
    Step("Max Min", 12, down=_extreme_by_comparison),
    Step("Pow", 12, down=_power_of_one_type),
    Step("DFT", 20, down=_dft_axis_to_attribute, up=_dft_axis_to_input),
    Step("BitShift", 28, down=_shift_unsigned_within_range),
    Step("Mod", 28, down=_floored_remainder),
    Step("Gemm", 29, down=_gemm_of_matrices),
    Step(
        "HammingWindow",
        29,
        down=_hamming_with_fixed_coefficients,
        up=lambda op, node: op.like(node, None, **_OLD_HAMMING),
    ),
]
