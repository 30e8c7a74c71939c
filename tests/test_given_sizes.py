"""A dynamic size counts if an ordinary value sets a fault off. A rare value counts once the user's inputs have it."""

import numpy as np
import onnx
import pytest

import onnxfix
from onnxfix.legality.example import Example
from tests.helpers import NEWEST, assert_same, ops, run

BATCH_NORM = Example(14, "(float[n, 2] x) => (y) <float[2] p> { y = BatchNormalization(x, p, p, p, p) }", p=[1, 2])
CAUSAL = "y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, k)"
BIASED = 'y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, k, "", "", bias)'
GELU = 'g = Gelu<approximate = "tanh">(x) y = Neg(g)'
MEAN = "r = Relu(x) y = ReduceMean<axes = %s>(r)"
RMS = "p = Pow(x, two) m = ReduceMean<axes = [-1]>(p) a = Add(m, two) r = Sqrt(a) y = Div(x, r)"
TARGET = "cuda@1.23"


def example(inputs, body, opset=17, **given):
    return Example(opset, f"({inputs}) => (y) {{ {body} }}", **given)


REPAIRED = {
    "odd count": (example("float16[n, 341] x", GELU, 20), "odd number"),
    "single element": (example("float[3, n] x", "y = ReduceL2<axes = [1]>(x)", n=1), "keeps its sign"),
    "single element, opset 18": (example("float[3, n] x", "y = ReduceL1(x, a)", 18, n=1, a=[1]), "keeps its sign"),
    "mean of any image": (example("float16[n, 2, h, w] x", MEAN % [2, 3]), "ReduceMean keeps"),
    "mean of 224 x 224": (example("float16[1, 2, 224, 224] x", MEAN % [2, 3]), "ReduceMean keeps"),
    "mean of tokens": (example("float16[n, t, 8] x", MEAN % [1]), "ReduceMean keeps"),
    "unequal lengths": (example("float[1, s, 16] q, float[1, t, 16] k", CAUSAL, t=5), "causal mask"),
    "lengths equal only by name": (example("float[1, s, 16] q, float[1, s, 16] k", CAUSAL), "causal mask"),
    "scale of one": (example("float[2, n] x", "y = LayerNormalization(x, g)", g=[2.0]), "broadcast its scale"),
    "scalar scale": (example("float[2, 4] x", "y = LayerNormalization(x, g)", g=2.0), "broadcast its scale"),
}
HINTED = {
    "lost lengths": (example("float[1, ?, 16] q, float[1, ?, 16] k", CAUSAL), "unequal numbers of queries"),
    "rows of a bias": (
        example("float16[1, s, 16] q, float16[1, t, 16] k, float16[1, 2, s, t] bias", BIASED),
        "a multiple of 8 queries",
    ),
    "bias square only by name": (
        example("float16[1, s, 16] q, float16[1, s, 16] k, float16[1, 2, s, s] bias", BIASED),
        "a multiple of 8 queries",
    ),
    "short signal": (example("float[n] x", 'y = Pad<mode = "reflect">(x, p)', p=[4, 2]), "fewer than 5 elements"),
    "single pixel": (example("float[n, 1, h, w] x", "y = InstanceNormalization(x, p, p)", p=[1.0]), "images of 1 x 1"),
    "small image": (example("float[h, w] x", 'y = Resize<mode = "linear">(x, "", s)', s=[1.2, 1.2]), "images so small"),
}
SPARED = {
    "even count": example("float16[n, 342] x", GELU, 20),
    "equal lengths": example("float[1, s, 16] q", f"k = Neg(q) {CAUSAL}"),
    "square bias": example("float16[1, s, 16] q, float16[1, 2, s, s] bias", f"k = Neg(q) {BIASED}"),
    "fused norm": example("float16[n, 4096] x", RMS, two=np.float16(2)),
}


@pytest.mark.parametrize("name", REPAIRED)
def test_an_ordinary_size_leads_to_a_repair(name):
    given, words = REPAIRED[name]
    result = onnxfix.repair(given.model(), TARGET, verify=False)
    assert result.ok and any(words in finding.message for finding in result.fixed)
    assert_same(run(result.model, given.feeds()), run(given.model(), given.feeds()), tolerance=2e-3)


@pytest.mark.parametrize("name", HINTED)
def test_a_costly_repair_gives_way_to_the_sizes_to_avoid(name):
    given, sizes = HINTED[name]
    result = onnxfix.repair(given.model(), TARGET, verify=False)
    assert result.ok and not result.changed
    assert any(f"; avoid {sizes}" in finding.message for finding in result.remaining)


@pytest.mark.parametrize("name", SPARED)
def test_sizes_that_cannot_set_it_off_are_left_alone(name):
    result = onnxfix.repair(SPARED[name].model(), TARGET, verify=False, skip=["keep-in-float32"])
    assert not result.changed and {finding.kind for finding in result.remaining} <= {"float16"}  # a norm's square


def test_a_rare_size_leads_to_a_repair_once_an_input_has_it():
    def repair(rows):
        x = np.random.default_rng(0).standard_normal((rows, 2), "f4")
        return onnxfix.repair(BATCH_NORM.model(), TARGET, inputs={"x": x}, prove=False, device="cpu")

    assert not repair(65535).changed
    result = repair(65536)
    assert result.ok and "BatchNormalization" not in ops(result.model)
    assert result.fixed[0].message.startswith("at the sizes of your inputs")


def test_the_optimizer_does_not_undo_the_repair(release, tmp_path):
    repaired = onnxfix.repair(REPAIRED["odd count"][0].model(), "cuda@1.32", verify=False).save(tmp_path / "m.onnx")
    release(NEWEST).place(repaired, "cuda", save_as=tmp_path / "optimized.onnx")
    assert "Tanh" in ops(onnx.load(tmp_path / "optimized.onnx"))
