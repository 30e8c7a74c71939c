"""Faults of CUDA graphs, quantized kernels and WebGPU's shaders: the repairs are right, and the neighbours stay."""

import onnx
import pytest

import onnxfix
from onnxfix.legality.example import Example
from onnxfix.runtimes.ort.cuda.quirks import optimizer_attention, quantized
from onnxfix.runtimes.ort.cuda_graph import quirks as captures
from onnxfix.runtimes.ort.webgpu.adapters import WEBGPU
from onnxfix.runtimes.runner import outputs_of
from tests.helpers import assert_same, ops, repaired, run, saved


def example_of(module, words):
    return next(quirk.example for quirk in module.QUIRKS if words in quirk.message)


def assert_repaired(example, target, tolerance=1e-5):
    result = repaired(example.model(), target)
    assert_same(run(result, example.feeds()), run(example.model(), example.feeds()), tolerance)
    return result


@pytest.mark.parametrize(
    ("inputs", "batch_dims"),
    [
        ("float[a, b, 2] x, int64[n, 2] at", 0),
        ("bool[3, 4] x, int64[2, 1, 2, 2] at", 0),
        ("float[3, 4] x, int64[1] at", 0),
        ("int64[3, 4, 5] x, int64[3] at", 0),
        ("float[n, t, 2] x, int64[n, 1] at", 1),
        ("float[2, n, 3, 4] x, int64[2, n, 5, 2] at", 2),
    ],
)
def test_gather_nd_leaves_a_capture(inputs, batch_dims):
    text = f"({inputs}) => (y) {{ y = GatherND<batch_dims = {batch_dims}>(x, at) }}"
    example = Example(13, text, at=[-1, 2, -3, 0, -2])
    assert "GatherND" not in ops(assert_repaired(example, "cuda-graph@1.23"))


@pytest.mark.parametrize("target", ["cuda@1.23", "cuda-graph@1.31"])
def test_gather_nd_stays_elsewhere(target):
    assert "GatherND" in ops(repaired(example_of(captures, "GatherND").model(), target))


@pytest.mark.parametrize(
    ("module", "words", "target", "kernel"),
    [
        (captures, "codebook", "cuda-graph@1.23", "MatMulBnb4"),
        (quantized, "odd number of blocks", "cuda@1.32", "GatherBlockQuantized"),
    ],
)
def test_a_quantized_kernel_is_replaced(module, words, target, kernel):
    assert kernel not in ops(assert_repaired(example_of(module, words), target))


def test_implied_zero_points_keep_an_odd_number_of_blocks_packed():
    text = """(int64[3] at) => (float[3, 96] y) <uint8[4, 48] table, float[4, 3] scales> {
      y = com.microsoft.GatherBlockQuantized<block_size = 32>(table, at, scales) }"""
    assert "GatherBlockQuantized" in ops(assert_repaired(Example(17, text), "cuda@1.27"))


def test_groups_beside_float_zero_points_are_sorted_away():
    result = assert_repaired(example_of(quantized, "ignores g_idx"), "cuda@1.23")
    assert [len(node.input) for node in result.graph.node if node.op_type == "MatMulNBits"] == [4]


@pytest.mark.parametrize(("depth", "stays"), [(2.0, False), (1.0, True)])
def test_antialias_may_not_change_the_depth(depth, stays):
    text = '(float[1, 2, 3, 3, 3] x) => (y) { y = Resize<mode = "linear", antialias = 1>(x, "", by) }'
    assert ("Resize" in ops(assert_repaired(Example(18, text, by=[1, 1, depth, 2, 2]), "cuda@1.23"))) == stays


def test_the_projections_are_not_packed_wrongly(release, tmp_path):
    model = repaired(example_of(optimizer_attention, "no head size").model(), "cuda@1.23")
    release("1.23.2").place(saved(model, tmp_path / "m.onnx"), "cuda", save_as=tmp_path / "optimized.onnx")
    assert {"RotaryEmbedding", "GroupQueryAttention"} <= ops(onnx.load(tmp_path / "optimized.onnx")).keys()


