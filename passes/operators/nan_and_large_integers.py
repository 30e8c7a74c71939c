"""Rewrites of Max, Min, Mod and ReduceSum that stay right for NaN and for integers beyond 2^53."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, attribute, constant, may_be_empty, options
from onnxfix.graph.terms import TO_THE_END, Term, check_axis, operands
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("Max", "Min", opset=13)
def extreme_by_comparison(op: Builder, node: ir.Node) -> ir.Value:
    """Write Max and Min as a comparison and a Where, which keep every NaN.

    It fires where the kernel is missing, or drops a NaN between the model's inputs and its output.
    """
    best, *others = operands(op, node, len(node.inputs))
    for other in others:
        stays: Term = best > other if node.op_type == "Max" else best < other
        best = (stays | best.Equal(best).Not() if best.dtype.is_floating_point() else stays).Where(best, other)
    result: ir.Value = best.value
    return result


@rewrites("Mod", opset=28)
def remainder_by_division(op: Builder, node: ir.Node) -> ir.Value:
    """Write Mod with Div, Mul and Sub. For floats this needs `--allow-lossy`.

    WebGPU has no Mod. With `fmod=1`, the CPU kernel computes in float64, which loses the low bits of a large id or
    hash.
    """
    a, b = operands(op, node, 2)
    dtype, fmod = a.dtype, attribute(node, "fmod")
    if dtype.is_floating_point():
        op.lossy("it rounds the quotient, so a remainder is only as precise as its dividend")
        a, b = a.widened(), b.widened()
    elif dtype.bitwidth != 32 and not fmod:
        raise Unsupported("it is better off in another type")
    return remainder(a, b, fmod).to(dtype).value


def remainder(a: Term, b: Term, fmod: int | None) -> Term:
    if a.dtype.is_integer():
        rest = a - a / b * b
    else:
        quotient = a / b
        whole = (quotient < 0).Where(quotient.Ceil(), quotient.Floor())
        rest = whole.Equal(0).Where(a, a - whole * b)  # the divisor may be infinite
    if not fmod and a.dtype.is_signed():
        rest = (b < 0).Where((rest > 0).Where(rest + b, rest), (rest < 0).Where(rest + b, rest))
    return rest


@rewrites("ReduceSum", opset=18)
def sum_by_accumulation(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Compute a ReduceSum of int64 as the last element of a CumSum.

    In some releases ReduceSum adds integers as floats. CumSum never does.
    """
    x, axes = operands(op, node, 2)
    given = options(node, keepdims=1, noop_with_empty_axes=0)
    named = np.empty(0) if axes is None else constant(axes.value)
    if x.dtype != ir.DataType.INT64 or named is None or (given.noop_with_empty_axes and not len(named)):
        return
    reduced = sorted({check_axis(int(axis), x.rank) for axis in named} or range(x.rank))
    for axis in reduced:
        x = x.Pad([1, 0], None, [axis]) if may_be_empty(x.value) else x
        x = x.CumSum(op.const(axis)).part(-1, TO_THE_END, axis)
    yield x.value if given.keepdims or not reduced else x.Squeeze(reduced).value
