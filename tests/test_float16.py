"""Float16 models are judged here as a GPU rounds them: by ONNX's reference evaluator, which computes in float16."""

import json

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfix
from onnxfix.report.next_step import next_step
from tests.helpers import parse, saved, with_weights

CUDA = {"target": "cuda@1.32", "prove": False}
RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 16)).astype(np.float16)


def model(body, kind="float16", **weights):
    made = parse(f"g ({kind}[n, 16] x) => ({kind}[n, m] y) {{ {body} }}")
    dtype = np.float16 if kind == "float16" else np.float32
    made.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w, dtype), n) for n, w in weights.items())
    return made


def float16_copy(body, **weights):
    """As a converter makes it, with float32 inputs and outputs."""
    inner = body.replace("(x", "(half").replace("y =", "z =")
    copy = model(f"half = Cast<to = 10>(x) {inner} y = Cast<to = 1>(z)", **weights)
    for value in (*copy.graph.input, *copy.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return copy


def weight(scale=0.25, seed=1):
    return np.random.default_rng(seed).standard_normal((16, 16)) * scale


def computed(made, x):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(made).run(None, {"x": x})[0].astype(np.float64)


def error(made, x, expected):
    return np.nan_to_num(np.abs(computed(made, x) - expected).max() / np.abs(expected).max(), nan=np.inf)


def types_of(made, op):
    inferred = onnx.shape_inference.infer_shapes(made).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*inferred.value_info, *inferred.output)}
    return [onnx.TensorProto.DataType.Name(types[n.output[0]]) for n in inferred.node if n.op_type == op]


# Each is a graph, its weights, and an input on which float16 goes wrong.
PATTERNS = {
    "a square": ("s = Mul(x, x) m = ReduceMean<axes = [1]>(s) r = Sqrt(m) y = Div(x, r)", {}, X * 300),
    "a small square": ("s = Mul(x, x) m = ReduceMean<axes = [1]>(s) r = Sqrt(m) y = Div(x, r)", {}, X / 5000),
    "an Exp": ("e = Exp(x) p = Add(e, one) y = Log(p)", {"one": 1}, X * 10),
    "two masks": ("a = Add(m, m) b = Add(x, a) y = Softmax(b)", {"m": [[-65504], [0], [0], [0]]}, X * 0),
}
SEEN_IN_A_RUN = {
    "a product": ("h = MatMul(x, w) o = MatMul(h, w) y = Mul(o, small)", {"w": weight(100), "small": 1e-4}, X),
    "a difference": ("a = Add(x, far) y = Sub(a, far)", {"far": 1000}, X),
}


@pytest.mark.parametrize(("name", "verify"), [*((n, False) for n in PATTERNS), *((n, True) for n in SEEN_IN_A_RUN)])
def test_it_is_right_after_the_repair_and_stays_so(name, verify):
    body, weights, x = (PATTERNS | SEEN_IN_A_RUN)[name]
    halves = {key: np.asarray(value, np.float16) for key, value in weights.items()}
    broken, expected = model(body, **halves), computed(model(body, "float", **halves), x.astype(np.float32))
    result = onnxfix.repair(broken, target="cuda@1.32", verify=verify, **{"prove": False} if verify else {})
    assert error(broken, x, expected) > 0.02
    assert result.ok and error(result.model, x, expected) < 0.005
    assert not onnxfix.repair(result.model, **CUDA).changed


def test_a_product_that_is_only_too_large_stays_in_float16():
    body, weights, _ = SEEN_IN_A_RUN["a product"]
    result = onnxfix.repair(model(body, **weights), **CUDA)
    (finding,) = result.fixed
    assert finding.message.startswith("MatMul reaches ") and finding.message.endswith("float16 ends at 65,504")
    assert types_of(result.model, "MatMul") == ["FLOAT16"] * 2
    assert {t.data_type for t in result.model.graph.initializer if t.dims} == {onnx.TensorProto.FLOAT16}


def test_only_real_inputs_show_some_faults_and_the_report_asks_for_them():
    fragile = model("h = MatMul(x, w) y = Mul(h, small)", w=weight(4), small=1e-3)
    blind, told = onnxfix.repair(fragile, **CUDA), onnxfix.repair(fragile, inputs={"x": X * 4000}, **CUDA)
    assert not blind.changed and "real --inputs would tell more" in blind.verification.summary
    assert told.ok and told.changed and "--inputs" not in told.verification.summary
    assert "pass real --inputs" in next_step(blind) and "--inputs" not in next_step(told)