def conv(channels, outputs, kernel=3, settings="group = 1"):
    weights = f"float[{outputs}, {channels}, {kernel}, {kernel}] w, float[{outputs}] b"
    return Example(13, f"(float[n, {channels}, 6, 6] x) => (y) <{weights}> {{ y = Conv<{settings}>(x, w, b) }}")


def group_query(settings="", more="", past=0, batch=1, tokens=40):
    cache = "past, past" if past else '"", ""'
    return Example(
        17,
        f"""(float[n, s, 32] q, float[n, s, 16] k, float[n, 1, p, 16] past, int32[n] last, int32 total) => (y)
        <float[64, 8] angles, float[2] sink> {{ y, keys, values = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1{settings}>(q, k, k, {cache}, last, total{more}) }}""",
        n=batch,
        s=tokens,
        p=past or 1,
        last=past + tokens - 1,
        total=past + tokens,
    )


def attention(inputs, call, weights="float unused"):
    return Example(17, f"({inputs}) => (y) <{weights}> {{ y = com.microsoft.{call} }}", s=40)


MULTI_HEAD = "MultiHeadAttention<num_heads = 2>(x, x, x)"
# With the operator that the result has.
WRONG_ON_WEBGPU = {
    "six channels": (conv(6, 4), "Pad"),
    "strided pointwise": (conv(15, 8, 1, "strides = [2, 2]"), "Pad"),
    "prompt": (group_query(batch=2), "GroupQueryAttention"),
    "second turn": (group_query(", do_rotary = 1", ", angles, angles", past=5), "GroupQueryAttention"),
    "next token": (group_query(", do_rotary = 1", ", angles, angles", past=40, tokens=1), "GroupQueryAttention"),
    "wide window": (group_query(", local_window_size = 64"), "GroupQueryAttention"),
    "sink": (group_query(more=', "", "", "", "", sink'), "GroupQueryAttention"),
    "heads": (attention("float[1, s, 32] x", MULTI_HEAD), "Softmax"),
    "causal": (attention("float[1, s, 32] x", MULTI_HEAD.replace(">", ", unidirectional = 1>")), "Softmax"),
    "projecting": (
        attention("float[1, s, 8] x", "Attention<num_heads = 2>(x, w, b)", "float[8, 24] w, float[24] b"),
        "Softmax",
    ),
}
RIGHT_ON_WEBGPU = {
    "image": conv(3, 8),
    "twelve channels": conv(12, 8),
    "six outputs": conv(9, 6),
    "pointwise": conv(9, 8, 1),
    "short": attention("float[1, 31, 32] x", MULTI_HEAD),
    "narrow heads": attention("float[1, s, 12] x", MULTI_HEAD),
    "narrow window": group_query(", local_window_size = 8"),
}


def assert_right_on(webgpu, model, example, path):
    feeds = example.feeds()
    assert_same(outputs_of(*webgpu.run(saved(model, path), [feeds], WEBGPU)), run(example.model(), feeds), 1e-4)


@pytest.mark.parametrize("name", WRONG_ON_WEBGPU)
def test_the_repair_is_right_on_webgpu(name, webgpu, tmp_path):
    example, kept = WRONG_ON_WEBGPU[name]
    result = onnxfix.repair(example.model(), "webgpu", verify=False)
    assert result.ok and result.changed and kept in ops(result.model)
    assert_right_on(webgpu, result.model, example, tmp_path / "m.onnx")


@pytest.mark.parametrize("name", RIGHT_ON_WEBGPU)
def test_a_neighbour_stays_and_is_right_on_webgpu(name, webgpu, tmp_path):
    example = RIGHT_ON_WEBGPU[name]
    assert not onnxfix.repair(example.model(), "webgpu", verify=False).changed
    assert_right_on(webgpu, example.model(), example, tmp_path / "m.onnx")
