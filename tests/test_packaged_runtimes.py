"""OpenCV, OpenVINO and QNN: repairs by the shipped profiles, and in the real runtimes with the manual's own lines."""

import re

import numpy as np
import pytest

import onnxfix
from onnxfix.legality import RUNTIMES, Target
from onnxfix.runtimes import Unavailable, mats, outputs_of
from onnxfix.runtimes.script import ScriptRunner
from tests.helpers import FIXTURES, assert_same, ops, parse, random_feeds, run, saved, with_weights

ANTIALIASED = """g (float[1, 2, 8, 8] x) => (float[1, 2, 3, 3] y) <int64[4] sizes = {1, 2, 3, 3}> {
    y = Resize<mode = "linear", antialias = 1>(x, "", "", sizes) }"""

# The head of YOLOv8, as its exporter writes it: anchors from the sizes, DFL by Softmax and Conv, and boxes by Slices.
DETECTOR = """g (float[batch, 3, 16, 16] images) => (float[batch, 6, 64] output0)
    <int64[2] halves = {4, 4}, float[4] scales = {1, 1, 2, 2}, int64[2] parts = {16, 2}, int64 zero = {0},
     int64[1] first = {0}, int64[1] second = {1}, int64[1] two = {2}, int64[2] flat = {18, -1},
     int64[3] bins = {4, 4, -1}, int64[2] sides = {4, -1}, float divisor = {2}> {
    c = Conv<kernel_shape = [3, 3], strides = [4, 4], pads = [1, 1, 1, 1]>(images, stem)
    gate = Sigmoid(c)  silu = Mul(c, gate)
    a, b = Split<axis = 1>(silu, halves)
    pooled = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2], ceil_mode = 0, dilations = [1, 1]>(b)
    joined = Concat<axis = 1>(a, pooled)
    up = Resize<mode = "nearest", coordinate_transformation_mode = "asymmetric",
                nearest_mode = "floor">(joined, "", scales)
    h = Conv<kernel_shape = [1, 1]>(up, head)
    shape = Shape(h)  size = Gather(shape, zero)  n = Unsqueeze(size, first)
    to_flat = Concat<axis = 0>(n, flat)  rows = Reshape(h, to_flat)
    box, classes = Split<axis = 1>(rows, parts)
    to_bins = Concat<axis = 0>(n, bins)  binned = Reshape(box, to_bins)
    turned = Transpose<perm = [0, 2, 1, 3]>(binned)  weights = Softmax<axis = 1>(turned)
    expected = Conv<kernel_shape = [1, 1]>(weights, dfl)
    to_sides = Concat<axis = 0>(n, sides)  distances = Reshape(expected, to_sides)
    box_shape = Shape(distances)  four = Gather(box_shape, second)  middle = Div(four, two)
    near = Slice(distances, first, middle, second)  far = Slice(distances, middle, four, second)
    low = Sub(anchors, near)  high = Add(anchors, far)
    total = Add(low, high)  centre = Div(total, divisor)  extent = Sub(high, low)
    boxes = Concat<axis = 1>(centre, extent)  scaled = Mul(boxes, strides)
    scores = Sigmoid(classes)
    output0 = Concat<axis = 1>(scaled, scores) }"""


def detector():
    def drawn(*shape):
        return np.random.default_rng(shape).standard_normal(shape, np.float32) / 3

    weights = {"stem": drawn(8, 3, 3, 3), "head": drawn(18, 8, 1, 1), "anchors": drawn(1, 2, 64)}
    dfl = np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1)
    return with_weights(parse(DETECTOR), **weights, dfl=dfl, strides=np.linspace(1, 2, 64, dtype=np.float32)[None])


