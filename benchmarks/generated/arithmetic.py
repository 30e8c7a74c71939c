"""Recipes for elementwise operators, reductions and products. Each keeps away from poles and undefined results."""

import math

import numpy as np
from onnx import helper

from benchmarks.generated.sketch import TYPES, need

_DOMAINS = {
    "Acos": (-0.75, 0.75), "Acosh": (1.25, math.inf), "Asin": (-0.75, 0.75), "Atanh": (-0.75, 0.75), "Cos": (-8, 8),
    "Cosh": (-4, 4), "Exp": (-8, 4), "Log": (0.25, math.inf), "Reciprocal": (0.25, math.inf), "Sin": (-8, 8),
    "Sinh": (-4, 4), "Sqrt": (0.25, math.inf), "Tan": (-1, 1),
    "ReduceLogSum": (0.25, math.inf), "ReduceProd": (-2, 2),
}  # fmt: skip
_ANYWHERE = (-math.inf, math.inf)
_RANKED = (1, 2, 2, 3, 3, 4, 5)


def _smooth(g, op):
    x = g.take(within=_DOMAINS.get(op, _ANYWHERE))
    need(x.dtype.kind == "f")
    alpha, beta = g.maybe(g.pick(0.25, 0.5, 2.0)), g.maybe(0.25)
    g.emit(op, x, rounds=True, alpha=alpha, beta=beta, gamma=beta, approximate=g.maybe("tanh"))


def _piecewise(g, op):
    g.emit(op, g.take())


def _stepped(g, op):
    x = g.take(exact=True)
    bias = g.maybe(1.0) if x.dtype.kind != "u" else None
    g.emit(op, x, alpha=g.maybe(0.5), lambd=g.maybe(1.0), bias=bias, detect_negative=g.maybe(0))


def _binary(g, op):
    x = g.take()
    g.emit(op, *g.rng.sample([x, g.beside(x)], 2))


def _variadic(g, op):
    x = g.take()
    others = [g.beside(x) if g.opset > 7 else g.new(x.shape, x.dtype) for _ in range(g.pick(0, 1, 1, 2, 3))]
    g.emit(op, x, *others, rounds=op == "Mean")


def _comparison(g, op):
    x = g.take(exact=True)
    g.emit(op, x, g.beside(x, exact=True))


def _division(g, op):
    x = g.take(exact=op == "Mod")
    divisor = g.new(g.narrower(x.shape), x.dtype, *g.pick((0.5, 3), (1, 1), (-3, -0.5)))
    g.emit(op, x, divisor, rounds=op == "Div", fmod=1 if x.dtype.kind == "f" else g.maybe(1))


def _power(g, op):
    x = g.take(within=(-4, 4))
    dtype = g.dtype(1) if g.opset >= 12 and g.chance(0.4) else x.dtype
    g.emit(op, x, g.given(g.new(g.narrower(x.shape), "int64", 0, 3).array.astype(dtype)), rounds=True)


def _shift(g, op):
    x = g.take(within=(0, 15))
    g.emit(op, x, g.beside(x, 0, 3), direction=g.pick("LEFT", "RIGHT"))


def _prelu(g, op):
    x = g.take()
    g.emit(op, x, g.new(g.narrower(x.shape), x.dtype))


def _clip(g, op):
    x = g.take()
    low, high = (
        g.maybe(x.dtype.type(bound)) for bound in (g.pick(0, 1, 0 if x.dtype.kind == "u" else -1), g.pick(1, 2, 6))
    )
    g.emit(op, x, min=low, max=high)


def _where(g, op):
    x = g.take(position=1)
    g.emit(op, g.new(g.narrower(x.shape), bool, constant=0.2), *g.rng.sample([x, g.beside(x)], 2))


def _cast(g, op):
    to = np.dtype(g.rng.choices(list(TYPES), list(TYPES.values()))[0])
    x = g.take(exact=to.kind != "f", within=(0 if to.kind == "u" else -100, 100))
    if op == "Cast":
        g.emit(op, x, to=helper.np_dtype_to_tensor_dtype(to))
    else:
        g.emit(op, x, g.new([1], to))


