"""Elementwise operators as formulas in other elementwise operators."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from onnxfix.graph import Builder, attribute, constant, dims
from onnxfix.graph.spans import span, span_of_type
from onnxfix.graph.terms import Term, count_to, operands
from onnxfix.passes.operators.core import decomposes
from onnxfix.passes.operators.nan_and_large_integers import remainder
from onnxfix.rewrite import Unsupported

_BOOL, _FLOAT, _DOUBLE = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.DOUBLE
_NEAR_ZERO = "a result near zero is precise only to about 1e-7"
_NAN = "a NaN can become a number, if the runtime's Max or Min drops it"
_HIGHEST_POWER = 8
_NEAR_BOUND = 16  # subtracting more than this from a small number costs it too many digits
_HUGE_BOUND = 1e30  # subtracting more than this can overflow float32
# A minimax fit of atanh(erf(x)) / x as a polynomial in x * x, up to x = 4, where erf(x) rounds to 1 in float32.
_ERF = (1.12837927, 0.102769056, -1.91830619e-4, -6.19784804e-4, 8.76373775e-5, -5.66848315e-6, 1.41852623e-7)

Formula = Callable[..., Term]


def _noting(caveat: str, y: Term) -> Term:
    y.op.caveat(caveat)
    return y


def _negative(x: Term) -> Term:
    return x * -1


def _exponential_unit(x: Term, alpha: float) -> Term:
    return x.Relu() + (_negative(_negative(x).Relu()).Exp() - 1) * alpha


def _softplus(x: Term, log1p: Formula) -> Term:
    return x.Relu() + log1p(_negative(x.Abs()).Exp())


def _erf(x: Term) -> Term:
    if x.dtype == _DOUBLE:
        x.op.lossy("it is only as precise as in float32")
    square = (x * x).Min(16) * (1 / 16)
    highest, *others = reversed([c * 16**power for power, c in enumerate(_ERF)])  # so that none underflows float16
    return (x * functools.reduce(lambda y, c: y * square + c, others, x.like(highest))).Tanh()


def _clip(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    raised = x if low is None else x.Max(low.shaped([]))
    return _noting(_NAN, raised if high is None else raised.Min(high.shaped([])))


# These hold for integers too, which wrap as before.
_OF_NUMBERS: dict[str, list[Formula]] = {
    "Sub": [lambda a, b: a + _negative(b)],
    "Neg": [_negative, lambda x: -0.0 - x],
    "Abs": [
        lambda x: x.Max(_negative(x)) if x.dtype.is_signed() else x,
        lambda x: (x < 0).Where(_negative(x), x),
    ],
    "Relu": [lambda x: (x < 0).Where(0, x), lambda x: x.Clip(0, math.inf if x.dtype.is_floating_point() else None)],
    "PRelu": [lambda x, slope: x.Relu() + x.Min(0) * slope],
    "Clip": [_clip],
    "Greater": [lambda a, b: b < a],
    "Less": [lambda a, b: b > a],
    "GreaterOrEqual": [lambda a, b: b.LessOrEqual(a)],
    "LessOrEqual": [lambda a, b: b.GreaterOrEqual(a)],
    "Equal": [
        lambda a, b: ((a < b) | (b < a)).Not() if a.dtype.is_integer() else a.LessOrEqual(b) & b.LessOrEqual(a),
    ],
}
# These get float32 or float64, and the node's attributes by name.
_OF_FLOATS: dict[str, list[Formula]] = {
    "Div": [lambda a, b: _noting("a divisor too small to have a finite reciprocal overflows", a * b.Reciprocal())],
    "Reciprocal": [lambda x: 1 / x, lambda x: x.Pow(x.like(-1))],
    "Sqrt": [lambda x: _noting("minus infinity gives infinity in place of NaN", x.Pow(x.like(0.5)))],
    "Ceil": [lambda x: _negative(_negative(x).Floor())],
    "Floor": [lambda x: _negative(_negative(x).Ceil()), lambda x: (y := x.Round()) - (x < y).to(x.dtype)],
    "Max": [lambda *xs: _negative(xs[0].emit("Min", *map(_negative, xs)))],
    "Min": [lambda *xs: _negative(xs[0].emit("Max", *map(_negative, xs)))],
    "Cos": [lambda x: _noting(_NEAR_ZERO, 1 - (y := (x * 0.5).Sin()) * y * 2)],
    "Erf": [_erf],
    "Tanh": [lambda x: _noting(_NEAR_ZERO, (x * 2).Sigmoid() * 2 - 1)],
    "Sigmoid": [lambda x: 1 / (_negative(x).Exp() + 1), lambda x: _noting(_NEAR_ZERO, (x * 0.5).Tanh() * 0.5 + 0.5)],
    "Softplus": [
        lambda x: _softplus(x, lambda y: Term(x.op, x.op.emit("Log1p", [y], version=29)[0])),
        lambda x: _noting(_NEAR_ZERO, _softplus(x, lambda y: (y + 1).Log())),
    ],
    # ONNX's own function bodies of the rest need bool, which some runtimes lack.
    "LeakyRelu": [lambda x, alpha=0.01: x.Relu() - _negative(x).Relu() * alpha],
    "Elu": [lambda x, alpha=1.0: _exponential_unit(x, alpha)],
    "Selu": [lambda x, alpha=1.6732631921768188, gamma=1.0507010221481323: _exponential_unit(x, alpha) * gamma],
    "HardSigmoid": [lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).Clip(0, 1)],
}
# These get 0 and 1 as float32. A result other than 0 means true.
_OF_TRUTHS: dict[str, list[Formula]] = {
    "Not": [lambda x: 1 - x],
    "And": [lambda a, b: a * b],
    "Or": [lambda a, b: a + b],
    "Xor": [lambda a, b: a - b],
    "Equal": [lambda a, b: a + b - 1],
}


@decomposes(*(_OF_NUMBERS | _OF_FLOATS | _OF_TRUTHS), opset=22)
def use_other_formula(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write the elementwise operator as a formula in others, such as `x * -1` for Neg.

    Small runtimes lack odd ones. Erf becomes the Tanh of a polynomial, which is as precise as float32.
    """
    name, terms = node.op_type, operands(op, node, len(node.inputs))
    dtype = terms[0].dtype
    if dtype == _BOOL:
        for formula in _OF_TRUTHS.get(name, ()):
            yield formula(*(term.to(_FLOAT) for term in terms)).to(_BOOL).value
    elif dtype.is_floating_point() or dtype.is_integer():
        for formula in _OF_NUMBERS.get(name, ()):
            yield formula(*terms).value
        given = {key: attribute(node, key) for key in node.attributes}
        for formula in _OF_FLOATS.get(name, ()) if dtype.is_floating_point() else ():
            yield formula(*(term.widened() for term in terms), **given).to(dtype).value


