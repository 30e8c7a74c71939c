"""Quantize a network, let real releases optimize and save it, repair that, and compare with the quantized network."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import onnxfix
from tests.helpers import NEWEST, OLD, assert_same, ops, parse, random_feeds, repaired, run, with_weights

NETWORK = """
g (float[n, 3, 8, 8] x) => (float[n, 5] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
    b = Relu (a)
    c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
    d = Conv <pads = [1, 1, 1, 1]> (c, w2, b2)
    gate = Sigmoid (d)
    e = Mul (d, gate)
    f = Add (e, c)
    g = LeakyRelu (f)
    h = Concat <axis = 1> (g, c)
    i = AveragePool <kernel_shape = [2, 2]> (h)
    j = GlobalAveragePool (i)
    k = Flatten (j)
    l = Gemm <transB = 1> (k, w3, b3)
    m = MatMul (l, w4)
    y = Add (m, b4)
}"""
SHAPES = {"w1": (4, 3, 3, 3), "b1": 4, "w2": (4, 4, 3, 3), "b2": 4, "w3": (6, 8), "b3": 6, "w4": (6, 5), "b4": 5}
STEPS = 3 / 255  # how far apart two correct runs of a quantized network may be


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, model):
        self.feeds = (random_feeds(model, seed) for seed in range(3))

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture(scope="module", params=["qdq", "operators", "dynamic"])
def quantized(request, tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp(request.param)
    weights = {name: 0.3 * rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    model = with_weights(parse(NETWORK), **weights)
    onnx.save(model, source := folder / "float.onnx")
    path, settings = folder / "quantized.onnx", {"reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    if request.param == "dynamic":
        quantization.quantize_dynamic(source, path, **settings)
    else:
        form = quantization.QuantFormat.QDQ if request.param == "qdq" else quantization.QuantFormat.QOperator
        settings |= {"quant_format": form, "per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(source, path, Calibration(model), **settings)
    return path


@pytest.mark.parametrize(
    ("provider", "level"), [("cpu", "all"), ("cpu", "extended"), ("cpu", "basic"), ("cuda", "all")]
)
def test_a_saved_model_becomes_standard_without_loss(quantized, release, tmp_path, provider, level):
    release(NEWEST).place(quantized, provider, level=level, save_as=tmp_path / "saved.onnx")
    fixed = repaired(onnx.load(tmp_path / "saved.onnx"), "onnx")
    onnx.checker.check_model(fixed, full_check=True)
    feeds = random_feeds(fixed)
    assert_same(run(fixed, feeds), run(quantized, feeds), STEPS)


@pytest.mark.parametrize("saver", [None, OLD, NEWEST])
def test_it_stays_on_the_gpu_with_the_flag(quantized, release, tmp_path, saver):
    source = tmp_path / "saved.onnx" if saver else quantized
    if saver:
        loadable = onnxfix.repair(quantized, target=f"cpu@{saver}", verify=False).save(tmp_path / "loadable.onnx")
        release(saver).place(loadable, "cpu", save_as=source)
    targets = [f"{provider}@{version}" for provider in ("cpu", "cuda") for version in (OLD, NEWEST)]
    fixed = repaired(onnx.load(source), targets, allow_lossy=True)
    onnx.save(fixed, path := tmp_path / "repaired.onnx")
    feeds = random_feeds(fixed)
    for version in (OLD, NEWEST):
        assert release(version).place(path, "cuda").stranded == {}
        assert_same(release(version).run(path, [feeds])[0], run(quantized, feeds), STEPS)


def test_without_the_flag_the_layers_keep_their_integer_kernels(quantized, release, tmp_path):
    def integer_layers(path):
        release(NEWEST).place(path, "cpu", save_as=tmp_path / "saved.onnx")
        counts = ops(onnx.load(tmp_path / "saved.onnx"))
        return sum(counts[op] for op in ("QLinearConv", "ConvInteger", "QGemm", "DynamicQuantizeMatMul"))

    result = onnxfix.repair(quantized, verify=False)
    assert any("--allow-lossy" in finding.reason for finding in result.remaining)
    assert integer_layers(result.save(tmp_path / "repaired.onnx")) == integer_layers(quantized) >= 3
