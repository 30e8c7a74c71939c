"""What the fixtures cannot show: files, several faults at once, and models that must be left alone."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.helpers import FIXTURES, OLD, assert_same, ops, parse, random_feeds, refusal, repaired, run


def repair(model, target="cpu@1.32", **options):
    return onnxfix.repair(model, target=target, verify=False, **options)


def reported(name):
    return onnx.load(FIXTURES / "cases" / f"{name}.onnx")


def test_every_fault_is_reported_at_once():
    model = parse("""g (float16[n, 4] x) => (float16[n, 4] y, float[4] missing) <float[1, 4] wide> {
        [layer] wide = Cast <to = 1> (x)
        [layer] y = Mul (x, wide)
        t = Unsqueeze <axes = [0]> (x)
        u = Neg (lost)
    }""")
    kinds = {finding.kind for finding in onnxfix.check(model, target="cpu@1.32").remaining}
    assert kinds == {"names", "element-type", "stale-shape", "wrong-opset", "damaged"}


def test_a_stale_cast_is_corrected_and_not_compensated():
    model = repaired(reported("fp16_stale_cast"), "cpu@1.32")
    (cast,) = (node for node in model.graph.node if node.op_type == "Cast")
    assert cast.attribute[0].i == onnx.TensorProto.FLOAT16


def test_an_output_keeps_its_declared_type_and_its_readers_their_precision():
    model = parse("g (float[4] x) => (float16[4] y, float[4] z) { y = Exp (x) z = Neg (y) }")
    feeds = random_feeds(model)
    exact = np.exp(feeds["x"])
    assert_same(run(repaired(model, "cpu@1.32"), feeds), [exact.astype(np.float16), -exact])


def test_an_output_of_another_kind_is_declared_anew_only_on_request():
    model = parse("g (float[2, 4] x) => (float[1, 4] y) { y = ArgMax (x) }")
    assert "--allow-lossy" in refusal(model, "cpu@1.32")
    (output,) = repaired(model, "cpu@1.32", allow_lossy=True).graph.output
    assert output.type.tensor_type.elem_type == onnx.TensorProto.INT64


@pytest.mark.parametrize(("batch", "expected"), [("batch", "batch"), ("-1", "")])
def test_an_output_follows_an_input_that_was_made_dynamic(batch, expected):
    (output,) = repaired(
        parse(f"g (float[{batch}, 3] x) => (float[1, 3] y) {{ y = Neg (x) }}"), "cpu@1.32"
    ).graph.output
    first, second = output.type.tensor_type.shape.dim
    assert (first.HasField("dim_value"), first.dim_param, second.dim_value) == (False, expected, 3)


def test_a_guess_that_was_not_allowed_is_not_written(tmp_path):
    model = parse("g (float[4] x) => (float[4] y) { [a] t = Sin (x) [a] t = Abs (x) y = Neg (t) }")
    result = repair(model)
    assert result.changed
    assert "a value is defined twice" in refusal(result.save(tmp_path / "m.onnx"), "cpu@1.32")
    feeds = random_feeds(model)
    assert_same(run(repaired(model, "cpu@1.32", allow_lossy=True), feeds), [-np.abs(feeds["x"])])


def test_an_opset_that_was_only_guessed_is_not_written(tmp_path):
    model = parse("<ir_version: 8> g (float[2, 3, 4] x) => (float[2, 3, 4] y) { [a] t = Softmax (x) [a] y = Neg (t) }")
    result = repair(model)
    assert result.changed
    assert "Softmax changed its meaning" in refusal(result.save(tmp_path / "m.onnx"), "cpu@1.32")


def test_a_loop_body_that_redefines_its_input_returns_the_new_value():
    model = parse("""g (float[4] x) => (float[4] y) <int64 count = {3}> {
        y = Loop (count, "", x) <body = b (int64 i, bool go, float[4] v) => (bool go, float[4] v) { v = Add (v, v) }>
    }""")
    feeds = random_feeds(model)
    assert_same(run(repaired(model, "cpu@1.32"), feeds), [8 * feeds["x"]])


def test_a_rewrite_does_not_let_a_subgraph_capture_an_outer_name():
    model = parse("""g (float[4] x) => (float[4] y) <int64 count = {2}> {
        copy = MemcpyToHost (x)
        y = Loop (count, "", x) <body = b (int64 i, bool go, float[4] x) => (bool go, float[4] w) { w = Add (x, copy) }>
    }""")
    feeds = random_feeds(model)
    assert_same(run(repaired(model, "cuda@1.32"), feeds), [3 * feeds["x"]])


def test_a_long_reversed_chain_is_sorted():
    model = parse("g (float[4] v0) => (float[4] v3000) {}")
    model.graph.node.extend(onnx.helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(3000)))
    onnx.checker.check_model(repaired(model, "onnx"))


def saved_externally(model, path):
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, location="weights")
    return path


def test_shapes_in_external_data_move_into_the_model(tmp_path):
    model = parse("g (float[2, 2] x) => (float[4] y) <int64[1] shape = {4}> { y = Reshape (x, shape) }")
    path, feeds = saved_externally(model, tmp_path / "m.onnx"), random_feeds(model)
    with pytest.raises(Exception, match="Cannot parse data from external tensors"):
        run(path, feeds)

    result = repair(path)

    assert [finding.fix.passes for finding in result.fixed] == [("inline-shape-tensors",)]
    assert_same(run(result.save(tmp_path / "repaired.onnx"), feeds), [feeds["x"].ravel()])


def test_other_small_tensors_may_stay_in_external_data(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) <int64[2] order = {1, 0}> { y = Gather (x, order) }")
    assert not repair(saved_externally(model, tmp_path / "m.onnx")).changed


@pytest.mark.parametrize("target", ["portable", "onnx"])
def test_phantom_inputs_of_a_really_saved_model(target, release, tmp_path):
    text = """g (float[2] x, float[2] w, float[2] v) => (float[2] y) <float[2] w = {1, 2}, float[2] v = {3, 4}> {
        k = Neg (w) t = Add (x, k) y = Mul (t, v)
    }"""
    original = parse(text, opset=9, ir_version=3)
    onnx.save(original, tmp_path / "m.onnx")
    release(OLD).place(tmp_path / "m.onnx", "cpu", save_as=tmp_path / "saved.onnx")

    result = repair(onnx.load(tmp_path / "saved.onnx"), target)

    assert result.ok
    assert any("w" in finding.where for finding in result.fixed if finding.kind == "phantom-input")
    feeds = random_feeds(original)
    assert_same(run(result.model, feeds), run(original, feeds))
    if target == "onnx":
        onnx.checker.check_model(result.model, full_check=True)


def test_an_initializer_among_the_inputs_is_only_a_hint():
    result = repair(parse("g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add (x, w) }"))
    (hint,) = result.remaining
    assert result.ok and not result.changed
    assert "--freeze-initializers" in hint.reason


def test_an_input_without_a_type_is_named():
    model = parse("g (float[4] x) => (float[4] y) { y = Neg (x) }")
    model.graph.input[0].ClearField("type")
    assert [finding.where for finding in repair(model).remaining if finding.kind == "damaged"] == [("x",)]


HEALTHY = {
    "unsorted main graph": "g (float[4] x) => (float[4] y) { y = Neg (t) t = Abs (x) }",
    "unused input": "g (float[4] x, float[4] spare) => (float[4] y) { y = Neg (x) }",
    "true fixed size": """g (float[n, 6] x) => (float[n, 2, 3] y) <int64[3] shape = {0, 2, -1}> {
        y = Reshape (x, shape)
    }""",
    "sliding window": """g (float[b, 5] cache, float[b, s] update) => (float[b, 5] y)
        <int64[1] one = {1}, int64[1] end = {99999}> {
        shape = Shape (update) n = Gather (shape, one) rest = Slice (cache, n, end, one)
        y = Concat <axis = 1> (update, rest)
    }""",
    "branch named like its If": """g (bool c, float[4] x) => (float[4] y) {
        y = If (c) <then_branch = a () => (float[4] y) { y = Abs (x) },
                    else_branch = b () => (float[4] y) { y = Neg (x) }>
    }""",
    "padded Relu before MaxPool": """g (float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y)
        <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
        t = Relu (x) u = Pad (t, pads) y = MaxPool <kernel_shape = [3, 3], pads = [0, 0, 0, 0]> (u)
    }""",
    "columns stay the channels": """g (float[6, 1] x) => (float[3, 2, 2] y)
        <float[1, 2] w = {1, 2}, float[2] k = {1, 2}, int64[3] shape = {3, 2, 2}> {
        m = MatMul (x, w) r = Reshape (m, shape) t = Transpose <perm = [0, 2, 1]> (r)
        y = BatchNormalization (t, k, k, k, k)
    }""",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_model_that_works_is_left_alone(name):
    model = parse(HEALTHY[name])
    feeds = random_feeds(model)
    assert_same(run(model, feeds, optimize=True), run(model, feeds))
    result = repair(model, "cpu@1.16+")
    assert result.ok and not result.changed


@pytest.mark.parametrize(
    ("name", "affected"),
    [
        ("pad_averagepool_fusion", [20]),
        ("matmul_batchnorm_rank3", [17, 18, 19, 20]),
        ("fp16_layernorm_fusion", [23, 24, 25, 26, 27]),
    ],
)
def test_a_pattern_is_respelled_only_for_the_releases_that_break_it(name, affected):
    model = reported(name)
    assert [minor for minor in range(16, 33) if repair(model, f"cpu@1.{minor}").changed] == affected


def test_a_normalization_keeps_its_power_so_that_it_is_still_fused():
    assert ops(repaired(reported("fp16_layernorm_fusion"), "cpu@1.23"))["Pow"] == 2
