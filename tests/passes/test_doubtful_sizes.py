"""Rewrites hold for empty tensors, and for sizes that a declaration, a name or onnx's inference gets wrong."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import OLD, assert_same, ops, parse, random_feeds, refusal, repaired, run, saved

SCATTER = 'y = ScatterND <reduction = "add"> (t, at, one)'
SHRINK = 'y = Resize <mode = "linear", antialias = 1> (x, "", "", sizes)'
MODELS = {
    "declared-behind-compress": (
        "(float[8, 3] x, bool[8] keep) => (float[n, 3] y) <float[3, 3] t, int64[1, 2] at = {0, 0}, float[1] one = {1}>"
        f"{{ t = Compress <axis = 0> (x, keep) {SCATTER} }}",
        {"keep": [1, 1, 1, 1, 1, 0, 0, 0]},
    ),
    "declared-in-a-loop": (
        "(float[2, 3] x) => (float[n, 3] z) <int64 count = {2}, int64[1, 2] at = {0, 0}, float[1] one = {1}> {"
        'z = Loop (count, "", x) <body = b (int64 i, bool go, float[2, 3] t) => (bool on, float[m, 3] longer) {'
        f"on = Identity (go) {SCATTER} longer = Concat <axis = 0> (y, x) }}> }}",
        {},
    ),
    "one-name-for-two-sizes": (
        "(float[1, 1, any, any] x) => (float[1, 1, h, w] y)"
        f"{{ t = Transpose <perm = [0, 1, 3, 2]> (x) sizes = Shape (t) {SHRINK} }}",
        {"x": np.arange(32).reshape(1, 1, 8, 4) % 7},
    ),
    "antialias-on-a-kept-size": (
        "(float[1, 1, 9, 11] x) => (float[1, 1, h, w] y) <float[4] s = {1, 1, 1.5, 1.05}>"
        '{ y = Resize <mode = "linear", antialias = 1> (x, "", s) }',
        {},
    ),
    "no-rows-to-search": (
        "(float[n, 4] x) => (int64[n] y) { y = ArgMax <axis = 1, keepdims = 0> (x) }",
        {"x": np.ones((0, 4))},
    ),
    "nothing-to-quantize": (
        "(float[n, 4] x) => (uint8[n, 4] y) { y, s, z = DynamicQuantizeLinear (x) }",
        {"x": np.ones((0, 4))},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_in_the_real_release(name, release, tmp_path):
    text, given = MODELS[name]
    model = parse(f"g {text}", opset=18)
    result = saved(repaired(model, [f"cuda@{OLD}", f"cpu@{OLD}", "onnx@18"]), tmp_path / "m.onnx")
    feeds = random_feeds(model, **given)
    assert release(OLD).place(result, "cuda").stranded == {}
    assert_same(release(OLD).run(result, [feeds])[0], run(model, feeds))


def test_a_float16_mask_of_the_lowest_number_does_not_overflow(release, tmp_path):
    text = "g (float16[1, 1, 2, 4] q, float16[1, 1, 2, 4] k, float16[2, 2] m) => (float16[1, 1, 2, 4] y)"
    model, query = parse(text + "{ y = Attention (q, k, k, m) }", opset=23), np.full((1, 1, 2, 4), 4, "f2")
    feeds = {"q": query, "k": -query, "m": np.full((2, 2), np.finfo("f2").min)}
    result = saved(repaired(model, f"cpu@{OLD}"), tmp_path / "m.onnx")
    assert_same(release(OLD).run(result, [feeds])[0], [-query])


@pytest.mark.parametrize(
    "producer",
    [
        't = Resize (x, "", scales)',
        "t = MaxPool <kernel_shape = [2], strides = [3], pads = [1, 1], ceil_mode = 1> (x)",
    ],
)
def test_a_size_that_the_runtime_infers_wrongly_is_not_built_on(producer):
    text = "g (float[1, 1, 20] x) => (float[1, 1, n] y) <float[3] scales = {1, 1, 0.7}>"
    assert "infers wrongly" in refusal(parse(f"{text} {{ {producer} y = Hardmax (t) }}"), "cuda@1.32")


TRIANGLE = "y = Trilu <upper = 0> (a)"
STALE = {
    "batch-made-dynamic": f"(float[n, 4] x) => (float[n, 4] y) <float[1, 4] a> {{ a = Relu (x) {TRIANGLE} }}",
    "unnamed-batch": f"(float[?, 4] x) => (float[?, 4] y) <float[1, 4] a> {{ a = Relu (x) {TRIANGLE} }}",
    "returned-too": f"(float[?, 4] x) => (float[?, 4] y, float[1, 4] a) {{ a = Relu (x) {TRIANGLE} }}",
    "no-shape-rule": "(float[n, 4] x) => (float[n, 4] y) <float[1, 4] a, int64[4] none = {0, 0, 0, 0}>"
    f"{{ a = com.microsoft.Pad (x, none) {TRIANGLE} }}",
    "sized-by-an-input": "(float[3, 4] x, int64[1] end) => (float[n, 4] y) <float[1, 4] a, int64[1] start = {0}>"
    f"{{ a = Slice (x, start, end, start) {TRIANGLE} }}",
}


@pytest.mark.parametrize("text", STALE.values(), ids=STALE)
@pytest.mark.parametrize("target", [["onnx@13"], ["onnx@13", "cpu"]], ids="+".join)
def test_a_stale_declaration_is_not_built_on(text, target):
    model = parse(f"g {text}", com_microsoft=1)
    feeds = random_feeds(model, x=np.arange(1, 13).reshape(3, 4), end=[3])
    result = onnxfix.repair(model, target=target, verify=False).model
    assert "Trilu" not in ops(result)
    assert_same(run(result, feeds, optimize=True)[:1], [np.tril(feeds["x"])])


@pytest.mark.parametrize("target", ["webgpu", "portable", f"cuda@{OLD}", "cuda@1.22"])
@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2)])
def test_inputs_that_share_a_name_may_differ(target, queries, keys):
    shape = "float[batch, 2, seq, 8]"
    model = parse(
        f"g ({shape} q, {shape} k, {shape} v) => ({shape} y) {{ y = Attention <is_causal = 1> (q, k, v) }}", 23
    )
    rng, result = np.random.default_rng(0), repaired(model, target)
    feeds = {name: rng.standard_normal((1, 2, queries if name == "q" else keys, 8), "f4") for name in "qkv"}
    assert_same(run(result, feeds, optimize=True), run(model, feeds))
    assert list(result.graph.input) == list(model.graph.input)


def test_sizes_that_come_from_the_same_inputs_are_still_equal():
    shape = "float[batch, 2, seq, 8]"
    text = "a = Add (x, z) b = Mul (z, x) y = Attention <is_causal = 1> (a, b, b)"
    result = repaired(parse(f"g ({shape} x, {shape} z) => ({shape} y) {{ {text} }}", 23), "cuda@1.22")
    assert ops(result)["MultiHeadAttention"] == 1


def test_a_corrected_declaration_has_the_names_of_the_file():
    model = parse("g (float[n, 4] x, float[n, 4] z) => (float[1, 4] y, float[n, 4] v) { y = Add (x, z) v = Neg (y) }")
    assert repaired(model, "cpu").graph.output[0].type.tensor_type.shape.dim[0].dim_param == "n"