def as_the_manual_says(pool, target, result, feeds, tmp_path):
    """The outputs of the saved result, loaded by the lines on the runtime's page."""
    ((name, version),) = Target.parse(target).named
    page = (FIXTURES.parent / "docs" / f"{name}.md").read_text(encoding="utf-8")
    (script := tmp_path / "manual.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    runner = ScriptRunner(RUNTIMES[name], pool, script, RUNTIMES[name].environment(pool, version))
    return outputs_of(runner.run(result.save(tmp_path / "out.onnx"), [feeds])[0])


def require_runtime(pool, target):
    ((name, version),) = Target.parse(target).named
    try:
        RUNTIMES[name].start(pool, version)
    except Unavailable as obstacle:
        pytest.skip(f"{target} cannot run here: {obstacle}")


def proved(pool, model, target, **options):
    require_runtime(pool, target)
    result = onnxfix.repair(model, target, **options)
    assert result.ok and not result.verification.untried, [(f.message, f.error, f.reason) for f in result.remaining]
    return result


def test_opencv_5_keeps_its_own_antialiasing():
    assert not onnxfix.repair(parse(ANTIALIASED, 19), "opencv", verify=False).changed


@pytest.mark.parametrize("target", ["opencv@4.14", "opencv@4.6", "openvino", "openvino@2024.6", "qnn"])
def test_the_profiles_know_that_antialias_is_not_taken(target):
    model = parse(ANTIALIASED, 19)
    assert not onnxfix.check(model, target, prove=False).ok
    result = onnxfix.repair(model, target, verify=False)
    assert result.ok and "Resize" not in ops(result.model)
    assert_same(run(result.model, feeds := random_feeds(model)), run(model, feeds))


def test_qnn_loses_the_copies_that_a_cuda_session_saved():
    model = parse("g (float[3] x) => (float[3] y) { a = Relu(x)  b = MemcpyToHost(a)  y = Tanh(b) }")
    result = onnxfix.repair(model, "qnn", verify=False)
    assert result.ok and set(ops(result.model)) == {"Relu", "Tanh"}


def test_qnn_asks_for_fixed_sizes():
    report = onnxfix.check(parse("g (float[batch, 4] x) => (float[batch, 4] y) { y = Relu(x) }"), "qnn")
    assert "--freeze-shape batch=N" in report.remaining[0].reason


@pytest.mark.releases
@pytest.mark.parametrize("target", ["opencv@4.6", "opencv@4.14", "opencv"])
def test_a_detector_runs_in_opencv(pool, target, tmp_path):
    model = detector()
    result = proved(pool, model, target, freeze_shapes={"batch": 1})
    feeds = {"images": np.random.default_rng(0).random((1, 3, 16, 16), np.float32)}
    (got,), (want,) = as_the_manual_says(pool, target, result, feeds, tmp_path), run(model, feeds)
    assert_same([mats.like(got, want)], [want], 1e-4)


@pytest.mark.releases
def test_opencv_4_gets_its_shapes_restated_and_its_constants_copied(pool):
    model = parse("""g (int64[3] at, float[2, 3, 4] x) => (float[2, 3, 5] y, float[2, 3, 5] z) {
        rows = Gather(table, at)  sum = Add(x, rows)  y = Concat<axis = 2>(sum, one)  z = Concat<axis = 2>(x, one) }""")
    model = with_weights(model, table=np.eye(8, 4, dtype=np.float32), one=np.ones((2, 3, 1), np.float32))
    result = proved(pool, model, "opencv@4.14")
    assert {name for one in result.fixed for name in one.fix.passes} == {"restate-shapes", "copy-shared-constants"}


@pytest.mark.releases
@pytest.mark.parametrize(
    ("outputs", "nodes"),
    [
        ("float[1, 2] y", "row = Gather(x, zero)  y = Slice(row, zero, two, one)"),
        ("float[3, 3] y", "sum = Add(x, w)  y = MatMul(sum, w)"),
        ("float y", "top = ReduceMax(x)  y = Squeeze(top)"),
        (
            "float[3] y",
            """tops = ReduceMax<axes = [0]>(x)  flat = Squeeze(tops)  s = Sigmoid(flat)  a = Slice(s, zero, two)
            sum = Add(a, half)  b = Slice(s, two, three)  y = Concat<axis = 0>(sum, b)""",
        ),
        (
            "float[3, 3] y",
            """mean = ReduceMean(x)  c = GreaterOrEqual(mean, half)  y = If<then_branch = t () => (float[3, 3] a) {
            a = Tanh(x) }, else_branch = e () => (float[3, 3] b) { b = Sigmoid(x) }>(c)""",
        ),
    ],
    ids=["an index is a bound too", "a summand is a weight too", "a scalar", "vectors", "a condition with two axes"],
)
def test_opencv_4_gets_a_form_that_it_computes(pool, outputs, nodes, tmp_path):
    stored = {name: np.array([at]) for at, name in enumerate(["zero", "one", "two", "three"])}
    stored |= {"half": np.array(0.5, np.float32), "w": np.arange(9, dtype=np.float32).reshape(3, 3)}
    model = parse(f"g (float[3, 3] x) => ({outputs}) {{ {nodes} }}", 13)
    model = with_weights(model, **{name: stored[name] for name in stored.keys() & re.findall(r"\w+", nodes)})
    result, feeds = proved(pool, model, "opencv@4.14"), random_feeds(model)
    (got,), (want,) = as_the_manual_says(pool, "opencv@4.14", result, feeds, tmp_path), run(model, feeds)
    assert result.changed
    assert_same([mats.like(got, want)], [want], 1e-4)


@pytest.mark.releases
def test_opencv_4_6_gets_a_relu6(pool, tmp_path):
    model = parse("""g (float[1, 3, 4, 4] x) => (float[1, 3, 4, 4] y) <float low = {0}, float high = {6}> {
        h = Mul(x, high)  y = Clip(h, low, high) }""")
    result, feeds = proved(pool, model, "opencv@4.6"), random_feeds(model)
    (got,), (want,) = as_the_manual_says(pool, "opencv@4.6", result, feeds, tmp_path), run(model, feeds)
    assert_same([mats.like(got, want)], [want], 1e-6)


@pytest.mark.releases
def test_another_opset_does_not_count_as_the_cure_for_an_if(pool):
    require_runtime(pool, "openvino@2024.6")
    model = parse(
        """g (float[n] x, bool[1, 1] c) => (float[n] y) { y = If<then_branch = t () => (float[n] a) { a = Tanh(x) },
        else_branch = e () => (float[n] b) { b = Sigmoid(x) }>(c) }""",
        13,
    )
    result = onnxfix.repair(model, "openvino@2024.6")
    assert result.exit_code == 1 and not result.fixed
    assert "the same fixed shapes" in result.remaining[0].reason


@pytest.mark.releases
def test_openvino_ignores_an_attribute_in_silence(pool, tmp_path):
    model = parse(ANTIALIASED, 19)
    result, feeds = proved(pool, model, "openvino"), random_feeds(model)
    assert result.fixed[0].effect == "wrong"
    assert_same(as_the_manual_says(pool, "openvino", result, feeds, tmp_path), run(model, feeds), 1e-4)
    assert not list(RUNTIMES["openvino"].environment(pool, "2026.5.1").python.parent.parent.rglob("*_telemetry-*"))


@pytest.mark.releases
def test_openvino_gets_an_empty_output_that_is_no_constant(pool, tmp_path):
    model = parse("g (float[2] x) => (float[2] y, float[0, 3] z) { y = Relu(x)  z = Identity(nothing) }")
    result = proved(pool, with_weights(model, nothing=np.empty((0, 3), np.float32)), "openvino")
    assert as_the_manual_says(pool, "openvino", result, {"x": np.ones(2, np.float32)}, tmp_path)[1].shape == (0, 3)


@pytest.mark.releases
def test_a_lone_quantizer_owes_the_user_its_exact_codes(pool, tmp_path):
    model = parse("g (float[6] x) => (uint8[6] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }")
    feeds = {"x": np.array([0, 2, -3, -2.5, 1.34, 0.5], np.float32)}
    proved(pool, model, "openvino")  # generated inputs have no ties
    result = onnxfix.repair(model, "openvino", inputs=feeds, time_limit=2)
    codes = as_the_manual_says(pool, "openvino", result, feeds, tmp_path)[0].tolist()
    assert result.ok == (codes == [153, 255, 0, 26, 221, 179])


@pytest.mark.releases
def test_qnn_takes_the_whole_graph_and_is_not_called_an_npu(pool, tmp_path):
    model = parse("""g (float[1, 4, 4] x) => (float[1, 4, 4] y)
        <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        scaled = Div(x, root)  erf = Erf(scaled)  sum = Add(erf, one)  p = Mul(x, sum)  gelu = Mul(p, half)
        lower = Trilu<upper = 0>(gelu)  y = Tanh(lower) }""")
    result, feeds = proved(pool, model, "qnn"), random_feeds(model)
    assert ops(result.model)["Gelu"] == 1 and "Trilu" not in ops(result.model)
    assert "in 1 partition" in result.verification.summary and "Qualcomm's emulation" in result.verification.worth
    assert_same(as_the_manual_says(pool, "qnn", result, feeds, tmp_path), run(model, feeds), 1e-2)


@pytest.mark.releases
@pytest.mark.parametrize(
    "text",
    [
        "g (uint8[4, 8] x) => (float[4, 8] y) { y = Cast<to = 1>(x) }",
        "g (float[4, 8] x) => (float[4, 8] y) { y = Erf(x) }",
        "g (float[1, 3, 4, 2] x) => (float[1, 3, 4, 2] y) { y = DFT<axis = 2>(x) }",
    ],
    ids=["image", "erf", "product between reshapes"],
)
def test_qnn_gets_a_form_that_it_computes(pool, text, tmp_path):
    model = parse(text, 17)
    result, feeds = proved(pool, model, "qnn"), random_feeds(model)
    assert result.changed
    assert_same(as_the_manual_says(pool, "qnn", result, feeds, tmp_path), run(model, feeds), 1e-2)


@pytest.mark.releases
def test_qnn_gives_up_its_gelu_where_the_model_magnifies_that_kernels_error(pool, tmp_path):
    model = parse(
        """g (float[2, 64] x) => (float[1, 64] y) <int64[1] zero = {0}, int64[1] one = {1}> {
        gelu = Gelu(x)  y = Slice(gelu, zero, one) }""",
        20,
    )
    feeds = {"x": np.float32([np.linspace(-2.4, -2.05, 64), np.linspace(0, 4, 64)])}
    result = proved(pool, model, "qnn", inputs=feeds)
    assert "Gelu" not in ops(result.model) and "computes Gelu wrongly" in result.fixed[0].message
    assert_same(as_the_manual_says(pool, "qnn", result, feeds, tmp_path), run(model, feeds), 2e-2)


@pytest.mark.releases
def test_qnn_is_not_waited_for_once_float16_has_spoiled_the_result(pool):
    require_runtime(pool, "qnn")
    model = parse("""g (float[4, 8] x) => (float[4, 8] y) <float k = {1000}> {
        lower = Trilu<upper = 0>(x)  a = Mul(lower, k)  y = Mul(a, k) }""")
    result = onnxfix.repair(model, "qnn")
    assert result.exit_code == 1 and "float16 ends at" in result.remaining[0].message
    assert [claim.kind for claim in result.verification.claims if claim.kind.endswith("-qnn")] == ["placed-qnn"]


@pytest.mark.releases
def test_a_length_from_the_data_is_refused_before_any_search(pool):
    require_runtime(pool, "opencv@4.14")
    model = parse("""g (float[4] x) => (float[n] y) <float zero = {0}, float one = {1}> {
        e = Exp(x)  total = ReduceSum<keepdims = 0>(e)  steps = Range(zero, total, one)  y = Atanh(steps) }""")
    result = onnxfix.repair(model, "opencv@4.14")
    assert result.exit_code == 1 and not result.changed
    assert [one.where for one in result.remaining if "the data decides the length" in one.message] == [("steps",)]


@pytest.mark.parametrize(
    ("got", "want", "is_alike"),
    [
        (np.ones((2, 1), np.float32), np.ones(2, np.int64), True),
        (np.full((2, 1), 0.5, np.float32), np.zeros(2, np.int64), False),
        (np.ones((3, 2), np.float32), np.ones((2, 3), np.float32), False),
    ],
)
def test_a_mat_gains_the_type_and_shape_only_if_no_element_changes(got, want, is_alike):
    conformed = mats.like(got.view(mats.Mat), want)
    assert ((conformed.dtype, conformed.shape) == (want.dtype, want.shape)) == is_alike


def test_sizes_are_advised_before_a_cut(cli, tmp_path):
    model = parse(
        """g (float[n, 2, 2] x) => (int32[n, 2, 2] y) { r = Relu(x)  s = Sigmoid(r)  y = BitCast<to = 6>(s) }""", 26
    )
    path = saved(model, tmp_path / "in.onnx")
    repair = ["repair", path, tmp_path / "out.onnx", "-t", "qnn", "--no-verify"]
    open_line, fixed_line = (cli(*repair, *flags).out.splitlines()[-1] for flags in ([], ["--freeze-shape=n=1"]))
    assert "--freeze-shape n=N, with your sizes in place of N" in open_line and "--outputs" not in open_line
    assert "--outputs s. That ends the model early" in fixed_line
    assert "It now ends at s." in cli(*repair, "--freeze-shape=n=1", "--outputs=s").out
