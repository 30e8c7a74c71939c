"""A hint on a node is reported, and changes nothing."""

import onnx
import pytest

import onnxfix
from onnxfix.legality.example import Example

RESIDUAL_NORM = """
<ir_version: 8, opset_import: ["": 17]>
g (float16[n, 2, 4] x, float16[n, 2, 4] skip, float16[4] scale) => (float16[n, 2, 4] y) {
  sum = Add(x, skip)
  y = LayerNormalization(sum, scale)
  %s
}
"""


def overflows(findings):
    return [finding for finding in findings if "sums in float16" in finding.message]


@pytest.mark.parametrize("target", ["cuda@1.23", "portable"])
def test_a_hint_leaves_the_model_alone(target):
    model = onnx.parser.parse_model(RESIDUAL_NORM % "")
    result = onnxfix.repair(model, target=target, verify=False)
    assert result.ok and not result.changed and not result.fixed
    (hint,) = overflows(result.remaining)
    assert not hint.reason
    assert onnxfix.check(model, target=target).ok


def test_a_hint_ends_with_its_fault():
    result = onnxfix.repair(onnx.parser.parse_model(RESIDUAL_NORM % ""), target="cuda@1.27", verify=False)
    assert not overflows(result.remaining)


def test_a_hint_outlasts_the_repair_of_another_node():
    model = onnx.parser.parse_model((RESIDUAL_NORM % "z = Tan(y)").replace("] y)", "] z)"))
    result = onnxfix.repair(model, target="cuda@1.17", verify=False)
    assert result.ok and result.changed
    assert overflows(result.remaining) and not overflows(result.fixed)


@pytest.mark.parametrize(("sizes", "is_hinted"), [("n, 4", True), ("n, 4, 1, 1", False), ("8, 4", False)])
def test_only_a_table_of_any_length_is_warned_of_many_rows(sizes, is_hinted):
    text = f"(float[{sizes}] x) => (y) <float[4] p> {{ f = Flatten(x) y = BatchNormalization(f, p, p, p, p) }}"
    result = onnxfix.check(Example(14, text).model(), target="cuda@1.32")
    assert result.ok and any("65,535 rows" in finding.message for finding in result.remaining) == is_hinted
