"""The forms for operators that old releases lack, where they are hardest to get right."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.helpers import NEWEST, OLD, assert_same, ops, parse, random_feeds, repaired, run, with_weights


def model_of(text, at):
    return parse(f"g {text}", opset=at, ir_version=10)


def between_negations(call, dtype, weight_size=8):
    text = f"""({dtype}[n, 3, 8] x, {dtype}[{weight_size}] w, {dtype}[{weight_size}] b) => ({dtype}[n, 3, 8] y)
        {{ before = Neg (x)  after = {call}  y = Neg (after) }}"""
    feeds = random_feeds(model := model_of(text, 23))
    return with_weights(model, w=feeds.pop("w"), b=feeds.pop("b")), feeds


LAYER_NORM, RMS_NORM = (
    "LayerNormalization <epsilon = 0.5> (before, w, b)",
    "RMSNormalization <epsilon = 0.5> (before, w)",
)


@pytest.mark.parametrize("version", [OLD, NEWEST])
@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(
    ("call", "fused"),
    [
        (LAYER_NORM, "LayerNormalization"),
        (RMS_NORM, "SimplifiedLayerNormalization"),
        ("Gelu (before)", "Gelu"),
        ('Gelu <approximate = "tanh"> (before)', "FastGelu"),
    ],
)
def test_a_cuda_session_fuses_it_again(call, fused, dtype, version, release, tmp_path):
    model, _ = between_negations(call, dtype)
    onnx.save(repaired(model, ["onnx@15", "cuda@1.17"]), tmp_path / "model.onnx")
    release(version).place(tmp_path / "model.onnx", "cuda", save_as=tmp_path / "optimized.onnx")
    assert ops(onnx.load(tmp_path / "optimized.onnx")) == {"Neg": 2, fused: 1}


@pytest.mark.parametrize("call", [LAYER_NORM, RMS_NORM])
@pytest.mark.parametrize(("dtype", "weight_size"), [("double", 8), ("float16", 8), ("float", 1)])
def test_an_old_release_does_not_fuse_it_wrongly(call, dtype, weight_size, release, tmp_path):
    model, feeds = between_negations(call, dtype, weight_size)
    onnx.save(repaired(model, ["onnx@15", "cpu@1.17"]), tmp_path / "model.onnx")
    assert_same(*release(OLD).run(tmp_path / "model.onnx", [feeds]), ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.parametrize(
    "call", ["LayerNormalization <axis = 1> (x, w, w)", "GroupNormalization <num_groups = 1> (x, w, w)"]
)
def test_a_large_mean_does_not_swamp_the_variance(call):
    model = model_of(f"(float[2, 16] x, float[16] w) => (float[2, 16] y) {{ y = {call} }}", 21)
    x = (np.random.default_rng(0).standard_normal((2, 16)) + 1000).astype(np.float32)
    exact = (x - x.mean(1, np.float64, keepdims=True)) / x.std(1, np.float64, keepdims=True) + 1
    got = run(repaired(model, "onnx@15"), {"x": x, "w": np.ones(16, np.float32)})
    assert_same(got, [exact.astype(np.float32)], tolerance=1e-3)


def test_the_runtimes_own_layer_norm_becomes_standard():
    model = model_of("(float[n, 8] x, float[8] w) => (float[n, 8] y) { y = LayerNormalization (x, w, w) }", 12)
    feeds = random_feeds(model)
    assert_same(run(repaired(model, "onnx@12"), feeds), run(model, feeds))


@pytest.mark.parametrize(("name", "function"), [("Log1p", np.log1p), ("Expm1", np.expm1)])
@pytest.mark.parametrize("dtype", ["float", "double"])
def test_every_magnitude_keeps_its_precision(name, function, dtype):
    model = model_of(f"({dtype}[n] x) => ({dtype}[n] y) {{ y = {name} (x) }}", 29)
    magnitudes = np.logspace(-30, 1.5, 200)
    feeds = random_feeds(model, x=[*magnitudes, *-magnitudes, 0, -1, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = function(feeds["x"])
    (y,) = run(repaired(model, "cpu@1.17"), feeds, optimize=True)
    np.testing.assert_allclose(y, expected, rtol=8 * np.finfo(y.dtype).eps)


@pytest.mark.parametrize(("exclusive", "reverse"), list(itertools.product([0, 1], repeat=2)))
@pytest.mark.parametrize("x", [[[0, 1e30, 1e30], [2, -3, 4]], [[], []]], ids=["huge-after-zero", "empty"])
def test_cumprod(exclusive, reverse, x):
    text = f"""(float[n, m] x) => (float[n, m] y) <int64 axis = {{1}}>
        {{ y = CumProd <exclusive = {exclusive}, reverse = {reverse}> (x, axis) }}"""
    feeds = random_feeds(model := model_of(text, 26), x=x)
    np.testing.assert_array_equal(run(repaired(model, "onnx@11"), feeds), run(model, feeds))


def test_a_body_that_scans_runs_on_dynamic_shapes():
    model = model_of("(float[a, b, c] x) => (float[a, b, c] y) { y = LogCumSumExp <axis = -2> (x) }", 29)
    feeds = random_feeds(model)
    assert_same(run(repaired(model, "onnx@13"), feeds), [np.logaddexp.accumulate(feeds["x"], axis=-2)])


def test_the_branches_of_a_body_are_decided_in_advance():
    model = model_of(
        "(float[n, 2, 3] theta, int64[4] size) => (float[n, h, w, 2] grid) { grid = AffineGrid (theta, size) }", 20
    )
    result, feeds = repaired(model, "onnx@17"), random_feeds(model, size=[2, 1, 3, 4])
    assert not {"If", "CastLike", "Constant"} & ops(result).keys()
    assert_same(run(result, feeds), run(model, feeds))
