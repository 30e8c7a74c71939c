"""Fused operators that only CUDA or ARM can run, against their definitions in NumPy."""

import math

import numpy as np
import pytest

from tests.helpers import assert_same, run
from tests.passes.fused_cases import Case, decomposed, floats, grouped, weight


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + np.vectorize(math.erf, otypes="f")(x / math.sqrt(2))) / 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("bias_shape", "axis", "repeats"),
    [
        ((2, 1, 1, 5), 3, 1),
        ((2, 2, 1, 5), -1, 1),
        ((2, 1, 4, 5), 2, 1),
        ((4, 5), 3, 0),
        ((1, 2, 4, 5), 1, 0),
        ((2, 5), 3, 1),  # these three are not what Add would broadcast
        ((2, 4, 5), 2, 1),
        ((2, 1, 1, 5), 3, 0),
    ],
)
def test_bias_softmax(bias_shape, axis, repeats, dynamic):
    x, bias = floats(2, 2, 4, 5), weight(*bias_shape)
    rows, bias_rows = (array.reshape(-1, math.prod(x.shape[axis:])) for array in (x, bias.array))
    copies = len(rows) // len(bias_rows)
    powers = np.exp(rows + (np.repeat(bias_rows, copies, axis=0) if repeats else np.tile(bias_rows, (copies, 1))))
    case = Case("BiasSoftmax", [x, bias], {"axis": axis, "is_inner_broadcast": repeats})
    assert_same(decomposed(case, dynamic), [(powers / powers.sum(1, keepdims=True)).reshape(x.shape)])


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("limit", [0.0, 0.5])
def test_swiglu(is_packed, limit):
    gate, up = floats(2, 6), floats(2, 6)
    given = {"limit": limit, "activation_alpha": 1.7, "activation_beta": 1.0}
    case = Case("SwiGLU", [np.concatenate([gate, up], -1)] if is_packed else [gate, up], given)
    if limit:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    assert_same(decomposed(case, dynamic=True), [gate * sigmoid(1.7 * gate) * (up + 1)])


def test_bias_split_gelu():
    x, bias = floats(2, 3, 8), floats(8)
    left, right = np.split(x + bias, 2, axis=-1)
    assert_same(decomposed(Case("BiasSplitGelu", [x, bias]), dynamic=True), [left * gelu(right)])


def test_gemm_fast_gelu():
    x, w, bias = floats(2, 3, 4), floats(4, 5), floats(5)
    z = x @ w + bias
    want = z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2
    assert_same(decomposed(Case("GemmFastGelu", [x, w, bias])), [want])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("skip_shape", [None, (2, 3, 3, 6), (2, 1, 1, 6), (2, 6)])
def test_group_norm(skip_shape, dtype):
    x, gamma, beta, bias = floats(2, 3, 3, 6), floats(6), floats(6), floats(6)
    given, total = {"groups": 2, "activation": 1, "epsilon": 0.1}, x
    case = Case("GroupNorm", [x.astype(dtype), gamma, beta], given)
    if skip_shape:
        skip = floats(*skip_shape)
        total = x + bias + (skip[:, None, None] if skip.ndim == 2 else skip)
        case = Case("SkipGroupNorm", [*case.inputs, skip.astype(dtype), bias.astype(dtype)], given, "xx")
    groups = total.reshape(2, 9, 2, 3)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 0.1)
    y = normal.reshape(x.shape) * gamma + beta
    assert_same(decomposed(case), [(y * sigmoid(y)).astype(dtype), total.astype(dtype)][: len(case.outputs)])


def test_channels_last_convolutions():
    x, w, bias, residual = floats(2, 4, 7, 6), floats(6, 2, 3, 2), floats(6), floats(2, 6, 3, 5)
    given = {"group": 2, "strides": [2, 1]}

    def last(array):
        return np.moveaxis(array, 1, -1).copy()

    plain = Case("FusedConv", [x, w, bias], given)
    (y,) = run(plain.model(), plain.feeds)
    assert_same(decomposed(Case("NhwcConv", [last(x), last(w), bias], given), dynamic=True), [last(y)])
    fused = Case("NhwcFusedConv", [last(x), w, bias, last(residual)], given | {"activation": "Relu"})
    assert_same(decomposed(fused, dynamic=True), [last(np.maximum(y + residual, 0))])


def test_packed_multi_head_attention():
    tokens, bias, given = [floats(2, 3, 8) for _ in "qkv"], floats(24), {"num_heads": 2}
    packed = np.stack([x.reshape(2, 3, 2, 4) for x in tokens], axis=3)
    for separate, together in (
        ([*tokens, bias], [packed, None, None, bias]),
        (tokens, [tokens[0], packed[:, :, :, 1:].copy()]),
    ):
        plain = Case("MultiHeadAttention", separate, given)
        got = decomposed(Case("MultiHeadAttention", together, given), dynamic=True)
        assert_same(got, run(plain.model(), plain.feeds))


def test_group_query_attention_normalizes_each_head():
    norms = floats(16), floats(16)
    case = grouped(1, 8, [6, 3], *[None] * 7, *norms, qk_norm_epsilon=0.1, k_norm_epsilon=0.5)
    normalized = []
    for x, scale, epsilon in zip(case.inputs, norms, (0.1, 0.5), strict=False):
        heads = x.reshape(2, 1, -1, 16)
        normalized.append((heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * scale).reshape(x.shape))
    plain = Case(case.op, [*normalized, *case.inputs[2:7]], {"num_heads": 4, "kv_num_heads": 2}, "xxx")
    assert_same(decomposed(case), run(plain.model(), plain.feeds))
