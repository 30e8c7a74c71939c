"""Verdicts: right repairs pass, wrong ones fail, and what shows nothing is never called a pass."""

import signal
import venv

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxfix
from benchmarks import mutations
from onnxfix.runtimes import RunFailure
from onnxfix.runtimes.install.environments import Environment
from onnxfix.runtimes.ort import installations, optimizers
from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.verification.compare.arrays import difference
from onnxfix.verification.reference.choice import References
from tests.helpers import FIXTURES, parse, random_feeds, saved, with_weights


def unary(body, dtype="float", opset=20):
    return parse(f"g ({dtype}[n, 16] x) => ({dtype}[n, 16] y) {{ {body} }}", opset, 9)


def verdict(original, repaired, **options):
    return onnxfix.verify(original, repaired, device="cpu", **options).verdict


@pytest.mark.parametrize(("model", "inputs"), mutations.BUNDLED, ids=lambda path: path.stem)
def test_planted_faults_are_caught(model, inputs):
    verdicts = [verdict for *_, verdict in mutations.trials(model, inputs, most=2)]
    assert len(verdicts) >= 3 and set(verdicts) == {"failed"}


def test_gelus_tanh_form_is_told_from_gelu():
    assert verdict(unary("y = Gelu(x)"), unary('y = Gelu<approximate = "tanh">(x)')) == "failed"


def test_the_tolerance_follows_the_type_and_the_users_word():
    def scaled(factor, dtype):
        return unary(f"k = Constant<value = float {{{factor}}}>() c = CastLike(k, x) y = Mul(x, c)", dtype)

    assert verdict(scaled(1, "float16"), scaled(1.001, "float16")) == "passed"
    assert verdict(scaled(1, "float16"), scaled(1.05, "float16")) == "failed"
    assert verdict(scaled(1, "float"), scaled(1.001, "float")) == "failed"
    assert verdict(scaled(1, "float"), scaled(1.001, "float"), rtol=0.002) == "passed"
    assert verdict(scaled(1, "float16"), scaled(1.001, "float16"), atol=0) == "failed"


def test_a_masks_huge_values_do_not_hide_an_error():
    want = np.array([-3e38, 1, 2], "f4")
    assert difference(want + np.array([0, 0.5, 0], "f4"), want).error == pytest.approx(0.25)


@pytest.mark.parametrize(
    "got", [np.array([1, np.nan], "f4"), np.array([1, 2], "f8"), np.array([[1, 2]], "f4"), [np.ones(2, "f4")] * 2]
)
def test_no_tolerance_excuses_nan_or_another_type_or_shape(got):
    assert difference(got, np.array([1, 2], "f4")).error == np.inf


@pytest.mark.parametrize(
    "body",
    ["y = Sub(x, x)", "a = Exp(x) b = Neg(a) y = Sqrt(b)", "z = Constant<value_ints = [0]>() y = Slice(x, z, z)"],
    ids=["constant", "nan", "empty"],
)
def test_an_output_that_says_nothing_is_inconclusive(body):
    assert verdict(unary(body), unary(body)) == "inconclusive"


def test_a_changed_interface_fails():
    assert verdict(unary("y = Neg(x)"), parse("g (float[n, 16] x) => (float[n, 16] z) { z = Neg(x) }")) == "failed"
    assert verdict(unary("y = Neg(x)"), unary("y = Neg(x)", "double")) == "failed"


def test_a_result_that_froze_a_dynamic_size_fails():
    frozen = unary("s = Constant<value_ints = [2, 16]>() a = Reshape(x, s) y = Neg(a)")
    assert verdict(unary("y = Neg(x)"), frozen) == "failed"


def test_random_operators_are_seeded_even_when_nodes_move():
    noisy = unary("r = RandomNormalLike(x) y = Add(x, r)")
    assert verdict(noisy, unary("a = Neg(x) b = Neg(a) r = RandomNormalLike(x) y = Add(b, r)")) == "passed"
    assert verdict(noisy, unary("r = RandomNormalLike(x) y = Sub(x, r)")) == "failed"


def chaotic(first):
    return unary(f"{first} k = Constant<value_float = 3e6>() far = Mul(a, k) y = Sin(far)")


def test_a_chaotic_model_is_checked_rewrite_by_rewrite():
    original = chaotic("a = Sigmoid(x)")
    right = chaotic("n = Neg(x) e = Exp(n) one = Constant<value_float = 1.0>() d = Add(e, one) a = Reciprocal(d)")
    passed, failed = (onnxfix.verify(original, other) for other in (right, chaotic("a = HardSigmoid(x)")))
    assert passed.passed and "one by one" in passed.summary
    assert (failed.verdict, failed.divergence.tensor) == ("failed", "a")


