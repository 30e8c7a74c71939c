"""A fault that depends on a dynamic size counts once the user's inputs have that size."""

import numpy as np
import onnx
import pytest

import onnxfix
from onnxfix.targets.example import Example
from tests.helpers import NEWEST, ops

BATCH_NORM = Example(14, "(float[n, 2] x) => (y) <float[2] p> { y = BatchNormalization(x, p, p, p, p) }", p=[1, 2])
NORM = Example(13, "(float[3, n] x) => (y) { a = Neg(x) y = ReduceL2<axes = [1]>(a) }")
GELU = Example(20, '(float16[n, 3] x) => (y) { g = Gelu<approximate = "tanh">(x) y = Neg(g) }')


def repair(example, shape, target="cuda@1.23"):
    x = np.random.default_rng(0).standard_normal(shape).astype(example.feeds()["x"].dtype)
    return onnxfix.repair(example.model(), target, inputs={"x": x}, prove=False, device="cpu")


@pytest.mark.parametrize(
    ("example", "usual", "faulty", "kernel"),
    [(BATCH_NORM, (65535, 2), (65536, 2), "BatchNormalization"), (GELU, (4, 3), (5, 3), "Gelu")],
)
def test_only_the_faulty_size_leads_to_a_repair(example, usual, faulty, kernel):
    assert not repair(example, usual).changed
    result = repair(example, faulty)
    assert result.ok and kernel not in ops(result.model)
    assert result.fixed[0].message.startswith("at the sizes of your inputs")


def test_the_optimizer_does_not_undo_the_repair(release, tmp_path):
    repaired = repair(GELU, (5, 3), "cuda@1.32").save(tmp_path / "m.onnx")
    release(NEWEST).place(repaired, "cuda", save_as=tmp_path / "optimized.onnx")
    assert "Tanh" in ops(onnx.load(tmp_path / "optimized.onnx"))


def test_without_a_repair_it_blocks_the_releases_that_have_it():
    result = repair(NORM, (3, 1))
    assert not result.ok and "keeps its sign" in result.remaining[0].message
    assert repair(NORM, (3, 1), "cuda@1.32").ok
