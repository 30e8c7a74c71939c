"""Each of ONNX Runtime's quantized operators against its own kernel."""

import numpy as np
import onnx
import pytest
from ml_dtypes import int4, uint4

from tests.helpers import ops, opset, refusal
from tests.passes.single_nodes import assert_rewritten, codes, floats, reseed, rng, scales, single_node

setup_function = reseed
each_sign = pytest.mark.parametrize("dtype", [np.uint8, np.int8])
each_target = pytest.mark.parametrize("target", ["onnx", "cuda@1.32"])


def contrib(op, operands, **settings):
    return single_node(f"com.microsoft::{op}", operands, **settings)


def assert_unfused(op, operands, target="onnx", tolerance=1e-5, lossy=False, **settings):
    model, feeds = contrib(op, operands, **settings)
    return assert_rewritten(model, feeds, target, tolerance=tolerance, allow_lossy=lossy or target != "onnx")


def quantized(dtype, *shape):
    return [codes(dtype, *shape), scales(), codes(dtype)]


def output(dtype, scale):
    return [np.float32(scale), dtype(128 if dtype is np.uint8 else -3)]


@each_sign
@pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
@pytest.mark.parametrize("has_zero_point", [True, False])
def test_binary(op, dtype, has_zero_point):
    operands = [*quantized(dtype, 2, 3, 8), *quantized(dtype, 3, 1), *output(dtype, 0.09)]
    assert_unfused(op, operands[: 7 + has_zero_point], fed=(0, 3))


@each_sign
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {}),
        ("QLinearLeakyRelu", {"alpha": 0.3}),
        ("QLinearSoftmax", {"opset": 13}),
        ("QLinearSoftmax", {"opset": 13, "axis": 1}),
        ("QLinearSoftmax", {"opset": 11, "axis": 1}),
        ("QLinearSoftmax", {"opset": 11}),
        ("QLinearGlobalAveragePool", {}),
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [2, 3], "strides": [2, 1], "channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [3, 3], "pads": [1, 0, 1, 2]}),
        ("QLinearAveragePool", {"kernel_shape": [3, 3], "pads": [1, 0, 1, 2], "count_include_pad": 1}),
        ("QLinearAveragePool", {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
        ("QLinearAveragePool", {"kernel_shape": [2, 2], "auto_pad": "SAME_LOWER"}),
    ],
    ids=str,
)
def test_unary(op, attributes, dtype):
    scale = 1 / 256 if op in ("QLinearSoftmax", "QLinearSigmoid") else 0.021
    model, feeds = contrib(op, [*quantized(dtype, 2, 4, 5, 5), *output(dtype, scale)])
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
    assert_rewritten(model, feeds, "onnx")


def test_reduce_mean_which_has_no_kernel():
    x, scale, zero = quantized(np.uint8, 6, 5)
    model, feeds = contrib("QLinearReduceMean", [x, scale, zero, scale, zero], axes=[1], keepdims=0)
    assert_rewritten(model, feeds, "cpu", [np.rint(x.mean(1)).astype(np.uint8)])


@each_sign
def test_concat_and_where(dtype):
    parts = [*quantized(dtype, 2, 3), *quantized(dtype, 2, 5)]
    assert_unfused("QLinearConcat", [*output(dtype, 0.05), *parts], fed=(2, 5), axis=-1)
    choices = [*quantized(dtype, 4, 5), *quantized(dtype, 4, 5)]
    assert_unfused("QLinearWhere", [floats(4, 5) > 0, *choices, *output(dtype, 0.05)], fed=(0, 1, 4))


@each_target
@pytest.mark.parametrize(
    ("dtype", "channels_last", "filters"), [(np.uint8, 0, ()), (np.uint8, 1, (6,)), (np.int8, 1, ())]
)
def test_conv(dtype, target, channels_last, filters):
    weight = [codes(np.int8, 6, 2, 3, 2), scales(*filters), np.zeros(filters, np.int8)]
    operands = [*quantized(dtype, 2, 4, 5, 4), *weight, *output(dtype, 0.2), codes(np.int32, 6) * 50]
    assert_unfused("QLinearConv", operands, target, channels_last=channels_last, group=2, pads=[1, 0, 1, 1])


