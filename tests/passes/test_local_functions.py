"""Local functions and subgraphs, through repairs and opset moves."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.helpers import OLD, assert_same, ops, opset, parse, random_feeds, repaired, run


def with_functions(graph, *functions, at=18, ir_version=8):
    header = f'<domain: "local", opset_import: ["": {at}, "local": 1]>\n'
    bodies = "\n".join(text if text.startswith("<") else header + text for text in functions)
    return parse(f"g {graph}\n{bodies}", opset=at, ir_version=ir_version, local=1)


def assert_repairs(model, target, **given):
    result = repaired(model, target)
    onnx.checker.check_model(result, full_check=True)
    feeds = random_feeds(model, **given)
    assert_same(run(result, feeds), run(model, feeds))
    assert repaired(result, target) == result
    return result


def functions(model):
    return sorted(function.name + function.overload for function in model.functions)


DOUBLE = "Double (x) => (y) { y = Add (x, x) }"
MEAN = "Mean (x) => (y) { axes = Constant <value_ints = [1]> ()  y = ReduceMean (x, axes) }"


def test_only_the_calls_that_need_a_change_are_inlined():
    model = with_functions(
        "(float[n, 3] x) => (float[n, 1] y) { a = local.Double (x)  y = local.Mean (a) }", DOUBLE, MEAN
    )
    result = assert_repairs(model, "onnx@13")
    assert functions(result) == ["Double"]
    assert [entry.version for entry in result.functions[0].opset_import if not entry.domain] == [13]


def test_nested_calls():
    model = with_functions(
        "(float[n, 3] x) => (float[n, 1] y, float[n, 3] z) { y = local.Outer (x)  z = local.Twice (x) }",
        "Outer (x) => (y) { a = local.Double (x)  y = local.Mean (a) }",
        "Twice (x) => (y) { a = local.Double (x)  y = local.Double (a) }",
        DOUBLE,
        MEAN,
    )
    assert functions(assert_repairs(model, "onnx@11")) == ["Double", "Twice"]


def test_attribute_references_and_defaults():
    model = with_functions(
        """(float[n, 3, 4] x) => (float[n, 3, 4] a, float[n, 3, 4] b, float[n, 3, 4] c, float[n, 3, 4] d) {
            a = local.Outer <along = 1> (x)
            b = local.Outer <along = 2> (x)
            c = local.Outer (x)
            d = local.Inner (x) }""",
        "Outer <along: int = 0> (x) => (y) { y = local.Inner <axis: int = @along> (x) }",
        "Inner <axis> (x) => (y) { y = Softmax <axis: int = @axis> (x) }",
    )
    assert ops(assert_repairs(model, "onnx@11"))["Transpose"] == 4


def test_a_reference_to_an_attribute_that_the_opset_lacks():
    model = with_functions(
        "(float[n, 3] x) => (int64[2] y) { y = local.Sizes (x) }",
        "Sizes <first> (x) => (y) { y = Shape <start: int = @first> (x) }",
    )
    assert functions(assert_repairs(model, "onnx@13")) == []


def test_omitted_inputs():
    model = with_functions(
        """(float[n, 4] x, float high) => (float[n, 4] a, float[n, 4] b, float[n, 1] c) {
            a, unused = local.Both (x, , high)
            b, c = local.Both (x) }""",
        "Both (x, low, high) => (clipped, mean) { clipped = Clip (x, low, high)  mean = local.Mean (x) }",
        MEAN,
    )
    assert_repairs(model, "onnx@13")


def test_a_node_that_no_output_needs_is_repaired_too():
    model = with_functions(
        "(float[n] x) => (float[n] y) { y = local.Wasteful (x) }",
        "Wasteful (x) => (y) { y = Relu (x)  unused = Mish (x) }",
    )
    assert "Mish" not in ops(assert_repairs(model, "onnx@17"))


def test_a_function_that_returns_its_input():
    model = with_functions(
        "(float[n, 3] x) => (float[n, 3] a, float[n, 1] b) { a, b = local.Also (x) }",
        "Also (x) => (x, y) { y = local.Mean (x) }",
        MEAN,
    )
    result, feeds = repaired(model, "onnx@13"), random_feeds(model)
    assert_same(run(result, feeds), [feeds["x"], feeds["x"].mean(1, keepdims=True)])


def test_overloads():
    header = '<domain: "local", overload: "{}", opset_import: ["": 18]>\n'
    model = with_functions(
        "(float[n] x) => (float[n] y) { a = local.Act:plain (x)  y = local.Act:smooth (a) }",
        header.format("plain") + "Act (x) => (y) { y = Neg (x) }",
        header.format("smooth") + "Act (x) => (y) { y = Mish (x) }",
        ir_version=10,
    )
    assert functions(assert_repairs(model, "onnx@17")) == ["Actplain"]


def test_a_function_of_another_opset_keeps_the_meaning_that_the_runtime_gave_it():
    model = with_functions(
        "(float[n, 3, 2] x) => (float[n, 3, 2] y) { y = local.Weights (x) }",
        '<domain: "local", opset_import: ["": 11]>\nWeights (x) => (y) { y = Softmax <axis = 1> (x) }',
    )
    assert repaired(model, "cpu@1.17") == model
    feeds = random_feeds(model)
    assert_same(run(repaired(model, "onnx@11", allow_lossy=True), feeds), run(model, feeds))


def test_a_function_of_a_newer_opset():
    graph, body = "(float[n] x) => (float[n] y)", "{ y = Gelu (x) }"
    model = with_functions(
        graph + "{ y = local.Act (x) }", '<domain: "local", opset_import: ["": 20]>\nAct (x) => (y)' + body, at=13
    )
    feeds = random_feeds(model)
    assert_same(run(repaired(model, "cpu@1.16"), feeds), run(parse(f"g {graph} {body}", opset=20), feeds))


def test_a_call_for_an_output_that_its_function_lacks():
    model = with_functions("(float[n] x) => (float[n] z) { y, z = local.Double (x) }", DOUBLE)
    result = onnxfix.repair(model)
    assert result.exit_code == 1 and not result.changed and result.verification.verdict == "unverified"
    assert [finding.reason for finding in result.remaining] == ["Double has 1 inputs and 1 outputs"]


def test_calls_in_branches_and_branches_in_functions():
    model = with_functions(
        """(float[n, 3] x, bool c) => (float[n, ?] y) {
            y = If (c) <then_branch = t () => (float[n, ?] a) { a = local.Choose (x, c) },
                        else_branch = e () => (float[n, 3] b) { b = local.Double (x) }> }""",
        """Choose (x, c) => (y) {
            y = If (c) <then_branch = t () => (a) { a = local.Mean (x) },
                        else_branch = e () => (b) { b = local.Double (x) }> }""",
        DOUBLE,
        MEAN,
    )
    for taken in (True, False):
        assert functions(assert_repairs(model, "onnx@13", c=taken)) == ["Double"]


SCATTERS = {
    "function": "{ y = local.Put (x, at, row) }",
    "loop": """<int64 trips = {2}> {
        y = Loop (trips, , x) <body = b (int64 i, bool go, float[4, 3] before) => (bool on, float[4, 3] after) {
            on = Identity (go)
            doubled = local.Double (before)
            after = ScatterND (doubled, at, row) }> }""",
    "function-in-scan": """{
        y = Scan (x, row) <num_scan_inputs = 1, body = b (float[4, 3] before, float[3] item) => (float[4, 3] after) {
            shifted = Add (before, item)
            after = local.Put (shifted, at, row) }> }""",
}


@pytest.mark.parametrize("where", SCATTERS)
def test_scatter_stays_on_the_gpu_wherever_it_is(where, release, tmp_path):
    model = with_functions(
        "(float[4, 3] x, int64[k, 1] at, float[k, 3] row) => (float[4, 3] y)" + SCATTERS[where],
        "Put (x, at, row) => (y) { y = ScatterND (x, at, row) }",
        DOUBLE,
    )
    assert not onnxfix.check(model, target="cuda@1.17").ok
    result = assert_repairs(model, "cuda@1.17", at=[[3], [0]])
    assert opset(result) == 15
    onnx.save(result, tmp_path / "model.onnx")
    assert release(OLD).place(tmp_path / "model.onnx", "cuda").stranded == {}


def test_a_corrected_declaration_in_a_functions_subgraph_is_written():
    function = """<domain: "local", opset_import: ["": 17]>
    Pick (x, c) => (y) {
      y = If (c) <then_branch = a () => (float[n] p) <float16[n] t> { t = Neg (x) p = Abs (t) },
                  else_branch = b () => (float[n] q) { q = Relu (x) }>
    }"""
    model = with_functions("(float[n] x, bool c) => (float[n] y) { y = local.Pick (x, c) }", function)
    x = np.array([-1, 2], "f4")
    assert_same(run(repaired(model, "cpu"), {"x": x, "c": np.array(True)}), [np.abs(x)])
