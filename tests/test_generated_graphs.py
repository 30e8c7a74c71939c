"""A slice of `python -m benchmarks.generated`."""

import random

import onnx

from benchmarks.generated import OPSETS, RECIPES, generate
from benchmarks.generated.sketch import Rejected, Sketch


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