@each_sign
def test_max_pool(dtype):
    assert_unfused("NhwcMaxPool", [codes(dtype, 2, 7, 6, 3)], kernel_shape=[3, 2], pads=[1, 0, 1, 1], dilations=[1, 2])
    assert_unfused("NhwcMaxPool", [codes(dtype, 2, 7, 3)], kernel_shape=[2], strides=[2], ceil_mode=1)


@pytest.mark.parametrize(
    ("target", "columns", "bias"),
    [("onnx", (), None), ("onnx", (), (4, 1)), ("onnx", (5,), (5,)), ("onnx", (5,), (4, 5)), ("cuda@1.32", (5,), (5,))],
)
@pytest.mark.parametrize(("trans_a", "trans_b", "alpha", "is_float"), [(0, 0, 1.0, 0), (1, 1, 0.5, 0), (0, 1, 2.0, 1)])
def test_gemm(target, columns, bias, trans_a, trans_b, alpha, is_float):
    a = quantized(np.uint8, *((6, 4) if trans_a else (4, 6)))
    b = [codes(np.int8, *((5, 6) if trans_b else (6, 5))), scales(*columns), codes(np.int8, *columns) // 8]
    operands = [*a, *b, bias and codes(np.int32, *bias) * 99, *([] if is_float else output(np.uint8, 0.15))]
    assert_unfused("QGemm", operands, target, transA=trans_a, transB=trans_b, alpha=alpha)


@each_target
@pytest.mark.parametrize(
    ("dtype", "columns", "has_options"), [(np.uint8, (), True), (np.int8, (), False), (np.int8, (5,), True)]
)
def test_dynamic_matmul(dtype, target, columns, has_options):
    b, b_scale = codes(dtype, 6, 5), scales(*columns)
    b_zero, bias = (codes(dtype, *columns), floats(5)) if has_options else (None, None)
    assert_unfused("DynamicQuantizeMatMul", [floats(2, 3, 6), b, b_scale, b_zero, bias], target)
    a, a_scale, a_zero = quantized(np.uint8, 2, 3, 6)
    assert_unfused("MatMulIntegerToFloat", [a, b, a_scale, b_scale, a_zero, b_zero, bias], target)


@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("bidirectional", 2)])
@pytest.mark.parametrize("gates", [(), (12,)])
def test_lstm(direction, count, gates):
    state = [floats(count, 24), np.int32([4, 2]), floats(count, 2, 3), floats(count, 2, 3), floats(count, 9)]
    parameters = [
        p for zero in (120, 135) for p in (scales(count, *gates, about=0.005), np.full((count, *gates), zero, np.uint8))
    ]
    operands = [floats(4, 2, 5), codes(np.uint8, count, 5, 12), codes(np.uint8, count, 3, 12), *state, *parameters]
    settings = {"outputs": 3, "direction": direction, "hidden_size": 3}
    assert_unfused("DynamicQuantizeLSTM", operands, tolerance=0.02, lossy=True, **settings)


@pytest.mark.parametrize("columns", [(), (24,)])
@pytest.mark.parametrize("has_past", [True, False])
def test_attention(columns, has_past):
    x, x_scale, x_zero = quantized(np.uint8, 2, 3, 8)
    weight = [codes(np.int8, 8, 24), floats(24), x_scale, scales(*columns, about=0.005)]
    mask, past = (None, floats(2, 2, 2, 2, 4)) if has_past else (np.int32([[1, 1, 1], [1, 1, 0]]), None)
    operands = [x, *weight, mask, x_zero, codes(np.int8, *columns), past]
    settings = {"outputs": 1 + has_past, "num_heads": 2, "unidirectional": int(has_past)}
    assert_unfused("QAttention", operands, tolerance=1e-4, lossy=True, **settings)


@each_sign
def test_embeddings(dtype):
    tables = [codes(dtype, *shape) for shape in ((9, 8), (4, 8), (2, 8), (8,), (8,))]
    ids = [np.int32([[1, 8, 3], [0, 2, 2]]), np.int32([[0, 0, 1], [0, 1, 1]])]
    operands = [*ids, *tables, np.int32([[1, 1, 1], [1, 0, 0]]), *scales(5), *codes(dtype, 5)]
    assert_unfused("QEmbedLayerNormalization", operands, fed=(0, 1, 7), outputs=2, epsilon=1e-3)


