"""The standard operators of opset 23 stay fused wherever ONNX Runtime has a kernel of its own for them."""

import json

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from onnxfix.runtimes import outputs_of
from onnxfix.runtimes.ort.webgpu.adapters import WEBGPU
from tests.helpers import NEWEST, OLD, assert_same, ops, parse, random_feeds, repaired, run, saved

LOWEST = np.finfo(np.float32).min
FUSED = {"MultiHeadAttention", "RotaryEmbedding", "SimplifiedLayerNormalization"}
HEADS = "T[n, 4, s, 8] q, T[n, 4, s, 8] k, T[n, 4, s, 8] v"
SHARED = "T[n, 4, s, 8] q, T[n, 2, s, 8] k, T[n, 2, s, 8] v"
FLAT = "T[n, s, 32] q, T[n, t, 16] k, T[n, t, 16] v"
COUNTS = "q_num_heads = 4, kv_num_heads = 2"
# As in self-attention, the graph proves that there are as many keys as queries. A shared name would not.
SAME_LENGTH = """axes = Constant <value_ints = [1]> () a = ReduceMean (q, axes) b = ReduceMean (k, axes)
    both = Add (a, b) queries = Add (q, both) keys = Sub (k, both)"""
ANGLES = "T[n, 2, s, 8] x, T[{0}] cos, T[{0}] sin".format

KEPT = {
    "plain": (HEADS, "Attention (q, k, v)"),
    "scale": (HEADS, "Attention <scale = 0.7> (q, k, v)"),
    "causal": (SHARED, "Attention <is_causal = 1> (q, k, v)"),
    "one-key-head": ("T[n, 4, s, 8] q, T[n, 1, s, 8] k, T[n, 1, s, 8] v", "Attention (q, k, v)"),
    "flags": (f"{SHARED}, bool[n, 1, s, s] mask", "Attention (q, k, v, mask)"),
    "flags-for-all": (f"{HEADS}, bool[s, s] mask", "Attention <is_causal = 1> (q, k, v, mask)"),
    "flags-for-each-head": (f"{SHARED}, bool[1, 4, s, s] mask", "Attention (q, k, v, mask)"),
    "padding": (f"{HEADS}, bool[n, 1, 1, s] mask", "Attention <is_causal = 1> (q, k, v, mask)"),
    "numbers": (f"{HEADS}, T[n, 1, s, s] mask", "Attention <is_causal = 1> (q, k, v, mask)"),
    "fixed": ("T[2, 4, 9, 8] q, T[2, 2, 16, 8] k, T[2, 2, 16, 8] v", "Attention <is_causal = 1> (q, k, v)"),
    "flat": (FLAT, f"Attention <{COUNTS}> (q, k, v)"),
    "lengths": (f"{HEADS}, int64[n] lengths", 'Attention <is_causal = 1> (q, k, v, "", "", "", lengths)'),
    "window": (HEADS, "Attention <is_causal = 1, left_window_size = 1> (q, k, v)"),
    "angles": (ANGLES("n, s, 4"), "RotaryEmbedding (x, cos, sin)"),
    "angles-for-all": (ANGLES("1, s, 4"), "RotaryEmbedding <interleaved = 1> (x, cos, sin)"),
    "short-table": (f"{ANGLES('4, 4')}, int64[n, 6] at".replace(" s,", " 6,"), "RotaryEmbedding (x, cos, sin, at)"),
    "part-of-a-head": (ANGLES("n, s, 2"), "RotaryEmbedding <rotary_embedding_dim = 4> (x, cos, sin)"),
    "flat-angles": ("T[n, s, 16] x, T[n, s, 4] cos, T[n, s, 4] sin", "RotaryEmbedding <num_heads = 2> (x, cos, sin)"),
    "rows": ("T[n, 3, 8] x, T[8] scale", "RMSNormalization <epsilon = 0.5> (x, scale)"),
    "planes": ("T[n, 3, 8] x, T[3, 8] scale", "RMSNormalization <axis = 1> (x, scale)"),
}
SPELLED_OUT = {
    "soft-cap": (HEADS, "Attention <softcap = 2.0> (q, k, v)"),
    "no-scale": (HEADS, "Attention <scale = 0.0> (q, k, v)"),
    "any-number-of-keys": (f"{FLAT}, bool[s, t] mask", f"Attention <{COUNTS}> (q, k, v, mask)"),
    "keys-for-all": ("T[n, 4, s, 8] q, T[1, 4, s, 8] k, T[1, 4, s, 8] v", "Attention (q, k, v)"),
    "broadcast-scale": ("T[n, 3, 8] x, T[8] scale", "RMSNormalization <axis = 1> (x, scale)"),
}


