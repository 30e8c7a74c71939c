"""What exporters of language and detection models write: kept where a release runs it, and right where it is not."""

import itertools
import math

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_same, ops, parse, random_feeds, refusal, repaired, run

ATTENTION = """g (float[1, 3, 64] qkv, float[1, 1, 0, 16] key, float[1, 1, 0, 16] value)
    => (float[1, 3, 32] y, float[1, 1, 3, 16] keys, float[1, 1, 3, 16] values)
    <int32[1] last = {2}, int32 total = {3}> {
    y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, qk_output = 0, softcap = %s>
        (qkv, "", "", key, value, last, total, "", "", "", "", "")
}"""


@pytest.mark.parametrize("target", ["cpu@1.19", "cpu@1.20", "cpu@1.22"])
def test_attention_stays_fused_where_only_its_defaults_are_unknown(target):
    model = parse(ATTENTION % "0.0", com_microsoft=1)
    result, feeds = repaired(model, target), random_feeds(model)
    assert ops(result) == {"GroupQueryAttention": 1}
    assert_same(run(result, feeds), run(model, feeds))


def test_an_attribute_that_means_something_is_not_dropped():
    model = parse(ATTENTION % "0.5", com_microsoft=1)
    result, feeds = repaired(model, "cpu@1.19"), random_feeds(model)
    assert "GroupQueryAttention" not in ops(result)
    assert_same(run(result, feeds), run(model, feeds))


@pytest.mark.parametrize(("target", "fused"), [("cpu@1.19", 0), ("cpu@1.20", 1)])
def test_attention_that_continues_a_prompt_is_spelled_out_where_the_cache_would_be_ignored(target, fused):
    text = (ATTENTION % "0.0").replace("1, 0, 16", "1, 2, 16").replace("1, 3, 16", "1, 5, 16")
    model = parse(text.replace("{2}", "{4}").replace("{3}", "{5}"), com_microsoft=1)
    result, feeds = repaired(model, target), random_feeds(model)
    assert ops(result)["GroupQueryAttention"] == fused
    assert_same(run(result, feeds), run(model, feeds))


@pytest.mark.parametrize(("target", "inputs"), [("cpu@1.17", 3), ("cuda@1.17", 2), ("cuda@1.32", 3)])
def test_an_empty_bias_goes_only_where_it_crashes(target, inputs):
    model = parse('g (float[1, 2, 4] x, float[2, 2, 1] w) => (float[1, 2, 4] y) { y = Conv (x, w, "") }')
    (node,) = repaired(model, target).graph.node
    assert len(node.input) == inputs


def test_a_blocked_matmul_gets_the_attribute_that_was_once_required():
    model = parse(
        """g (float[2, 16] x) => (float[2, 1] y) <uint8[1, 1, 8] w = {1, 2, 3, 4, 5, 6, 7, 8}, float[1] scale = {2}> {
        y = com.microsoft.MatMulNBits <K = 16, N = 1, block_size = 16, accuracy_level = 0> (x, w, scale, "", "", "")
    }""",
        com_microsoft=1,
    )
    (node,) = repaired(model, "cpu@1.16").graph.node
    assert {found.name: found.i for found in node.attribute} == {"K": 16, "N": 1, "block_size": 16, "bits": 4}


@pytest.mark.parametrize(
    "graph",
    [
        ATTENTION % "0.0",
        'g (float[n] x) => (float[n] y) { y = Clip (x, "", "") }',
        "g (float[n] x) => (float[n] y) <float c> { c = Constant <value = float[1] {1}> () y = Add (x, c) }",
        """g (float[n] x) => (float[n] y) {
            [same] a = Constant <value = float {1}> () [same] b = Constant <value = float {2}> () y = Clip (x, a, b)
        }""",
    ],
    ids=["defaults", "empty-inputs", "constant-declared-scalar", "constants-with-one-name"],
)
def test_a_healthy_export_is_left_alone(graph):
    model = parse(graph, com_microsoft=1)
    run(model, random_feeds(model), optimize=True)
    assert not onnxfix.check(model, target="cpu@1.32").remaining
    assert repaired(model, "cpu@1.32") == model


def test_a_guess_at_the_channels_needs_consent():
    model = parse("g (float[1, 4, 3] x, float[4] slope) => (float[1, 4, 3] y) { y = PRelu (x, slope) }")
    assert "--allow-lossy" in refusal(model, "cpu@1.32")


def test_a_classifier_that_declares_float64_probabilities_returns_them():
    model = parse(
        """g (float[1, 2] x) => (seq(map(string, double)) y) {
        y = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (x)
    }""",
        ai_onnx_ml=1,
    )
    assert run(repaired(model, "cpu@1.32"), {"x": np.float32([[0.25, 0.75]])}) == [[{"no": 0.25, "yes": 0.75}]]


# The first distance of each of T5's 32 buckets, which reach to 128.
ENCODER_EDGES = [*range(9), 12, 16, 23, 32, 46, 64, 91]
DECODER_EDGES = [*range(17), 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]


@pytest.mark.parametrize("is_bidirectional", [0, 1])
@pytest.mark.parametrize("length", [1, 150])
def test_position_bias_has_the_buckets_of_t5(is_bidirectional, length):
    model = parse(
        f"""g (float[32, 3] table, int64 n) => (float[1, 3, a, a] y) {{
        y = com.microsoft.RelativePositionBias <is_bidirectional = {is_bidirectional}, max_distance = 128> (table, n, n)
    }}""",
        com_microsoft=1,
    )
    ahead = np.arange(length) - np.arange(length)[:, None]
    if is_bidirectional:
        buckets = np.digitize(abs(ahead), ENCODER_EDGES) - 1 + 16 * (ahead > 0)
    else:
        buckets = np.digitize(np.maximum(-ahead, 0), DECODER_EDGES) - 1
    feeds = random_feeds(model, n=length)
    assert_same(run(repaired(model, "cpu@1.17"), feeds), [feeds["table"].reshape(1, 3, 32)[:, :, buckets]])


def test_deformable_attention_sums_its_bilinear_samples():
    model = parse(
        """g (float[n, 10, 2, 3] value, int64[2, 2] shapes, int64[2] starts, float[n, q, 2, 2, 4, 2] at,
              float[n, q, 2, 2, 4] weights) => (float[n, q, 6] y) {
        y = mmdeploy.MMCVMultiScaleDeformableAttention <im2col_step = 64> (value, shapes, starts, at, weights)
    }""",
        opset=11,
        mmdeploy=1,
    )
    feeds = random_feeds(model, shapes=[[2, 3], [4, 1]], starts=[0, 6])
    feeds["at"] = feeds["at"] / 3 + np.float32(0.5)
    expected = np.zeros((*feeds["at"].shape[:3], 3), np.float32)
    for index in np.ndindex(feeds["weights"].shape):
        batch, query, head, level, _ = index
        height, width = feeds["shapes"][level]
        x, y = feeds["at"][index] * (width, height) - 0.5
        for row, column in itertools.product(range(height), range(width)):
            share = math.prod(max(0, 1 - abs(offset)) for offset in (x - column, y - row)) * feeds["weights"][index]
            expected[batch, query, head] += (
                share * feeds["value"][batch, feeds["starts"][level] + row * width + column, head]
            )
    assert_same(run(repaired(model, "cpu@1.17"), feeds), [expected.reshape(*expected.shape[:2], 6)])
