"""Widening keeps every value, narrowing asks first, and no needless Casts are left."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from ml_dtypes import bfloat16
from onnx.reference import ReferenceEvaluator

import onnxfix
from onnxfix.passes.precision.type_ranges import FLOATS, INTEGERS, holds
from tests.helpers import OLD, assert_same, ops, parse, random_feeds, refusal, repaired, run
from tests.passes.single_nodes import single_node, with_outputs_like

OLD_TARGET = ["cpu@1.17", "cuda@1.17"]


def extremes(dtype):
    info = np.iinfo(dtype)
    return np.array([info.min, info.min + 1, 1, 3, info.max // 2 + 1, info.max - 1, info.max], dtype)


@pytest.fixture
def on_old_release(release, tmp_path):
    """The outputs of the repaired model, which must lie wholly on CUDA."""

    def outputs(model, feeds, **options):
        onnx.save(repaired(model, OLD_TARGET, **options), path := tmp_path / "repaired.onnx")
        assert release(OLD).place(path, "cuda").stranded == {}
        return release(OLD).run(path, [feeds])[0]

    return outputs


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("wide", "narrow"), list(itertools.product((*INTEGERS, *FLOATS), INTEGERS))[::3], ids=str)
def test_holds_agrees_with_numpy(wide, narrow):
    values = extremes(narrow.numpy())
    converted = values.astype(wide.numpy()).tolist()
    assert holds(wide, narrow) == (converted == values.tolist())


def test_the_two_half_types_do_not_hold_each_other():
    assert not holds(ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    assert not holds(ir.DataType.BFLOAT16, ir.DataType.FLOAT16)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16])
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Mod", "Max", "Less", "Equal"])
def test_integers_wrap_as_before(on_old_release, op, dtype):
    a = extremes(dtype)
    model, feeds = single_node(op, [a[:, None], a[a != 0]], fed=(0, 1))
    want = ReferenceEvaluator(model).run(None, feeds)
    assert_same(on_old_release(with_outputs_like(model, want), feeds), want)


def test_integer_division_still_truncates(on_old_release):
    model, feeds = single_node("Div", [np.int8([-7, 7, -128, 127]), np.int8([2, -2, 3, -128])], fed=(0, 1))
    want = [np.int8([-3, -3, -42, 0])]
    assert_same(on_old_release(with_outputs_like(model, want), feeds), want)


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("Relu", [extremes(np.int32)], {}),
        ("Clip", [extremes(np.int32), np.int32(2), np.int32(2**31 - 2)], {}),
        ("ArgMax", [extremes(np.uint16)], {}),
        ("Where", [np.arange(7) % 2 == 0, extremes(np.uint32), np.uint32(5)], {}),
        ("Where", [np.arange(7) % 2 == 0, extremes(np.uint64), np.uint64(5)], {}),
        ("ReduceMax", [extremes(np.uint32)[np.arange(12).reshape(3, 2, 2) * 3 % 7]], {"axes": [1]}),
        ("Tile", [np.array([True, False]), np.int64([2])], {}),
        ("TopK", [extremes(np.uint32), np.int64([3])], {}),
        ("Pad", [extremes(np.int16), np.int64([1, 2]), np.int16(-9)], {}),
        ("OneHot", [np.float32([0, 2]), np.float32(3), np.int16([-4, 9])], {}),
        ("EyeLike", [np.zeros((2, 3), np.int8)], {"dtype": onnx.TensorProto.INT16}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_picking_keeps_every_value(op, operands, attributes):
    model, feeds = single_node(op, operands, outputs=1 + (op == "TopK"), **attributes)
    want = [np.asarray(array) for array in ReferenceEvaluator(model).run(None, feeds)]
    assert_same(run(repaired(with_outputs_like(model, want), "cpu@1.17"), feeds), want)


@pytest.mark.parametrize(("op", "empty"), [("ReduceMax", False), ("ReduceMin", True)])
def test_reducing_no_booleans(op, empty):
    model = parse(f"g (bool[n, 2] x) => (bool[1, 2] y) <int64[1] axes = {{0}}> {{ y = {op} (x, axes) }}", opset=20)
    fixed = repaired(model, "onnx@18")
    for x in (np.zeros((0, 2), bool), np.array([[True, False], [True, True]])):
        want = (np.min if empty else np.max)(x, axis=0, keepdims=True, initial=empty)
        assert_same(run(fixed, {"x": x}), [want])


@pytest.mark.parametrize(
    ("graph", "loss"),
    [
        ("g (double[3] x) => (double[3] y) { y = Erf (x) }", "float32 instead of float64"),
        (
            'g (int64[3] x) => (int64[3] y) { y = Einsum <equation = "i,i->i"> (x, x) }',
            "float64 instead of int64, which is right only below 2^53",
        ),
        ("g (int32[3, 3] x) => (int32[3, 3] y) { y = MatMul (x, x) }", "float64 instead of int32"),
    ],
)
def test_narrowing_needs_the_flag(on_old_release, graph, loss):
    model = parse(graph)
    assert f"needs --allow-lossy: it computes in {loss}" in refusal(model, OLD_TARGET)
    feeds = random_feeds(model)
    assert_same(on_old_release(model, feeds, allow_lossy=True), ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.parametrize("size", [3, "n"])
def test_an_int64_that_was_a_mask_narrows_exactly(size):
    graph = f"g (bool[{size}] mask) => (int64[1] y) {{ wide = Cast <to = 7> (mask)  y = ArgMax (wide) }}"
    fixed = repaired(parse(graph, opset=11), OLD_TARGET)
    assert ops(fixed)["Cast"] == 1
    assert run(fixed, {"mask": np.array([False, True, True])})[0] == [1]


@pytest.mark.parametrize("target", ["cpu@1.32", "cuda@1.17", "portable"])
def test_a_float64_grid_keeps_the_kernel(target):
    model = parse("g (float[1, 2, 4, 4] x, double[1, 3, 3, 2] at) => (float[1, 2, 3, 3] y) { y = GridSample (x, at) }")
    assert ops(repaired(model, target)) == {"Cast": 1, "GridSample": 1}


def in_bfloat16(body):
    """ONNX Runtime's Python API takes no bfloat16, so the model casts at its edges."""
    return parse(f"g (float[n] in) => (float[n] out) {{ x = Cast <to = 16> (in)  {body}  out = Cast <to = 1> (y) }}")


