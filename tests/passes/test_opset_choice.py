"""Which opset a repair ends at."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.helpers import OLD, assert_same, opset, parse, random_feeds, refusal, repaired, run


@pytest.mark.parametrize("at", [7, 8, 9, 10])
def test_a_small_repair_leaves_an_old_model_at_its_opset(at):
    model = parse(
        """g (float[n, 2, 4, 4] x, float[2, 2, 1, 1] w) => (float[n, 2, 4, 4] y) {
            c = com.microsoft.FusedConv <activation = "Clip", activation_params = [-0.5, 0.5]> (x, w)
            y = Softmax (c) }""",
        opset=at,
        com_microsoft=1,
    )
    result, feeds = repaired(model, "onnx"), random_feeds(model)
    assert opset(result) == at
    assert_same(run(result, feeds), run(model, feeds))


def test_a_model_older_than_every_kernel_rises(release, tmp_path):
    model = parse(
        """g (float[n, 3, 2] x, float[3] b) => (float[n, 6] y) {
            shifted = Add <broadcast = 1, axis = 1> (x, b)
            y = Reshape <shape = [0, -1]> (shifted) }""",
        opset=4,
        ir_version=3,
    )
    result, feeds = repaired(model, "cpu@1.17"), random_feeds(model)
    onnx.checker.check_model(result, full_check=True)
    onnx.save(result, tmp_path / "model.onnx")
    expected = (feeds["x"] + feeds["b"][:, np.newaxis]).reshape(-1, 6)
    assert_same(*release(OLD).run(tmp_path / "model.onnx", [feeds]), [expected])


@pytest.mark.parametrize(
    ("last_valid", "graph"),
    [
        (9, "(float[n, 1, 2, 2] x) => (float[n, 1, 4, 4] y) <float[4] s = {1, 1, 2, 2}> { y = Upsample (x, s) }"),
        (10, "(float[4] x, int64[1] i, float[1] u) => (float[4] y) { y = Scatter (x, i, u) }"),
    ],
    ids=["Upsample", "Scatter"],
)
def test_a_deprecated_operator_gives_way_to_its_successor(last_valid, graph):
    result = repaired(parse(f"g {graph}", opset=13), ["onnx", "cpu@1.17"])
    onnx.checker.check_model(result, full_check=True)
    feeds = random_feeds(result)
    assert opset(result) == 13
    assert_same(run(result, feeds), run(parse(f"g {graph}", opset=last_valid), feeds))


def test_an_invalid_node_does_not_push_the_model_to_an_opset_that_hides_it():
    reasons = refusal(parse("g (float[2] x) => (float[2] y) { y = Neg <unheard_of = 1> (x) }"), "cpu@1.32")
    assert "unheard_of" in reasons
    assert "too new" not in reasons


def test_a_model_that_cannot_come_down_does_not_go_up():
    model = parse(
        'g (float[2] x, bool t) => (float[2] y) { a = com.microsoft.Gelu (x)  y = Dropout (a, "", t) }',
        com_microsoft=1,
    )
    result = onnxfix.repair(model, target="onnx@11", verify=False)
    assert not result.ok
    assert opset(result.model) == 17


@pytest.mark.parametrize("node", ["Unsqueeze<axes = 0>(x)", "ReduceSum<axes = 0>(x)", "Squeeze<axis = 0>(x)"])
def test_a_malformed_node_is_not_cured_by_moving_the_opset(node):
    result = onnxfix.repair(parse(f"g (float[1, 3, 1] x) => (float[] y) {{ y = {node} }}", 13), verify=False)
    assert not result.ok and not result.changed