def front_end(kind, energy="Mul(h, h)"):
    body = f"h = MatMul(x, w) e = {energy} b = MatMul(e, bands) c = Add(b, one) y = Log(c)"
    return model(body, kind, w=weight(4), bands=np.abs(weight(0.01)), one=1, two=2)


@pytest.mark.parametrize("energy", ["Mul(h, h)", "Pow(h, two)"])
def test_an_audio_front_end_is_made_right_for_16_bit_samples_too(energy):
    loud = X * np.float16(3000)
    expected = computed(front_end("float", energy), loud.astype(np.float32))
    result = onnxfix.repair(front_end("float16", energy), **CUDA)
    assert error(front_end("float16", energy), loud, expected) > 0.02
    assert result.ok and error(result.model, loud, expected) < 0.005


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_without_float32_an_audio_front_end_is_refused_until_real_inputs_show_their_scale(kind, dtype):
    npu = {"target": "qnn", "prove": False, "freeze_shapes": {"x": X.shape}}
    blind = onnxfix.repair(front_end(kind), **npu)
    assert blind.exit_code == 1 and next_step(blind) == "Next, repair it with --inputs real.npz."
    assert onnxfix.repair(front_end(kind), inputs={"x": X.astype(dtype)}, **npu).ok


def test_without_float32_a_long_sum_is_scaled_for_raw_pixels():
    mean = parse(
        "g (float[1, 4096] x) => (float[1, 1] y) <float share = {0.000244}> "
        "{ r = Relu(x) t = ReduceSum(r) y = Mul(t, share) }"
    )
    result = onnxfix.repair(mean, target="qnn", prove=False)
    assert result.ok and result.fixed[0].fix.passes == ("scale-into-float16",)


def test_without_float32_angles_are_refused_unless_real_positions_are_early():
    angles = parse(
        "g (int32[8] position) => (float[8] y) <float rate = {0.7}> "
        "{ f = Cast<to = 1>(position) a = Mul(f, rate) y = Cos(a) }"
    )
    assert onnxfix.repair(angles, target="qnn", prove=False).exit_code == 1
    assert onnxfix.repair(angles, target="qnn", prove=False, inputs={"position": np.arange(8, dtype="i4")}).ok


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, w) s = Mul(h, h) t = Sigmoid(s) y = Log(t)",  # bounded, so it is no energy of a waveform
        "h = MatMul(x, w) s = Mul(h, h) c = Mul(s, h) a = Add(h, c) y = Tanh(a)",  # it overflows, and that is harmless
        "m = ReduceMax<axes = [1]>(x) d = Sub(x, m) e = Exp(d) t = ReduceMean<axes = [1]>(e) y = Div(e, t)",
    ],
)
def test_a_healthy_model_is_left_alone(body):
    result = onnxfix.repair(model(body, w=weight(20)), **CUDA)
    assert result.ok and not result.changed and "right in emulated float16" in result.verification.summary


def test_the_cpu_does_not_mind():
    body, weights, _ = PATTERNS["an Exp"]
    assert not onnxfix.repair(model(body, **weights), target="cpu").changed


def test_without_the_pass_the_fault_blocks_the_target():
    body, weights, _ = SEEN_IN_A_RUN["a product"]
    result = onnxfix.repair(model(body, **weights), skip=["keep-in-float32"], **CUDA)
    assert result.exit_code == 1 and "float16 ends at 65,504" in result.remaining[0].message


def test_verify_rejects_a_float16_copy_that_overflows_and_plots_it(cli, tmp_path):
    body, weights, _ = SEEN_IN_A_RUN["a product"]
    copy = float16_copy(body, **weights)
    files = saved(model(body, "float", **weights), tmp_path / "a.onnx"), saved(copy, tmp_path / "b.onnx")
    code, out, _ = cli("verify", *files, "--allow-lossy", "--format", "json", "--report", tmp_path / "page.html")
    report = json.loads(out)
    assert code == 1 and report["remaining"][0]["message"].startswith("MatMul reaches")
    assert [one["tensor"] for one in report["verification"]["ranges"] if one["peak"] > 65504] == ["o"]
    assert (tmp_path / "page.html").read_text().count('<circle class="overflow"') == 1


