"""ONNX's own quantized operators, in the forms that a release lacks, refuses or miscomputes."""

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16, int2, int4, uint4
from onnx.reference import ReferenceEvaluator

import onnxfix
from onnxfix.runtimes import RunFailure
from tests.helpers import NEWEST, OLD, ops, run
from tests.passes.single_nodes import (
    assert_rewritten,
    assert_same_codes,
    codes,
    floats,
    reseed,
    rng,
    scales,
    single_node,
    with_outputs_like,
)

setup_function = reseed
U8, S8 = np.uint8, np.int8


def by_the_spec(model, feeds):
    return [np.asarray(array) for array in ReferenceEvaluator(model).run(None, feeds)]


@pytest.fixture
def assert_cured(release, tmp_path):
    """The real release fails on the model or miscomputes it, and gets the repaired one right."""

    def check(model, feeds, version=OLD, want=None):
        want = want or by_the_spec(model, feeds)
        onnx.save(with_outputs_like(model, want), original := tmp_path / "original.onnx")
        with pytest.raises((RunFailure, AssertionError)):
            assert_same_codes(outputs(original, feeds, version), want)
        result = onnxfix.repair(model, target=f"cpu@{version}", verify=False)
        assert result.ok
        assert_same_codes(outputs(result.save(tmp_path / "repaired.onnx"), feeds, version), want)

    def outputs(path, feeds, version):
        (found,) = release(version).run(path, [feeds])
        if isinstance(found, RunFailure):
            raise found
        return found

    return check


@pytest.mark.parametrize(("x_type", "w_type", "filters"), [(U8, S8, ()), (S8, S8, ()), (S8, U8, (4,)), (U8, U8, (4,))])
@pytest.mark.parametrize("channels", [2, 64], ids=["short sums", "long sums"])
def test_conv_integer(assert_cured, x_type, w_type, filters, channels):
    operands = [codes(x_type, 1, 2 * channels, 4, 4), codes(w_type, 4, channels, 3, 3), codes(x_type)]
    model, feeds = single_node("ConvInteger", [*operands, codes(w_type, *filters)], group=2, pads=[1, 0, 2, 1])
    assert_cured(model, feeds)


@pytest.mark.parametrize("version", [OLD, NEWEST])
@pytest.mark.parametrize("depth", [4, 2000])
def test_matmul_integer_with_a_zero_point_for_each_row(assert_cured, version, depth):
    a, b, a_zero, b_zero = codes(S8, 3, depth), codes(U8, depth, 5), codes(S8, 3), codes(U8, 5)
    want = (a.astype(np.int32) - a_zero[:, None]) @ (b.astype(np.int32) - b_zero)
    assert_cured(*single_node("MatMulInteger", [a, b, a_zero, b_zero]), version, [want])


def test_qlinear_conv_with_a_zero_point_for_each_filter(assert_cured):
    x, weight = [codes(U8, 1, 2, 4, 4), scales(), U8(120)], [codes(U8, 3, 2, 2, 2), scales(3), U8([100, 128, 150])]
    assert_cured(*single_node("QLinearConv", [*x, *weight, scales(about=0.3), U8(128), codes(np.int32, 3) * 99]))


def test_qlinear_matmul_with_a_scale_for_each_row(assert_cured):
    a, b = [codes(U8, 3, 4), scales(3, 1), codes(U8, 3, 1)], [codes(S8, 4, 5), scales(), S8(2)]
    assert_cured(*single_node("QLinearMatMul", [*a, *b, scales(about=0.1), U8(128)]), NEWEST)


def test_float16_quantization_rounds(assert_cured):
    x = np.float16(np.arange(40) * 0.375 + 0.0625)
    assert_cured(*single_node("QuantizeLinear", [x, np.float16(0.5), U8(3)], opset=19))


def test_int32_zero_point(assert_cured):
    assert_cured(*single_node("DequantizeLinear", [codes(np.int32, 6), scales(), np.int32(7)], opset=19))


def test_a_single_block(assert_cured):
    operands = [codes(U8, 4), scales(1), codes(U8, 1)]
    assert_cured(*single_node("DequantizeLinear", operands, opset=21, axis=0, block_size=4), NEWEST)


def granular(dtype):
    """Parameters and attributes for a [6, 8, 4] tensor."""
    for shape, attributes in (
        ((), {}),
        ((6,), {"axis": -3}),
        ((6, 2, 4), {"block_size": 4}),
        ((6, 3, 4), {"block_size": 3}),
        ((6, 8, 2), {"axis": -1, "block_size": 2}),
    ):
        yield [scales(*shape), np.asarray(rng.integers(0, 2, shape)).astype(dtype)], attributes


@pytest.mark.parametrize("dtype", [int2, int4, uint4, np.int16, np.uint16, np.int32])
def test_dequantize(dtype):
    for parameters, attributes in granular(dtype):
        operands = [codes(S8, 6, 8, 4).astype(dtype), *parameters]
        model, feeds = single_node("DequantizeLinear", operands, fed=(1,), opset=25, **attributes)
        assert_rewritten(model, feeds, "cuda@1.17", by_the_spec(model, feeds))


@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
def test_quantize(dtype):
    for parameters, attributes in granular(dtype):
        x = floats(6, 8, 4) * np.float32([1, 1, 30, 3000])
        assert_rewritten(*single_node("QuantizeLinear", [x, *parameters], opset=21, **attributes), "onnx@18")


@pytest.mark.parametrize("scale_type", [np.float16, bfloat16])
def test_dequantize_to_another_type_than_the_scale(scale_type):
    operands = [codes(U8, 3, 4), scales(4).astype(scale_type), codes(U8, 4)]
    model, feeds = single_node("DequantizeLinear", operands, opset=23, output_dtype=onnx.TensorProto.FLOAT)
    assert_rewritten(model, feeds, "cpu@1.23", by_the_spec(model, feeds))


@pytest.mark.parametrize("x", [floats(5, 7), np.abs(floats(9)), -np.abs(floats(9)), np.zeros(3, np.float32)])
def test_dynamic_quantize(x):
    model, feeds = single_node("DynamicQuantizeLinear", [x], outputs=3)
    result = onnxfix.repair(model, target="cuda@1.17", verify=False)
    assert result.ok
    assert "DynamicQuantizeLinear" not in ops(result.model)
    for got, want in zip(run(result.model, feeds), run(model, feeds), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("name", "size"),
    {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17}.items(),
)
def test_packed_blocks(name, size):
    blocks = codes(U8, 64, size)
    blocks[:, [0] if name == "mxfp4" else [1, 3]] &= 0b1011_1111  # keeps the scales finite
    model, feeds = single_node("DequantizePacked", [blocks.ravel()], opset=29, format=f"gguf:{name}", shape=[32, 64])
    want = by_the_spec(model, feeds)
    np.testing.assert_array_equal(run(assert_rewritten(model, feeds, "cuda@1.17", want), feeds), want)