@decomposes("Max", "Min", opset=13)
def bound_by_relu(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write a bound by one number with Relu, as `Relu(x - c) + c`.

    OpenCV 4.6 takes no constant for Max, Min or Clip. A bound beyond 16 in magnitude needs `--allow-lossy`, unless
    the result is always at least as large.
    """
    sign, terms = 1 if node.op_type == "Max" else -1, operands(op, node, len(node.inputs))
    for x, other in (terms, terms[::-1]) if len(terms) == 2 and terms[0].dtype in (_FLOAT, _DOUBLE) else ():
        known = constant(other.value)
        if known is None or known.size != 1 or (known.ndim and known.ndim > x.rank):
            continue
        bound, y = sign * float(known.item()), x if sign > 0 else _negative(x)
        if bound <= x.dtype.min:  # the default of an old Clip
            y = _noting("an infinity is no longer cut to a finite bound", y)
        elif -_NEAR_BOUND <= bound < _HUGE_BOUND:
            y = (y - bound).Relu() + bound if bound else y.Relu()
            y = _noting("a result near zero is precise only to about 1e-6", y) if bound < 0 else y
        elif bound < 0:
            op.lossy("an input far beyond the bound is rounded, and an infinite one becomes NaN")
            y = y + (bound - y).Relu()
        else:
            continue
        yield (y if sign > 0 else _negative(y)).value


@decomposes("Pow", opset=15)
def power_by_products(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write a power with a small, constant exponent as products, and a Sqrt for a half.

    Kernels of Pow often take only floats, or go through a logarithm and so fail on a negative base.
    """
    x, exponent = operands(op, node, 2)
    known = constant(exponent.value)
    if known is None or known.size != 1 or not abs(power := float(known.item())) <= _HIGHEST_POWER:
        return
    is_float = x.dtype.is_floating_point()
    if power and (power % 0.5 == 0 if is_float else power.is_integer() and power > 0):
        wide: Term = x.widened() if is_float else x
        base = 1 / wide if power < 0 else wide
        factors = [base] * int(abs(power))
        if power % 1:
            factors.append(_noting("minus infinity and minus zero can give other results than before", base.Sqrt()))
        y: Term = functools.reduce(Term.__mul__, factors).to(x.dtype)
        yield (y.shaped([1] * (known.ndim - x.rank) + x.sizes) if known.ndim and known.ndim > x.rank else y).value


@decomposes("Div", opset=14)
def divide_integers_as_floats(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Divide the integers as floats, and cut off the fraction.

    Some runtimes round an integer quotient, or round it down. This is exact if the float holds the dividend.
    """
    a, b = operands(op, node, 2)
    for dtype in (_FLOAT, _DOUBLE) if a.dtype.is_integer() else ():
        if not span(a.value).within(span_of_type(dtype)):
            op.lossy(f"it rounds a dividend beyond 2^{dtype.mantissa_bitwidth + 1}")
        quotient: Term = a.to(dtype) / b.to(dtype)
        yield (quotient.Relu().Floor() - _negative(quotient).Relu().Floor()).to(a.dtype).value


@decomposes("Mod", opset=28)
def remainder_in_any_type(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write Mod with Div, Mul and Sub: integers in their own type, and floats in float64.

    The product of a float32 and a quotient below 2^29 is exact in float64.
    """
    a, b = operands(op, node, 2)
    if a.dtype.is_integer():
        yield remainder(a, b, attribute(node, "fmod")).value
    elif a.dtype != _DOUBLE:
        op.lossy("the remainder is rounded where the quotient exceeds 2^29")
        yield remainder(a.to(_DOUBLE), b.to(_DOUBLE), attribute(node, "fmod")).to(a.dtype).value


@decomposes("Where", opset=16)
def select_without_where(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Select with a mask of numbers for integers, and otherwise with a Gather from both operands.

    A product with the mask would turn an infinity that is not selected into NaN. Floats can also be selected with Min
    and Max, which needs `--allow-lossy`.
    """
    condition, a, b = operands(op, node, 3)
    if a.dtype == _BOOL:
        yield ((condition & a) | (condition.Not() & b)).value
    elif a.dtype.is_integer():
        mask: Term = condition.to(a.dtype)
        yield (mask * a + (1 - mask) * b).value
    if dims(a.value) is None or dims(b.value) is None:
        raise Unsupported("the rank of its input is unknown")
    counts: list[Any] = [math.prod(term.sizes) for term in (a, b)]
    first, second = (count_to(op, count).shaped(term.sizes) for count, term in zip(counts, (a, b), strict=True))
    second = second + counts[0]
    both = a.shaped(counts[:1]).Concat(b.shaped(counts[1:]), axis=0)
    yield both.Gather(condition.to(ir.DataType.INT64) * (first - second) + second).value
    if a.dtype.is_floating_point():
        op.lossy("a NaN can reach the result where it is not selected")
        bound: Term = (condition.to(a.dtype) - 0.5) * math.inf
        yield a.Min(bound).Max(b.Min(_negative(bound))).value