CONVERSIONS = {
    "an epsilon": (
        "z = Relu(x) a = Add(z, epsilon) l = Log(a) y = MatMul(l, w)",
        {"epsilon": 1e-12, "w": weight()},
    ),
    "a mask": (
        "h = MatMul(x, w) a = Add(h, mask) y = Softmax(a)",
        {"w": weight(), "mask": [0] * 8 + [np.finfo(np.float32).min] * 8},
    ),
    "a large product": SEEN_IN_A_RUN["a product"][:2],
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_conversion_keeps_the_answers_and_the_interface(name):
    body, weights = CONVERSIONS[name]
    original, x = model(body, "float", **weights), X.astype(np.float32)
    result = onnxfix.repair(original, float16=True, **CUDA)
    assert result.ok and result.verification.passed and error(result.model, x, computed(original, x)) < 0.005
    assert (result.model.graph.input, result.model.graph.output) == (original.graph.input, original.graph.output)
    assert set(types_of(result.model, "MatMul")) == {"FLOAT16"}
    assert all(np.isfinite(onnx.numpy_helper.to_array(t)).all() for t in result.model.graph.initializer)


def test_a_conversion_halves_the_weights_and_leaves_sizes_alone(cli, tmp_path):
    original = parse(
        """g (float[n, 256] x) => (float[m, 256] y) <float half = {0.5}, int64[1] zero = {0}> {
            h = MatMul(x, w) rows = Shape<end = 1>(x) f = Cast<to = 1>(rows) g = Mul(f, half) end = Cast<to = 7>(g)
            y = Slice(h, zero, end)
        }"""
    )
    original.graph.initializer.append(onnx.numpy_helper.from_array(RNG.standard_normal((256, 256), np.float32), "w"))
    source, out = saved(original, tmp_path / "in.onnx"), tmp_path / "out.onnx"
    assert cli("repair", source, out, "--float16").code == 0
    assert out.stat().st_size < 0.52 * source.stat().st_size
    assert len(computed(onnx.load(out), np.ones((4099, 256), np.float32))) == 2049


def test_the_report_says_when_nothing_can_be_converted():
    result = onnxfix.repair(model("y = Tanh(x)"), float16=True, verify=False)
    assert result.ok and not result.changed and result.notes[0].startswith("Nothing was converted")


def test_a_conversion_that_is_skipped_is_an_error():
    with pytest.raises(onnxfix.OnnxfixError, match=r"cannot convert .* is skipped"):
        onnxfix.repair(model("y = Tanh(x)", "float"), float16=True, skip=["convert-to-float16"], verify=False)


def test_a_long_product_is_widened_only_where_the_target_accumulates_in_float16():
    rng = np.random.default_rng(2)
    original = parse("g (float[n, 4096] x) => (float[n, 8] y) { h = MatMul(x, w) s = Sin(h) y = Tanh(s) }")
    original.graph.initializer.append(
        onnx.numpy_helper.from_array(rng.standard_normal((4096, 8), np.float32) / 32, "w")
    )
    inputs = {"x": rng.standard_normal((4, 4096), np.float32)}
    for target, expected in ("cuda@1.32", "FLOAT16"), ("webgpu", "FLOAT"):
        result = onnxfix.repair(original, target, float16=True, inputs=inputs, prove=False, device="cpu")
        assert result.ok and types_of(result.model, "MatMul") == [expected]
        assert {t.data_type for t in result.model.graph.initializer if t.dims} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("op", ["ReduceSum", "CumSum"])
def test_sums_stay_float32_in_a_conversion(op):
    original = model(f"h = MatMul(x, w) a = Constant<value = int64[1] {{1}}>() y = {op}(h, a)", "float", w=weight())
    converted = onnxfix.repair(original, "cuda@1.32", float16=True, verify=False).model
    assert (types_of(converted, "MatMul"), types_of(converted, op)) == (["FLOAT16"], ["FLOAT"])


@pytest.mark.parametrize(("terms", "expected"), [(4096, "FLOAT"), (2, "FLOAT16")])
def test_a_real_run_outranks_the_estimate_of_a_sum(terms, expected, webgpu):
    """The estimate counts 4,096 terms in both, but adding a zero loses nothing."""
    rng = np.random.default_rng(2)
    w = rng.standard_normal((4096, 32), np.float32) * 0.7 / terms**0.5
    w[terms:] = 0
    original = with_weights(parse("g (float[16, 4096] x) => (float[16, 32] y) { h = MatMul(x, w) y = Sin(h) }"), w=w)
    inputs = {"x": rng.standard_normal((16, 4096), np.float32)}
    result = onnxfix.repair(original, "webgpu", float16=True, inputs=inputs, prove=True)
    assert result.ok and "outputs match on WebGPU" in result.verification.summary
    assert types_of(result.model, "MatMul") == [expected]


def test_noise_does_not_excuse_a_float16_copy_on_the_users_own_input():
    w = weight(40)
    body = "h = MatMul(x, w) y = Sin(h)"
    options = {"target": "cpu", "allow_lossy": True, "inputs": {"x": X.astype(np.float32)}}
    assert onnxfix.verify(model(body, "float", w=w), float16_copy(body, w=w), **options).verdict == "failed"