def test_neighbours_share_their_casts():
    model = in_bfloat16("a = Exp (x)  b = Tanh (a)  c = Mul (a, b)  y = Add (c, b)")
    fixed = repaired(model, "cpu@1.17")
    assert ops(fixed)["Cast"] == 4  # the model's own two, and one at each end of the chain
    feeds = random_feeds(model)
    assert_same(run(fixed, feeds), ReferenceEvaluator(model).run(None, feeds), 2e-2)


def test_rounding_stays_in_front_of_a_comparison():
    model = in_bfloat16(
        "a = Add (x, x)  b = Add (a, x)  c = Identity (b)  same = Equal (b, c)  y = Cast <to = 16> (same)"
    )
    x = np.linspace(1, 2, 50).astype(bfloat16).astype(np.float32)
    assert run(repaired(model, "cpu@1.17"), {"in": x})[0].all()


def test_a_chain_of_picks_needs_no_casts_within():
    model = parse("g (bool[n] a, bool[n] b, bool[n] c) => (bool[n] y) { t = Where (a, b, c)  y = Where (c, t, a) }")
    fixed = repaired(model, "cpu@1.17")
    first, second = (node for node in fixed.graph.node if node.op_type == "Where")
    assert second.input[1] == first.output[0]


def saved_in_float16(release, tmp_path):
    model = parse("""
        g (float16[n, 2] x) => (float16[n, 2] y) <float16[2, 2] w = {15360, 14336, 48128, 13312}> {
            a = MatMul (x, w)
            b = Tanh (a)
            wide = Cast <to = 1> (b)
            kept = Softmax (wide)
            c = Cast <to = 10> (kept)
            y = Mul (c, a)
        }""")
    onnx.save(model, tmp_path / "model.onnx")
    release(OLD).place(tmp_path / "model.onnx", "cpu", save_as=tmp_path / "saved.onnx")
    return model, onnx.load(tmp_path / "saved.onnx")


def test_a_float16_model_saved_on_the_cpu(release, tmp_path):
    model, saved = saved_in_float16(release, tmp_path)
    hinted = onnxfix.repair(saved, target="cuda@1.17", verify=False)
    assert hinted.ok
    assert hinted.model == saved
    assert "--allow-lossy" in hinted.remaining[0].reason

    fixed = onnx.shape_inference.infer_shapes(repaired(saved, "cuda@1.17", allow_lossy=True))
    types = {info.name: info.type.tensor_type.elem_type for info in (*fixed.graph.value_info, *fixed.graph.output)}
    in_float32 = [n.op_type for n in fixed.graph.node if types[n.output[0]] == onnx.TensorProto.FLOAT]
    assert in_float32 == ["Cast", "Softmax"]
    feeds = random_feeds(model)
    assert_same(run(fixed, feeds), run(model, feeds))


@pytest.mark.parametrize(("target", "barriers"), [("cpu@1.16", 1), ("cpu@1.17", 0)])
def test_a_wrap_between_neighbours_survives_the_optimizer_of_1_16(target, barriers):
    model = parse("g (int8[n] a) => (int8[n] y) { sum = Add (a, a)  y = Div (sum, a) }")
    fixed = repaired(model, target)
    assert ops(fixed)["Reshape"] == barriers
    assert run(fixed, {"a": np.int8([100, 3])})[0].tolist() == [0, 2]


@pytest.mark.parametrize("target", ["cuda@1.17", "webgpu"])
@pytest.mark.parametrize("dtype", ["uint8", "uint32"])
def test_an_integer_that_was_computed_as_a_float_still_wraps(target, dtype, tmp_path):
    """A float would saturate on a GPU, so not even the optimizer may cast one straight to the narrow type."""
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    body = f"{{ p = MatMulInteger (a, b)  y = Cast <to = {to}> (p) }}"
    graph = f"g (uint8[1, 1] a, int8[1, 2] b) => ({dtype}[1, 2] y) {body}"
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    ort.InferenceSession(repaired(parse(graph), target).SerializeToString(), options, ["CPUExecutionProvider"])
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    (product,) = (node.output[0] for node in nodes if node.op_type == "MatMul")
    assert [node.attribute[0].i for node in nodes if product in node.input] == [onnx.TensorProto.INT32]
