"""A slice of `python -m benchmarks.generated`."""

import onnx

from benchmarks.generated import RECIPES, generate


def test_graphs_are_valid_and_repeatable_and_use_every_recipe():
    cases = [generate(seed) for seed in range(800)]
    for case in cases:
        onnx.checker.check_model(case.model, full_check=True)
    assert generate(5).model == cases[5].model
    assert {node.op_type for case in cases for node in case.nodes} == set(RECIPES)