def _reduction(g, op):
    x = g.take(within=_DOMAINS.get(op, _ANYWHERE))
    rounds = op not in ("ReduceMax", "ReduceMin", "ReduceSum", "ReduceL1")
    need(x.dtype.kind == "f" or op not in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean"))
    axes = g.axes(x.rank) if x.rank and g.chance(0.8) else None
    g.emit(op, x, rounds=rounds, axes=axes, keepdims=g.maybe(0), noop_with_empty_axes=g.pick(None, None, 1))


def _arg_extreme(g, op):
    x = g.take(*_RANKED, exact=True)
    g.emit(op, x, axis=g.maybe(g.axis(x.rank)), keepdims=g.maybe(0), select_last_index=g.maybe(1))


def _softmax(g, op):
    """The reference does not flatten as opsets below 13 do, which makes no difference on the last axis."""
    x = g.take(*_RANKED, exact=op == "Hardmax", within=(-16, 16))
    g.emit(op, x, rounds=op != "Hardmax", axis=g.maybe(g.axis(x.rank)) if g.opset >= 13 else x.rank - 1)


def _cumulative(g, op):
    x = g.take(*_RANKED)
    g.emit(op, x, g.pick(np.int32, np.int64)(g.axis(x.rank)), exclusive=g.maybe(1), reverse=g.maybe(1))


def _top(g, op):
    x = g.take(*_RANKED, exact=True)
    axis = g.axis(x.rank)
    need(x.shape[axis])
    count = g.rng.randint(1, x.shape[axis])
    g.emit(op, x, outputs=2, k=count, K=[count], axis=axis, largest=g.maybe(0))


def _matmul(g, op):
    x = g.take(*_RANKED)
    shape = g.pick([x.shape[-1]], *[[x.shape[-1], g.size()]] * 3, [*g.narrower(x.shape[:-2]), x.shape[-1], g.size()])
    g.emit(op, x, g.new(shape, x.dtype, -1, 1))


def _gemm(g, op):
    x, flip_a, flip_b, columns = g.take(2), g.maybe(1), g.maybe(1), g.size()
    rows, inner = x.shape[:: -1 if flip_a else 1]
    weight = g.new([inner, columns][:: -1 if flip_b else 1], x.dtype, -1, 1)
    bias = g.new(g.narrower([rows, columns]), x.dtype) if g.opset < 11 or g.chance(0.6) else None
    g.emit(op, x, weight, bias, transA=flip_a, transB=flip_b, alpha=g.maybe(2.0), beta=g.maybe(2.0))


def _einsum(g, op):
    x = g.take(1, 2, 3, 4)
    sizes = dict(zip("abcd", x.shape, strict=False)) | {"z": g.size()}
    terms = ["abcd"[: x.rank], *["".join(g.rng.sample(list(sizes), g.pick(1, 2)))] * g.pick(0, 1, 1)]
    kept = [letter for letter in dict.fromkeys("".join(terms)) if g.chance(0.6)]
    others = [g.new([sizes[letter] for letter in term], x.dtype, -1, 1) for term in terms[1:]]
    g.emit(op, x, *others, equation=f"{','.join(terms)}->{''.join(g.rng.sample(kept, len(kept)))}")


def _integer_matmul(g, op):
    x, dtype = g.take(2, 3), g.dtype(1)
    zeros = [g.new([], x.dtype), g.new([], dtype)] if g.chance(0.6) else []
    g.emit(op, x, g.new([x.shape[-1], g.size()], dtype), *zeros)


def _quantization(g, op):
    """Scales are powers of two, so that the rounding is exact."""
    x, dtype = g.take(exact=True), g.pick("uint8", "int8")
    need(x.dtype.kind == "f" if op == "QuantizeLinear" else x.dtype.itemsize == 1)
    axis = g.axis(x.rank) if x.rank and g.opset >= 13 and g.chance(0.3) else None
    shape = [] if axis is None else [x.shape[axis]]
    scale = g.given(np.full(shape, g.pick(0.125, 0.25), x.dtype if op == "QuantizeLinear" else "float32"))
    zero = g.maybe(g.new(shape, dtype if op == "QuantizeLinear" else x.dtype, constant=0.9))
    y = g.emit(op, x, scale, zero, axis=axis)
    if op == "QuantizeLinear" and g.chance(0.6):
        g.emit("DequantizeLinear", y, scale, zero, axis=axis)


RECIPES = {
    op: recipe
    for recipe, ops in {
        _smooth: """Acos Acosh Asin Asinh Atan Atanh Celu Cos Cosh Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log
            Mish Reciprocal Selu Sigmoid Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh""",
        _piecewise: "Abs BitwiseNot Dropout Identity IsNaN Neg Not Relu",
        _stepped: "Ceil Floor IsInf Round Shrink Sign ThresholdedRelu",
        _binary: "Add And BitwiseAnd BitwiseOr BitwiseXor Mul Or Sub Xor",
        _variadic: "Max Mean Min Sum",
        _comparison: "Equal Greater GreaterOrEqual Less LessOrEqual",
        _division: "Div Mod",
        _power: "Pow",
        _shift: "BitShift",
        _prelu: "PRelu",
        _clip: "Clip",
        _where: "Where",
        _cast: "Cast CastLike",
        _reduction: """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
            ReduceSum ReduceSumSquare""",
        _arg_extreme: "ArgMax ArgMin",
        _softmax: "Hardmax LogSoftmax Softmax",
        _cumulative: "CumSum",
        _top: "TopK",
        _matmul: "MatMul",
        _gemm: "Gemm",
        _einsum: "Einsum",
        _integer_matmul: "MatMulInteger",
        _quantization: "DequantizeLinear QuantizeLinear",
    }.items()
    for op in ops.split()
}