def branching(condition, otherwise):
    return unary(f"""{condition}
        y = If(c) <then_branch = t () => (float[n, 16] a) {{ a = Relu(x) }},
                   else_branch = e () => (float[n, 16] b) {{ b = {otherwise}(x) }}>""")


def test_both_branches_run_where_an_input_can_choose():
    mostly = "m = ReduceMean<keepdims = 0>(x) k = Constant<value_float = -1.5>() c = Greater(m, k)"
    never = "m = ReduceL2<keepdims = 0>(x) k = Constant<value_float = -1.5>() c = Greater(m, k)"
    assert verdict(branching(mostly, "Abs"), branching(mostly, "Tanh")) == "failed"
    assert verdict(branching(mostly, "Abs"), branching(mostly, "Abs")) == "passed"
    assert verdict(branching(never, "Abs"), branching(never, "Tanh")) == "inconclusive"


UNRUNNABLE = parse("g (float[n, 16] x) => (float[n, 16] y) { y = acme.Negate(x) }", acme=1)


def test_an_original_that_cannot_run_needs_a_stand_in(tmp_path):
    right, wrong = unary("y = Neg(x)"), unary("y = Abs(x)")
    alone = onnxfix.verify(UNRUNNABLE, right)
    assert alone.verdict == "unverified" and "not a registered function" in alone.summary
    x = random_feeds(right)["x"]
    np.savez(tmp_path / "data.npz", x=x.astype("f8"), y=-x)
    (tmp_path / "test_data_set_0").mkdir()
    onnx.save_tensor(numpy_helper.from_array(x), tmp_path / "test_data_set_0" / "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(-x), tmp_path / "test_data_set_0" / "output_0.pb")
    for stand_in in ({"reference": right}, {"inputs": tmp_path / "data.npz"}, {"inputs": tmp_path}):
        assert [verdict(UNRUNNABLE, model, **stand_in) for model in (right, wrong)] == ["passed", "failed"]


@pytest.mark.parametrize(
    "inputs", [{"nothing": np.ones(1)}, {"x": np.ones((2, 3))}, {"x": np.array([["a"] * 16])}, __file__]
)
def test_inputs_that_do_not_fit_are_bad_usage(inputs):
    with pytest.raises(onnxfix.OnnxfixError):
        verdict(unary("y = Neg(x)"), unary("y = Neg(x)"), inputs=inputs)


def test_the_reproducer_is_only_the_faulty_piece(tmp_path):
    original = FIXTURES / "networks" / "resnet.onnx"
    mutant = onnx.load(original)
    faulty = [node for node in mutant.graph.node if node.op_type == "Relu"][3:5]
    for node in faulty:
        node.op_type = "Abs"
    found = onnxfix.verify(original, mutant, save_repro=tmp_path).divergence
    pieces = [onnx.load(tmp_path / f"{name}.onnx") for name in ("original", "repaired")]
    assert found.tensor == faulty[0].output[0]
    assert [[node.op_type for node in piece.graph.node] for piece in pieces] == [["Relu"], ["Abs"]]
    assert verdict(*pieces, inputs=tmp_path / "inputs.npz") == "failed"


ENDLESS = parse("""g (float[2] x) => (float[2] y) { go = Constant<value = bool {1}>()
    y = Loop("", go, x) <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] e) {
        d = Identity(c) e = Neg(a) }> }""")


def test_a_hang_is_an_outcome():
    assert "did not finish within 2 s" in onnxfix.verify(ENDLESS, ENDLESS, timeout=2, prove=False).summary


def test_a_crash_and_a_memory_blow_up_are_outcomes_and_the_runner_recovers(tmp_path):
    greedy = with_weights(
        parse("g (float[1] x) => (float y) { e = Expand(x, s) c = Cos(e) y = ReduceSum<keepdims = 0>(c) }"), s=[1 << 28]
    )
    feeds = [{"x": np.ones(1, "f4")}]
    with OrtProcess(memory=300 << 20) as runner:
        assert "more than 300 MiB" in str(runner.run(saved(greedy, tmp_path / "greedy.onnx"), feeds)[0])
        assert runner.call("describe")
        runner._process.send_signal(signal.SIGSEGV)
        with pytest.raises(RunFailure, match=r"died \(SIGSEGV"):
            runner.registry()
        assert runner.registry()["kernels"]


def test_without_onnx_runtime_repair_works_and_says_that_it_is_unverified(tmp_path, monkeypatch):
    venv.create(tmp_path / "bare")
    monkeypatch.setenv("ONNXFIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(installations, "Environment", lambda *_: Environment(tmp_path / "bare" / "bin" / "python"))
    result = onnxfix.repair(FIXTURES / "cases" / "baked_memcpy.onnx")
    assert result.ok and result.verification.verdict == "unverified" and "not installed" in result.verification.summary


def test_the_way_around_an_optimizer_bug_is_the_narrowest():
    assert '["Pad_Fusion"]' in optimizers.way_around(lambda level, disabled: "Pad_Fusion" in disabled)
    assert "ORT_ENABLE_BASIC" in optimizers.way_around(lambda level, disabled: level == "basic")
    assert "ORT_DISABLE_ALL" in optimizers.way_around(lambda level, disabled: False)


def test_an_exact_rewrite_of_a_product_that_saturates_on_x86_passes():
    weights = np.random.default_rng(0).integers(-127, 128, (64, 64), "i1")
    model = with_weights(parse("g (uint8[n, 64] x) => (int32[n, 64] y) { y = MatMulInteger(x, w) }", 13), w=weights)
    result = onnxfix.repair(model, target="cuda@1.17")
    assert result.changed and result.verification.passed


@pytest.mark.parametrize("target", ["portable", "cuda@1.17"])
@pytest.mark.parametrize("noise", ["Neg", "RandomNormalLike"])
def test_a_result_that_does_not_load_fails_whatever_the_target(target, noise):
    original, broken = (unary(f"r = {noise}(x) y = Add(x, {name})") for name in ("r", "lost"))
    assert verdict(original, broken, target=target) == "failed"


def test_a_returned_initializer_is_compared():
    text = "g (float[n] x) => (float[n] y, int64[2] w) <int64[2] w = {%s}> { y = Neg(x) }"
    assert verdict(parse(text % "1, 2"), parse(text % "7, 9")) == "failed"


def test_a_dropped_input_fails():
    text = "g (float[n] x%s) => (float[n] y) { y = Neg(x) }"
    assert verdict(parse(text % ", float[n] unread"), parse(text % "")) == "failed"


def test_an_output_that_ignores_the_inputs_is_inconclusive():
    text = "g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { r = %s(x) t = Sub(r, r) y = Add(t, w) }"
    assert verdict(parse(text % "Relu"), parse(text % "Tanh")) == "inconclusive"


def test_the_reproducer_overwrites_nothing(tmp_path):
    original, repaired = saved(unary("y = Relu(x)"), tmp_path / "original.onnx"), unary("y = Abs(x)")
    before = original.read_bytes()
    divergence = onnxfix.verify(original, repaired, save_repro=tmp_path).divergence
    assert divergence.repro == str(tmp_path / "2") and original.read_bytes() == before


def test_an_original_that_the_release_gets_wrong_is_no_reference(monkeypatch):
    model = parse(
        "g (float[1, 1, 9] x) => (float[1, 1, n] y)"
        '{ y = MaxPool<kernel_shape = [2], dilations = [3], auto_pad = "SAME_UPPER">(x) }'
    )
    monkeypatch.setattr(References, "standard", lambda *_: None)
    result = onnxfix.repair(model, target="cpu")
    assert result.changed and result.ok and result.verification.verdict == "unverified"
    assert "the original is no reference" in result.verification.summary


def test_a_tight_tolerance_is_not_blamed_on_the_optimizer():
    result = onnxfix.repair(FIXTURES / "networks" / "resnet.onnx", target="cpu", atol=0)
    assert result.ok and result.verification.passed


def test_a_dequantized_lstm_is_held_to_the_rounding_that_it_had():
    rng = np.random.default_rng(0)
    model = parse(
        """g (float[t, n, 8] x) => (float[t, 1, n, 4] y) <float k = {3e6}, float[1] s = {0.1}, uint8[1] z = {128}> {
            h = com.microsoft.DynamicQuantizeLSTM<hidden_size = 4>(x, w, r, "", "", "", "", "", s, z, s, z)
            far = Mul(h, k) y = Sin(far) }""",
        com_microsoft=1,
    )
    with_weights(model, w=rng.integers(0, 256, (1, 8, 16), np.uint8), r=rng.integers(0, 256, (1, 4, 16), np.uint8))
    result = onnxfix.repair(model, target="onnx", allow_lossy=True)
    assert result.ok and result.verification.passed and "one by one" in result.verification.summary
    wrong = result.model
    next(node for node in wrong.graph.node if node.op_type == "LSTM").attribute.append(
        onnx.helper.make_attribute("activations", ["Sigmoid", "Tanh", "Sigmoid"])
    )
    assert verdict(model, wrong, allow_lossy=True) == "failed"


@pytest.mark.parametrize("first", sorted((FIXTURES / "pairs").glob("*.a.onnx")), ids=lambda path: path.name[:-7])
def test_hard_pairs(first):
    found = verdict(first, first.with_name(first.name.replace(".a.", ".b.")))
    assert found == "failed" if first.name.startswith("differ") else found != "failed"


def test_a_rewrite_that_fails_on_an_empty_batch_fails():
    flattened = unary("k = Constant<value_ints = [0, -1]>() a = Reshape(x, k) y = Neg(a)")
    assert "extreme input (x of shape [0, 16])" in onnxfix.verify(unary("y = Neg(x)"), flattened).summary


def test_a_length_beyond_a_threshold_of_the_graph_is_tried():
    text = """g (float[n, s] x) => (float[n, t] y) <int64[1] z = {0}, int64[1] e = {%d}, int64[1] a = {1}> {
        y = Slice(x, z, e, a) }"""
    assert verdict(parse(text % 2**62), parse(text % 1024)) == "failed"


def test_a_branch_in_a_loop_that_no_input_reaches_is_inconclusive():
    text = """g (float[n] x) => (float[n] y) <int64 turns = {2}, int64 never = {7}> {
        y = Loop(turns, "", x) <body = l (int64 i, bool go, float[n] v) => (bool on, float[n] u) {
            on = Identity(go) c = Equal(i, never)
            u = If(c) <then_branch = t () => (float[n] a) { a = %s(v) },
                       else_branch = e () => (float[n] b) { b = Tanh(v) }>
        }> }"""
    assert [verdict(parse(text % "Sin"), parse(text % op)) for op in ("Sin", "Cos")] == ["passed", "inconclusive"]


def test_only_an_allowed_loss_lets_the_result_set_the_tolerance():
    exact = unary("y = Sin(x)", "double")
    narrowed = unary("a = Cast<to = 1>(x) b = Sin(a) y = Cast<to = 11>(b)", "double")
    assert [verdict(exact, narrowed, allow_lossy=allowed) for allowed in (False, True)] == ["failed", "passed"]


def test_missed_expected_outputs_are_reported_although_the_original_runs():
    model, x = unary("y = Neg(x)"), np.arange(32, dtype="f4").reshape(2, 16)
    met, missed = (onnxfix.repair(model, inputs={"x": x, "y": y}, require_verified=True) for y in (-x, x))
    assert met.ok and missed.exit_code == 1 and "misses the expected outputs" in missed.verification.summary


@pytest.mark.parametrize("kind", ["bfloat16", "float8e4m3fn", "int4"])
def test_types_that_numpy_lacks_get_a_verdict(kind):
    def model(body):
        back = "QuantizeLinear<output_dtype = 22>(b, one)" if kind == "int4" else "CastLike(b, x)"
        there = "DequantizeLinear(x, one)" if kind == "int4" else "Cast<to = 1>(x)"
        text = f"g ({kind}[n, 16] x) => ({kind}[n, 16] y) <float one = {{1}}> {{ a = {there} {body} y = {back} }}"
        return parse(text, 21, 10)

    original = model("b = Abs(a)")
    assert [verdict(original, model(body)) for body in ("n = Neg(a) b = Max(a, n)", "b = Relu(a)")] == [
        "passed",
        "failed",
    ]


def test_a_release_that_miscomputes_the_original_gives_way_to_the_standard():
    model = parse(
        """g (float[1, 1, h, w] x) => (float[1, 1, a, b] y) <int64[2] s = {2, 2}> {
        y = Resize<axes = [-2, -1], keep_aspect_ratio_policy = "not_larger">(x, "", "", s) }""",
        19,
        9,
    )
    result = onnxfix.repair(model, target="cpu@1.17", prove=False)
    assert result.changed and result.ok and result.verification.passed
    assert "reference implementation" in result.verification.notes[0]


def test_bfloat16_that_nothing_runs_is_compared_in_float32():
    def model(last):
        text = "g (bfloat16[n, 4] x, bfloat16[4, 4] w) => (bfloat16[n, 4] y) { h = com.microsoft.FusedMatMul(x, w) %s }"
        return parse(text % last, 17, com_microsoft=1)

    others = model("one = Cast<to = 16>(h) y = Add(one, h)"), model("y = Mul(h, h)")
    right, wrong = (onnxfix.verify(model("y = Add(h, h)"), other, target="onnx") for other in others)
    assert "the rewrites are right" in right.summary and "outputs differ" in wrong.summary


@pytest.mark.parametrize(
    ("codes", "expected"),
    [("r = Round(s)", "passed"), ("a = Add(s, hair) r = Round(a)", "passed"), ("r = Floor(s)", "failed")],
    ids=["rounded", "other ties", "truncated"],
)
def test_a_quantizers_codes_may_differ_only_near_ties(codes, expected):
    def quantizer(body):
        constants = "float scale = {0.05}, int8 zero = {0}, float hair = {0.02}, float lo = {-128}, float hi = {127}"
        return parse(f"g (float[64, 16] x) => (int8[64, 16] y) <{constants}> {{ {body} }}", 19, 9)

    spelled = quantizer(f"s = Div(x, scale) {codes} c = Clip(r, lo, hi) y = Cast<to = 3>(c)")
    assert verdict(quantizer("y = QuantizeLinear(x, scale, zero)"), spelled) == expected
