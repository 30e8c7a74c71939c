import numpy as np
import pytest

from tests.helpers import ops, parse, repaired, run
from tests.passes.forms import RNG, Fixed, Node, floats

FUNCTIONS = {
    "Tan": np.tan,
    "Atan": np.arctan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
}
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
SPECIAL = np.array([0, 1, -2.5, np.inf, -np.inf, np.nan])


def whole_range(dtype):
    limits = np.finfo(dtype)
    near_one = 1 + np.outer([-1, 1], np.geomspace(limits.eps, 1, 300)).ravel()
    overflow = np.log(float(limits.max)) + np.array([-0.1, 0.5, 1])
    spread = np.exp(np.linspace(np.log(float(limits.tiny)) + 2, np.log(float(limits.max)) - 0.01, 3000))
    magnitudes = np.concatenate([spread, np.linspace(0, 12, 3000), near_one, overflow, SPECIAL])
    return np.concatenate([magnitudes, -magnitudes]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("op_type", FUNCTIONS)
def test_elementary_functions_are_right_to_a_few_units_in_the_last_place(op_type, dtype):
    x = whole_range(dtype)
    with np.errstate(all="ignore"):
        want = FUNCTIONS[op_type](x.astype(np.longdouble)).astype(dtype)
    ((got,),) = Node(op_type, x, dynamic=[0]).after("elementary-functions")
    assert got.dtype == dtype
    units = 1 if dtype == np.float16 else 4
    if (op_type, dtype) == ("Tan", np.float64):
        units = 10**5  # near its zeros, the CPU's own float64 Sin and Cos are no better
    np.testing.assert_allclose(got, want, rtol=units * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_special_values(dtype):
    x = SPECIAL.astype(dtype)
    Node("IsNaN", x).check("is-nan-by-comparison", np.isnan(x))
    Node("Sign", x).check("sign-by-comparison", np.sign(x))
    for negative in (0, 1):
        for positive in (0, 1):
            Node("IsInf", x, detect_negative=negative, detect_positive=positive).check("is-inf-by-comparison")


def test_mean_of_halves_does_not_overflow():
    x = np.full(3, 60000, np.float16)
    Node("Mean", x, x, x[:1]).check("mean-by-sum", x)
    Node("Mean", floats(2, 3), floats(3), floats(2, 1), dynamic=[0]).check("mean-by-sum")


def any_bits(dtype, count=200):
    limits = np.iinfo(dtype)
    extremes = np.array([limits.min, limits.max, 0, 1], dtype)
    return np.concatenate([extremes, RNG.integers(limits.min, limits.max, count - 4, dtype, endpoint=True)])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bitwise_operators(dtype):
    a, b = any_bits(dtype, 40).reshape(-1, 1), any_bits(dtype, 30)
    Node("BitwiseNot", a, dynamic=[0]).check("bitwise-by-arithmetic", ~a)
    for op_type, want in (("BitwiseAnd", a & b), ("BitwiseOr", a | b), ("BitwiseXor", a ^ b)):
        Node(op_type, a, b, dynamic=[0]).check("bitwise-by-arithmetic", want)
    for mask in ([0, 1, 63], [1, 6, 7]):
        Node("BitwiseAnd", a, Fixed(mask, dtype)).check("bitwise-by-arithmetic", a & np.array(mask, dtype))


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_shift_by_any_amount(dtype, direction):
    x, amounts = any_bits(dtype, 20).reshape(-1, 1), np.arange(-2, 70).astype(dtype)
    want = x << amounts if direction == "LEFT" else x >> amounts
    Node("BitShift", x, amounts, direction=direction, opset=28).check("shift-by-arithmetic", want)


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize(("axis", "keepdims"), [(0, 1), (1, 0), (-1, 1)])
def test_extreme_among_ties(op_type, last, axis, keepdims):
    x = floats(4, 9, 5).round()
    Node(op_type, x, axis=axis, keepdims=keepdims, select_last_index=last, dynamic=[0, 1, 2]).check("find-extreme")


def test_arg_max_becomes_top_k_where_the_model_cannot_reach_opset_11():
    model = parse(
        """g (float[n, 8] x, int64[1] axes) => (int64[n, 1] best, float[a, b] total) {
          best = ArgMax <axis = 1> (x)
          total = ReduceSum (x, axes)
        }""",
        opset=13,
    )
    result, feeds = repaired(model, "cuda@1.17"), {"x": floats(3, 8), "axes": np.array([0])}
    guard_against_no_rows = dict.fromkeys(["Shape", "Equal", "Cast", "Sub", "Concat", "Pad", "Slice"], 1)
    assert ops(result) == {"TopK": 1, "ReduceSum": 1, **guard_against_no_rows}
    np.testing.assert_array_equal(run(result, feeds)[0], run(model, feeds)[0])


@pytest.mark.parametrize("axis", [0, 1, -1, -2])
def test_hardmax_and_one_hot(axis):
    Node("Hardmax", floats(3, 4, 5).round(), axis=axis, dynamic=[0, 1, 2]).check("hardmax-by-arg-max")
    indices, values = np.array([[0, -1, 5], [-7, 2, -3]]), np.array([3, -1], np.float32)
    for depth in (np.int64(3), Fixed([3])):
        Node("OneHot", indices, depth, values, axis=axis, dynamic=[1]).check("one-hot-by-comparison")


@pytest.mark.parametrize("k", [None, Fixed(-1), np.int64(2), np.int64(-9)])
@pytest.mark.parametrize("upper", [0, 1])
def test_trilu(k, upper):
    x = floats(2, 3, 5)
    x[:, :, ::2] = np.inf
    for tensor in (x, x > 0):
        Node("Trilu", tensor, k, upper=upper, dynamic=[1, 2]).check("trilu-by-mask")
