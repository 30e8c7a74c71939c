"""A slice of `python -m benchmarks.generated`, and graphs on which it has found a flaw."""

import random

import numpy as np
import onnx
import pytest

import onnxfix
from benchmarks.generated import OPSETS, RECIPES, generate
from benchmarks.generated.sketch import Rejected, Sketch
from tests.helpers import parse


def test_graphs_are_valid_and_repeatable():
    cases = [generate(seed) for seed in range(200)]
    for case in cases:
        onnx.checker.check_model(case.model, full_check=True)
    assert generate(5).model == cases[5].model


def grows(op, seed):
    rng = random.Random(seed)
    try:
        Sketch(rng, rng.choice(OPSETS)).grow(op, RECIPES[op])
    except Rejected:
        return False
    return True


def test_every_recipe_gives_a_node():
    assert [op for op in RECIPES if not any(grows(op, seed) for seed in range(200))] == []


def settled(text, opset, target):
    first = onnxfix.repair(parse(text, opset), target, verify=False)
    second = onnxfix.repair(first.model, target, verify=False)
    assert not second.changed and second.ok == first.ok
    return first


def test_a_squeeze_for_an_old_opset_lists_its_axes_in_order():
    text = "g (int64[4, 1, 3, 4] x) => (int64[4, 4] y) { y = ReduceProd<axes = [2, 1], keepdims = 0>(x) }"
    onnx.checker.check_model(settled(text, 7, "cuda@1.32").model, full_check=True)


def test_a_node_that_a_rewrite_makes_constant_needs_no_cuda_kernel():
    text = "g (uint8[1, 4] x) => (bool[n] y) { e = EyeLike(x) f = Flatten(e) b = LessOrEqual(f, f) y = Unique(b) }"
    assert settled(text, 16, "cuda@1.32").ok


def test_a_partial_repair_ends_at_the_best_opset():
    text = "g (int32[2, 4] x, int32[2, 4] w) => (int32[4, 4] y) { y = Gemm<transA = 1>(x, w) }"
    (left,) = settled(text, 22, ["cuda@1.23", "cpu@1.23"]).remaining
    assert left.message.startswith("MatMul")


def test_a_shape_of_dynamic_length_refutes_no_rank():
    text = "g (float[n, m] x, int64[k] shape) => (float[2, 3, 4] y) { y = Reshape(x, shape) }"
    assert not settled(text, 15, "cpu@1.32").changed


@pytest.mark.releases
@pytest.mark.parametrize(
    ("node", "shape"), [("ReduceSum<axes = [-2]>(x)", (1, 4)), ("MatMul(x, w)", (0,))], ids=["reduced", "vector"]
)
def test_a_fixed_empty_axis_is_right_in_an_old_release(release, tmp_path, node, shape):
    text = f"g (float[0, 4] x) => (float{list(shape)} y) <float[4] w = {{1, 2, 3, 4}}> {{ y = {node} }}"
    repaired = settled(text, 12, "cpu@1.17").save(tmp_path / "out.onnx")
    ((y,),) = release("1.17.1").run(repaired, [{"x": np.zeros((0, 4), "f4")}])
    np.testing.assert_array_equal(y, np.zeros(shape, "f4"), strict=True)