def model_of(given, call, dtype="float"):
    result = given.split(" q,")[0].split(" x,")[0]
    opset = 25 if "window" in call else 24 if "lengths" in call else 23
    ties = ""
    if given.startswith((HEADS, SHARED)) and ("mask" in call or "is_causal" in call):
        ties, call = SAME_LENGTH, call.replace("(q, k,", "(queries, keys,")
    return parse(
        f"g ({given}) => ({result} y) {{ {ties} y = {call} }}".replace("T[", f"{dtype}["), opset, ir_version=11
    )


def feeds_for(model):
    feeds = random_feeds(model)
    if (mask := feeds.get("mask")) is not None and mask.dtype == bool:
        mask[..., 0, :] = False
    elif mask is not None:
        mask[0, 0] = [[-np.inf] * 3, [LOWEST] * 3, [-np.inf, 0, LOWEST]]
    return feeds


@pytest.mark.parametrize(
    ("name", "dtype", "version"),
    [
        *((name, "float", OLD) for name in KEPT),
        *((name, "float", NEWEST) for name in ("causal", "flags", "flags-for-all", "short-table")),
        *((name, "float16", OLD) for name in ("flags", "angles", "rows")),
    ],
)
def test_it_stays_fused_and_right(name, dtype, version, release, tmp_path):
    model = model_of(*KEPT[name], dtype)
    feeds = feeds_for(model)
    expected = ReferenceEvaluator(model).run(None, feeds)
    result = repaired(model, f"cuda@{OLD if version == OLD else '1.22+'}")
    path, runner = saved(result, tmp_path / "model.onnx"), release(version)
    assert FUSED & ops(result).keys()
    assert_same(outputs_of(*runner.run(path, [feeds])), expected)
    assert outputs_of(*runner.dry_run(path, [feeds])) == [list(expected[0].shape)]


@pytest.mark.parametrize("name", SPELLED_OUT)
def test_what_no_kernel_does_is_spelled_out(name):
    model = model_of(*SPELLED_OUT[name])
    result, feeds = repaired(model, "cpu@1.21"), feeds_for(model)
    assert not FUSED & ops(result).keys()
    assert_same(run(result, feeds), ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.parametrize("name", ["scale", "numbers"])
def test_what_float16_kernels_get_wrong_is_spelled_out(name):
    assert not FUSED & ops(repaired(model_of(*KEPT[name], "float16"), "cuda@1.17")).keys()


def test_an_empty_batch_is_refused_and_crashes_nothing(release, tmp_path):
    model = model_of(*KEPT["flat"])
    empty = {name: array[:0] for name, array in random_feeds(model).items()}
    (failure,) = release(OLD).run(saved(repaired(model, "cpu@1.17"), tmp_path / "model.onnx"), [empty])
    assert "cannot be reshaped" in str(failure)


@pytest.mark.parametrize("name", ["plain", "angles", "rows"])
def test_the_report_says_when_a_fused_kernel_is_lost(name, cli, tmp_path):
    path, op = saved(model_of(*KEPT[name]), tmp_path / "model.onnx"), KEPT[name][1].split()[0]
    for target, is_lost in (("cpu@1.20", False), ("onnx@18", True)):
        text = cli("check", path, "-t", target, "--report", page := tmp_path / "report.html").out
        for shown in (text, page.read_text()):
            assert (f"{op} loses its fused kernel" in shown) == is_lost
        findings = json.loads(cli("check", path, "-t", target, "--format", "json").out)["models"][0]["remaining"]
        assert any(finding["fix"]["unfused"] == op for finding in findings) == is_lost


@pytest.mark.parametrize("name", ["causal", "flags-for-all", "numbers", "angles"])
def test_it_is_right_on_webgpu(name, webgpu, tmp_path):
    model = model_of(*KEPT[name])
    path, feeds = saved(repaired(model, "webgpu"), tmp_path / "model.onnx"), feeds_for(model)
    assert_same(outputs_of(*webgpu.run(path, [feeds], WEBGPU)), ReferenceEvaluator(model).run(None, feeds))
