"""A dry run shows what cuDNN and cuBLAS refuse, and takes what lies just within their limits."""

import contextlib

import pytest

import onnxfix
from onnxfix.legality.example import Example
from onnxfix.runtimes import RunFailure, outputs_of
from tests.helpers import NEWEST, OLD, saved

BATCH_NORM = "(float[{}] x) => (y) <float[2] p> {{ y = BatchNormalization(x, p, p, p, p) }}"
LRN = "(float[1, 20, 2, 2] x) => (y) {{ y = LRN<{}>(x) }}"
RNN = "(float[{}, 1, 2] x) => (y) <float[1, 2, 2] w, float[1, 2, 2] r> {{ y = RNN<hidden_size = 2>(x, w, r) }}"
STRIDED = '(float[1, 1, {0}, {0}] x) => (y) <float[1, 1, 1, 1] w> {{ y = Conv<auto_pad = "SAME_UPPER", strides = [4, 4]>(x, w) }}'  # noqa: E501
CONV = "(float[{0}] x, float[{0}] w) => (y) {{ y = Conv(x, w) }}"
INTEGERS = "(int8[{}, 4] x) => (y) <int8[4, 3] w> {{ y = MatMulInteger(x, w) }}"
PRODUCT = "({0}[2, {1}] x, {0}[{1}, 3] w) => (y) {{ y = MatMul(x, w) }}"

LIMITS = {
    "batch": (BATCH_NORM.format("65535, 2"), BATCH_NORM.format("65536, 2"), "NOT_SUPPORTED"),
    "empty-axis": (BATCH_NORM.format("1, 2, 1"), BATCH_NORM.format("1, 2, 0"), "BAD_PARAM"),
    "lrn-size": (LRN.format("size = 15"), LRN.format("size = 17"), "norm_desc_.Set"),
    "lrn-beta": (LRN.format("size = 3, beta = 0.02"), LRN.format("size = 3, beta = 0.005"), "norm_desc_.Set"),
    "lrn-bias": (LRN.format("size = 3, bias = 2e-5"), LRN.format("size = 3, bias = 1e-6"), "norm_desc_.Set"),
    "negative-padding": (STRIDED.format(6), STRIDED.format(8), "CUDNN"),
    "spatial-axes": (CONV.format("1, 1, 2, 2, 2"), CONV.format("1, 1, 2, 2, 2, 2"), "CUDNN"),
    "int8-rows": (INTEGERS.format(65535), INTEGERS.format(65536), "CUBLAS failure 15"),
}


@pytest.fixture
def dry_run(release, tmp_path):
    def run(version, text, opset=13):
        example = Example(opset, text)
        return outputs_of(*release(version).dry_run(saved(example.model(), tmp_path / "m.onnx"), [example.feeds()]))

    return run


@pytest.mark.parametrize("version", [OLD, NEWEST])
@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_of_the_libraries(dry_run, limit, version):
    within, beyond, words = LIMITS[limit]
    assert dry_run(version, within)
    with pytest.raises(RunFailure, match=words):
        dry_run(version, beyond)


def test_the_steps_of_a_recurrent_layer(dry_run):
    assert dry_run(NEWEST, RNN.format(65535))
    with pytest.raises(RunFailure, match="cudnnSetRNNDataDescriptor"):
        dry_run(NEWEST, RNN.format(65536))


@pytest.mark.parametrize("dtype", ["float16", "float", "double"])
def test_a_product_over_nothing(dry_run, dtype):
    assert dry_run(OLD, PRODUCT.format(dtype, 1)) == dry_run(NEWEST, PRODUCT.format(dtype, 0)) == [[2, 3]]
    with pytest.raises(RunFailure, match="CUBLAS failure 7"):
        dry_run(OLD, PRODUCT.format(dtype, 0))


@pytest.mark.parametrize(("axis", "is_refused"), [(3, True), (8, False), (-1, False)])
def test_only_the_last_of_nine_axes_is_searched_without_cudnn(dry_run, axis, is_refused):
    search = f"(float[2, 2, 2, 2, 2, 2, 2, 2, 2] x) => (y) {{ y = ArgMax<axis = {axis}>(x) }}"
    with pytest.raises(RunFailure, match="NOT_SUPPORTED") if is_refused else contextlib.nullcontext():
        assert dry_run(NEWEST, search)
    assert onnxfix.repair(Example(13, search).model(), target=f"cuda@{NEWEST}", verify=False).changed == is_refused


def test_the_host_cannot_read_the_device(dry_run):
    attention = "(float[1, 2, 4, 8] x) => (y) { y = Attention<is_causal = 1>(x, x, x) }"
    with pytest.raises(RunFailure, match="SIG"):
        dry_run(NEWEST, attention, opset=25)
    assert dry_run(NEWEST, attention, opset=24) == [[1, 2, 4, 8]]