def packed(bits, *shape):
    return codes(np.uint8, *shape[:-1], -(-shape[-1] * bits // 8))


def blocked_matmul(bits=4, depth=96, zero_points=None, dtype=np.float32, **settings):
    blocks = -(-depth // 32)
    zeros = {"packed": packed(bits, 6, blocks), "float": scales(6, blocks, about=7).astype(dtype)}.get(zero_points)
    weight = [packed(bits, 6, blocks, 32), scales(6, blocks).astype(dtype), zeros]
    operands = [floats(2, 3, depth).astype(dtype), *weight, settings.pop("g_idx", None), floats(6).astype(dtype)]
    return contrib("MatMulNBits", operands, K=depth, N=6, bits=bits, block_size=32, **settings)


@pytest.mark.parametrize(("target", "depth"), [("onnx", 50), ("onnx@17", 50), ("cuda@1.17", 96)])
@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [(2, None), (2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")],
)
def test_blocked_matmul(target, depth, bits, zero_points):
    assert_rewritten(*blocked_matmul(bits, depth, zero_points), target)


@pytest.mark.parametrize("target", ["onnx", "cuda@1.17"])
@pytest.mark.parametrize("zero_points", [None, "float"])
def test_blocked_matmul_in_activation_order(target, zero_points):
    assert_rewritten(*blocked_matmul(zero_points=zero_points, g_idx=np.arange(96, dtype=np.int32) % 3), target)


def test_blocked_matmul_keeps_four_bits_where_the_opset_has_them():
    fixed = assert_rewritten(*blocked_matmul(dtype=np.float16), "onnx")
    assert opset(fixed) == 21
    assert max(fixed.graph.initializer, key=lambda t: t.ByteSize()).data_type == onnx.TensorProto.UINT4


def test_blocked_matmul_stays_fused_when_only_its_bias_is_refused():
    assert ops(assert_rewritten(*blocked_matmul(), "cuda@1.23")) == {"MatMulNBits": 1, "Add": 1}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"accuracy_level": 4}, "needs --allow-lossy"),
        ({"weight_prepacked": 1}, "packed for one kind of GPU"),
        ({"g_idx": np.arange(96, dtype=np.int32) % 2}, "blocks of unequal sizes"),
        ({"bits": 3}, "3-bit weights"),
    ],
    ids=["accuracy", "prepacked", "g_idx", "bits"],
)
def test_blocked_matmul_refusals(settings, reason):
    assert reason in refusal(blocked_matmul(**settings)[0], "onnx")


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zero_points", [True, False])
def test_blocked_gather_of_bytes(bits, has_zero_points):
    operands = [packed(bits, 7, 48), np.int64([[6, 0], [-2, 3]]), scales(7, 3), packed(bits, 7, 3)]
    assert_unfused("GatherBlockQuantized", operands[: 3 + has_zero_points], fed=(1,), bits=bits, block_size=16)


@pytest.mark.parametrize("dtype", [int4, uint4])
@pytest.mark.parametrize(("gather_axis", "quantize_axis", "blocks"), [(0, -1, (20, 3)), (1, 0, (2, 40))])
def test_blocked_gather_of_nibbles(dtype, gather_axis, quantize_axis, blocks):
    table, zeros = (rng.integers(0, 16, shape).astype(dtype) for shape in ((20, 40), blocks))
    settings = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16, "opset": 21}
    operands = [table, np.int64([[6, 0, 19]]), scales(*blocks), zeros]
    assert_unfused("GatherBlockQuantized", operands, "cpu@1.17", fed=(1,), **settings)


@pytest.mark.parametrize("quant_type", [0, 1], ids=["fp4", "nf4"])
def test_codebook_matmul(quant_type):
    operands = [floats(2, 3, 24), codes(np.uint8, 24 * 4), scales(12)]
    assert_unfused("MatMulBnb4", operands, K=24, N=8, block_size=16, quant_type=quant_type)
