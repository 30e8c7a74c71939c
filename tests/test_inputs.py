"""Generated inputs fit their use, with no flags."""

import numpy as np
import pytest

import onnxfix
from onnxfix import files
from onnxfix.verification.inputs.generator import ROUNDS, Generator
from onnxfix.verification.model_under_test import ModelUnderTest
from tests.helpers import FIXTURES, parse, with_weights


def feeds(model, shapes=None, seed=0):
    generator = Generator(ModelUnderTest(files.read(model), None), shapes or {}, seed)
    return [generator.feed(recipe) for recipe in ROUNDS[0]]


def test_ids_span_their_table_and_masks_are_right_padded():
    made = feeds(FIXTURES / "networks" / "bert.onnx")
    assert len({feed["input_ids"].shape[0] for feed in made}) > 1 < len({feed["input_ids"].shape[1] for feed in made})
    for feed in made:
        ids, mask = feed["input_ids"], feed["attention_mask"]
        assert ids.shape == mask.shape and min(ids.shape) > 1
        assert ids.min() >= 0 and 100 < ids.max() < 1000
        assert (np.diff(mask) <= 0).all() and mask[:, 0].all() and not mask.all()


def test_scatter_positions_are_distinct_and_divisors_are_not_zero():
    model = parse("""g (int64[9] x, int64[6, 1] at, int64[6] rows, int64[9] d) => (int64[9] y) {
        s = ScatterND(x, at, rows) y = Div(s, d) }""")
    for feed in feeds(model):
        assert len(set(feed["at"].flat)) == 6 and feed["at"].max() < 9 and feed["d"].all()


def test_a_kv_cache_and_its_mask_add_up():
    model = parse("""g (int64[batch, sequence_length] input_ids, float[batch, 2, past_sequence_length, 4] past_key,
        int64[batch, total_sequence_length] attention_mask, int64[batch, sequence_length] position_ids)
        => (float[batch, 2, past_sequence_length, 4] y) { y = Neg(past_key) }""")
    for spelling in ("total_sequence_length", "past_sequence_length + sequence_length", "past_sequence_length + 1"):
        model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = spelling
        for feed in feeds(model):
            past, new = feed["past_key"].shape[2], feed["input_ids"].shape[1]
            assert past > 0 and feed["attention_mask"].shape[1] == past + new
            assert feed["position_ids"][0].tolist() == list(range(past, past + new))


def test_sizes_that_weights_demand_and_large_images_are_found():
    model = parse("g (float[n, c, h, w] x) => (float[n, 2, a, b] y) { y = Conv(x, k) }")
    with_weights(model, k=np.random.default_rng(0).standard_normal((2, 5, 40, 40), "f4"))
    assert onnxfix.verify(model, model).passed


def test_shapes_and_the_seed_override():
    bert = FIXTURES / "networks" / "bert.onnx"
    assert {feed["attention_mask"].shape for feed in feeds(bert, {"input_ids": (4, 9)})} == {(4, 9)}
    assert {feed["input_ids"].shape[1] for feed in feeds(bert, {"seq": 11})} == {11}
    first, again, other = (feeds(bert, seed=seed)[0]["input_ids"] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize("name", ["unfuse-group-query-attention/one-token", "decompose-group-norm/per-group"])
def test_a_right_repair_passes_on_generated_inputs(name):
    result = onnxfix.repair(FIXTURES / "passes" / f"{name}.onnxtxt", target=["onnx", "cpu@1.17"])
    assert result.changed and result.verification.passed


def test_a_symbolic_head_size_is_derived():
    model = parse(
        """g (float[batch, seq, 128] qkv, float[batch, 2, past_seq, kv_cache_dim] past_key,
        float[batch, 2, past_seq, kv_cache_dim] past_value, int32[batch] last, int32 total) => (y, k, v) {
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
            qkv, "", "", past_key, past_value, last, total) }""",
        com_microsoft=1,
    )
    assert {feed["past_key"].shape[3] for feed in feeds(model)} == {16}
