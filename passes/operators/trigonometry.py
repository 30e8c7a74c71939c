"""Tan and the inverse trigonometric and hyperbolic functions, in terms of arithmetic, Exp, Log, Sin and Cos.

CUDA lacks these operators in every release. The textbook identities lose all precision near 0 and overflow for large
arguments, so the formulas here have separate branches for those ranges.
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph import Builder
from onnxfix.graph.terms import Term, operands
from onnxfix.rewrite import rewrites

_HUGE = 2.0**28  # beyond it, x * x + 1 rounds to x * x even in float64
_TAN_EIGHTH_PI = math.sqrt(2) - 1


def _odd_series(x: Term, coefficients: list[float]) -> Term:
    """x + c[0] x^3 + c[1] x^5 + ..."""
    square = x * x
    total = square * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = (total + coefficient) * square
    return x + x * total


def _odd(of_magnitude: Callable[[Term], Term]) -> Callable[[Term], Term]:
    def function(x: Term) -> Term:
        y = of_magnitude(x.Abs())
        return (x < 0).Where(y.Neg(), y)

    return function


def _log1p(x: Term) -> Term:
    rounded = 1 + x
    # The quotient undoes the rounding of 1 + x.
    correction = (x > 1).Where(1, x / (rounded - 1))
    return rounded.Equal(1).Where(x, rounded.Log() * correction)


def _atan(x: Term) -> Term:
    """atan(x) for x >= 0. Rotating by 45 or 90 degrees brings the argument to where the series converges quickly."""
    steep, sloped = x > 1 / _TAN_EIGHTH_PI, x > _TAN_EIGHTH_PI
    reduced = steep.Where(-1 / x, sloped.Where((x - 1) / (x + 1), x))
    terms = 19 if x.dtype == ir.DataType.DOUBLE else 7
    angle = _odd_series(reduced, [(-1) ** n / (2 * n + 1) for n in range(1, terms + 1)])
    return angle + (steep.to(x.dtype) + sloped.to(x.dtype)) * (math.pi / 4)


def _half_exp(x: Term) -> Term:
    """exp(x) / 2, which is still finite where exp(x) is not."""
    root = (x * 0.5).Exp()
    return root * 0.5 * root


def _sinh(x: Term) -> Term:
    terms = 8 if x.dtype == ir.DataType.DOUBLE else 4
    series = _odd_series(x, [1 / math.factorial(2 * n + 1) for n in range(1, terms + 1)])
    half = _half_exp(x)
    return (x < 1).Where(series, half - 0.25 / half)


def _cosh(x: Term) -> Term:
    half = _half_exp(x.Abs())
    return half + 0.25 / half


def _asinh(x: Term) -> Term:
    square = x * x
    return (x > _HUGE).Where(x.Log() + math.log(2), _log1p(x + square / (1 + (1 + square).Sqrt())))


def _acosh(x: Term) -> Term:
    excess = x - 1
    return (x > _HUGE).Where(x.Log() + math.log(2), _log1p(excess + excess.Sqrt() * (x + 1).Sqrt()))


_FORMS: dict[str, Callable[[Term], Term]] = {
    "Tan": lambda x: x.Sin() / x.Cos(),
    "Atan": _odd(_atan),
    "Asin": _odd(lambda x: _atan(x / ((1 - x) * (1 + x)).Sqrt())),
    "Acos": lambda x: 2 * _atan(((1 - x) / (1 + x)).Sqrt()),
    "Sinh": _odd(_sinh),
    "Cosh": _cosh,
    "Asinh": _odd(_asinh),
    "Acosh": _acosh,
    "Atanh": _odd(lambda x: 0.5 * _log1p(2 * x / (1 - x))),
}


@rewrites(*_FORMS, opset=22)
def elementary_functions(op: Builder, node: ir.Node) -> ir.Value:
    """Write Tan, Atan, Sinh and related functions with arithmetic, Exp, Log, Sin and Cos.

    The result is within a few units in the last place over the whole range, and keeps infinities and NaN.
    """
    (x,) = operands(op, node, 1)
    return _FORMS[node.op_type](x.widened()).to(x.dtype).value
