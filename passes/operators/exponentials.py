"""Rewrites for Gelu, Log1p, Expm1 and ReduceLogSumExp."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, inputs, may_be_empty, need_dtype, options
from onnxfix.graph.terms import Term, operands
from onnxfix.legality.conditions.types import has_odd_count_of_halves
from onnxfix.passes.operators.layer_norm import working_type
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("Gelu", opset=20)
def decompose_gelu(op: Builder, node: ir.Node) -> ir.Value:
    """Write Gelu, exact or approximated by tanh, as the standard operators that ONNX Runtime fuses again.

    It fires for a target that is older than opset 20, which brought Gelu, or that has no kernel for the type.
    """
    (given,) = inputs(node, 1)
    # With an odd number of float16 elements, the fused kernel would skip the last one.
    is_widened = need_dtype(given) == ir.DataType.BFLOAT16 or has_odd_count_of_halves(node)
    x = op.cast(given, ir.DataType.FLOAT) if is_widened else given
    match options(node, approximate="none").approximate:
        case "none":
            gate = op.Erf(op.Div(x, math.sqrt(2)))
        case "tanh":
            cube = op.Pow(x, op.const(3, x.dtype))
            gate = op.Tanh(op.Mul(op.Add(x, op.Mul(cube, 0.044715)), math.sqrt(2 / math.pi)))
        case unknown:
            raise Unsupported(f"ONNX defines no approximate={unknown}")
    # Halving first keeps the largest inputs finite.
    return op.cast(op.Mul(op.Mul(x, 0.5), op.Add(gate, 1.0)), need_dtype(given))


@rewrites("Log1p", opset=29)
def log1p_by_log(op: Builder, node: ir.Node) -> ir.Value:
    """Write Log1p with Log, corrected for the rounding of `1 + x` so that small inputs keep their precision.

    It fires for a target that has no kernel for Log1p. The plain `Log(1 + x)` would lose every digit of a tiny input.
    """
    (given,) = inputs(node, 1)
    x = op.cast(given, working_type(given))
    successor = op.Add(x, 1.0)
    log, rounded = op.Log(successor), op.Sub(successor, 1.0)
    return op.cast(_corrected(op, x, log, op.Div(log, rounded), rounded), need_dtype(given))


@rewrites("Expm1", opset=29)
def expm1_by_exp(op: Builder, node: ir.Node) -> ir.Value:
    """Write Expm1 with Exp, corrected for the rounding of `exp(x)` so that small inputs keep their precision.

    It fires for a target that has no kernel for Expm1. The plain `Exp(x) - 1` would lose every digit of a tiny input.
    """
    (given,) = inputs(node, 1)
    x = op.cast(given, working_type(given))
    power = op.Exp(x)
    excess = op.Sub(power, 1.0)
    return op.cast(_corrected(op, x, excess, op.Div(excess, op.Log(power)), excess), need_dtype(given))


def _corrected(op: Builder, x: ir.Value, naive: ir.Value, slope: ir.Value, excess: ir.Value) -> ir.Value:
    """Kahan's correction: `f(x) / x` varies slowly near 0, so its value at a rounded `x` is accurate enough."""
    near_zero = op.Where(op.Equal(excess, 0.0), x, op.Mul(x, slope))
    return op.Where(op.Less(op.Abs(x), 0.5), near_zero, naive)


@rewrites("ReduceLogSumExp", opset=18)
def log_sum_exp_by_shift(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Subtract the maximum before the exponentials are summed, and add it back afterwards.

    WebGPU's kernel does not subtract it, so a logit of 89 overflows to infinity.
    """
    x, axes = operands(op, node, 2)
    given = options(node, keepdims=1, noop_with_empty_axes=0)
    if not (given.noop_with_empty_axes and may_be_empty(axes and axes.value)):
        wide: Term = x.widened()
        top = wide.ReduceMax(axes)
        shift = (top.Abs() < math.inf).Where(top, 0)
        total = (wide - shift).Exp().ReduceSum(axes).Log() + shift
        yield (total if given.keepdims else total.ReduceSum(axes, keepdims=0)).to(x.dtype).value
