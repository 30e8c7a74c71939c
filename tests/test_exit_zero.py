"""The six rules in `onnxfix/verification/rules.py`."""

import numpy as np
import pytest

import onnxfix
from onnxfix import files
from onnxfix.legality import check
from onnxfix.runtimes.install import environments
from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.verification.inputs.generator import ROUNDS, Generator
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.reference import evaluator
from tests.helpers import NEWEST, OLD, parse, saved, with_weights

CPU = f"cpu@{NEWEST}"
ALWAYS_DIES = """g (int64[4] x) => (float[4] y) <int64 m = {-9223372036854775807}, int64 n = {-1}> {
    b = Min(x, m) a = Add(b, n) d = Div(a, n) c = Cast<to = 1>(d) y = com.microsoft.Gelu(c) }"""
TALL = """g (float[n, 1, h, w] x) => (float[n, 1, a, b] y) <float[1, 1, 1, 1] k = {2}> {
    p = Conv<strides = [4, 1]>(x, k) q = Conv<strides = [4, 1]>(p, k)
    y = AveragePool<kernel_shape = [3, 2], strides = [3, 2]>(q) }"""


@pytest.fixture
def runs(monkeypatch):
    """The file, the level of optimization and the shapes of the first input, for each run in ONNX Runtime."""
    seen, run = [], OrtProcess.run

    def recorded(self, model, feeds, *arguments, level="all", **settings):
        seen.extend((model, level, next(iter(feed.values())).shape) for feed in feeds if feed)
        return run(self, model, feeds, *arguments, level=level, **settings)

    monkeypatch.setattr(OrtProcess, "run", recorded)
    return seen


def test_a_model_that_dies_on_every_input_does_not_meet_the_target():
    result = onnxfix.repair(parse(ALWAYS_DIES, com_microsoft=1), CPU)
    (finding,) = result.remaining
    assert result.exit_code == 1 and not result.changed
    assert "x of shape [4]" in finding.error and "--inputs" in finding.reason


def test_a_dispute_that_stays_open_is_a_finding():
    model = parse("g (int64[2] a, int64[2] b) => (int64[2] y) { y = Pow(a, b) }")
    result = onnxfix.repair(model, CPU, inputs={"a": np.array([3, 7]), "b": np.array([39, 22])})
    assert result.exit_code == 1 and "disagree on Pow" in result.remaining[0].message


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_fault_of_onnxs_evaluator_changes_no_healthy_model(is_listed, release, monkeypatch):
    release(NEWEST)
    if not is_listed:
        monkeypatch.setattr(evaluator, "miscomputes", lambda node: False)
    text = "g (float[n, 2, 3] x) => (float[n, 2, 3] y) <float[2] s = {1, 2}> { y = BatchNormalization(x, s, s, s, s) }"
    result = onnxfix.repair(parse(text, 13), f"cpu@{NEWEST}", prove=True)
    assert result.ok and not result.changed


def test_portable_does_not_tolerate_a_failure_that_was_seen(release):
    model = parse("g (float[2, 6, 3, 3] x) => (float[2, 6, 3, 3] y) { y = Gelu(x) }", 22, 10)
    options = {"skip": ["ir-version"], "device": "cpu"}
    assert onnxfix.repair(model, **options).ok
    assert onnxfix.repair(model, python=release(OLD).environment.python, **options).exit_code == 1


def test_no_generated_image_is_smaller_than_the_windows_need(runs):
    result = onnxfix.repair(parse(TALL, 12), CPU)
    assert result.ok and not result.changed and result.verification.passed
    assert min(shape[2] for *_, shape in runs) in range(33, 41) and min(shape[3] for *_, shape in runs) > 1


def test_only_the_sizes_that_meet_a_window_grow(tmp_path):
    text = """g (float[n, 1, t] x, float[n, u] other) => (float[n, 1, v] y, float[n, u] z) {
        y = MaxPool<kernel_shape = [4000]>(x) z = Neg(other) }"""
    feed = Generator(ModelUnderTest(files.read(parse(text)), tmp_path), {}, 0).feed(ROUNDS[0][0])
    assert feed["x"].shape[2] == 4000 and feed["other"].shape[1] < 10


def test_an_input_that_is_too_large_voids_no_other():
    text = """g (float[n, 1, d, h, w] x) => (float[n, 1, e, h, w] y) <int64[1] z = {0}, int64[1] end = {1024},
        int64[1] axis = {2}> { t = Slice(x, z, end, axis) y = %s(t) }"""
    assert onnxfix.verify(parse(text % "Identity"), parse(text % "Neg")).verdict == "failed"


def test_an_input_that_kills_the_process_costs_only_its_own_run(tmp_path):
    model = saved(parse("g (int64[1] a, int64[1] b) => (int64[1] y) { y = Div(a, b) }"), tmp_path / "m.onnx")
    feeds = [{"a": np.array([a]), "b": np.array([-1])} for a in (6, -(2**63), 8)]
    with OrtProcess() as process:
        before, death, after = process.run(model, feeds)
    assert (before[0].item(), after[0].item()) == (-6, -8) and "died" in str(death)


def test_the_file_itself_runs_in_a_default_session(runs, tmp_path):
    weights = np.random.default_rng(0).integers(-127, 128, (64, 64), "i1")
    model = with_weights(parse("g (uint8[n, 64] x) => (int32[n, 64] y) { y = MatMulInteger(x, w) }", 13), w=weights)
    onnxfix.verify(path := saved(model, tmp_path / "m.onnx"), path, device="cpu")
    assert {file for file, level, _ in runs if level == "all"} == {path}


def test_a_finite_answer_does_not_lose_to_one_that_overflowed():
    text = """g (float16[n, 8] x) => (float16[n, 8] y) <float16 one = {15360}, float16 k = {18688}> {
        h = Mul(x, k) e = Exp(h) p = Add(e, one) y = Log(p) }"""
    result = onnxfix.repair(parse(text), CPU, inputs={"x": np.linspace(-3, 3, 16, dtype="f2").reshape(2, 8)})
    assert result.ok and not result.changed


def test_an_overflow_that_the_target_shows_is_no_reference():
    """The CPU provider rounds to float16 before a run of operators that have float16 kernels."""
    text = """g (float16[n, 8] x) => (float16[m, 8] y) <float16 k = {29696}> {
        h = Mul(x, k) s = Mul(h, k) two = Concat<axis = 0>(s, s) four = Concat<axis = 0>(two, two)
        d = Div(four, k) y = Div(d, k) }"""
    report = onnxfix.check(parse(text), CPU, prove=True)
    assert not report.ok and "NaN or infinity" in report.verification.summary


def test_a_repair_that_would_break_the_cpu_beside_the_target_is_not_made():
    @onnxfix.rewrites("IsNaN")
    def for_cuda_only(op, node):
        """BiasSoftmax has no kernel on the CPU."""
        x = node.inputs[0]
        (soft,) = op.emit("com.microsoft::BiasSoftmax", [x, x], {"axis": 1, "is_inner_broadcast": 0})
        return op.Not(op.Equal(soft, soft))

    model = parse("g (float[n, 1] x) => (bool[n, 1] y) { y = IsNaN(x) }")
    result = onnxfix.repair(model, "cuda@1.17", verify=False, passes=[for_cuda_only])
    assert result.ok and result.after["cpu@1.17"].effect == "ok"
    assert "BiasSoftmax" not in {node.op_type for node in result.model.graph.node}


def test_an_experiment_that_cannot_be_compared_is_not_kept(monkeypatch):
    monkeypatch.setattr(check, "quirks_by_op", lambda _: {})
    text = "g (float[2, 6, 3, 3] x) => (float[2, 6, 3, 3] y) { a = LRN<size = 2>(x) y = %s(a) }"
    assert onnxfix.repair(parse(text % "Tanh"), CPU).ok
    unknown = onnxfix.repair(parse(text % "com.microsoft.Gelu", com_microsoft=1), CPU)
    assert unknown.exit_code == 1 and not unknown.changed


def test_the_target_gets_long_and_unequal_sizes_beside_the_users_own(runs):
    model = parse("g (float[n, h, w] x) => (float[n, h, w] y) { y = Tanh(x) }")
    assert onnxfix.repair(model, CPU, inputs={"x": np.ones((1, 2, 2), "f4")}).ok
    shapes = {shape for _, level, shape in runs if level == "all"}
    assert (1, 2, 2) in shapes and any(h > 64 and h % 2 and h != w for _, h, w in shapes)


def test_a_named_target_is_tried_at_its_oldest_release(release, cli, tmp_path):
    release(OLD)
    model = saved(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path / "in.onnx")
    code, out, _ = cli("repair", model, tmp_path / "out.onnx", "-t", "cuda@1.17+", "--device", "cpu")
    assert code == 0 and f"It was dry-run in cuda@{OLD};" in out.splitlines()[-1]


def test_a_capture_that_cannot_be_replayed_is_seen(release, monkeypatch):
    release(OLD)
    monkeypatch.setattr(check, "quirks_by_op", lambda _: {})
    text = "g (float[5, n] x, int64[2, 1] at) => (shape, y) { shape = Shape(x) y = %s(x, at) }"
    reports = (onnxfix.check(parse(text % op, 13), "cuda-graph@1.17", prove=True) for op in ("Gather", "GatherND"))
    assert [[(finding.where, finding.error[:30]) for finding in report.remaining] for report in reports] == [
        [],
        [(("y",), "its capture cannot be replayed")],
    ]


def test_what_else_is_cached_has_no_say(release, monkeypatch):
    release(OLD)
    monkeypatch.setattr(environments, "cached", lambda name: pytest.fail(f"looked for {name}"))
    result = onnxfix.repair(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), device="cpu")
    assert {claim.release for claim in result.verification.claims} == {NEWEST}


def test_a_batched_gemm_keeps_the_axes_of_its_bias():
    model = parse(
        "g (float[2, 3, 5] a, float[5, 7] b, float[2, 1, 7] c) => (float[2, 3, 7] y) { y = Gemm(a, b, c) }", 29
    )
    assert onnxfix.repair(model, CPU, require_verified=True).ok


def runner_file(folder, inputs="inputs", outputs="outputs"):
    """A runner that is ONNX Runtime, but for what these expressions do."""
    (path := folder / "runner.py").write_text(f"""import numpy as np, onnxruntime
def run(model_path, inputs):
    outputs = onnxruntime.InferenceSession(model_path).run(None, {inputs})
    return {outputs}
""")
    return path


def test_a_generated_input_outside_the_domain_is_no_evidence(tmp_path):
    model = parse("g (float[8] x) => (float[8] y) { y = Log(x) }")
    runner = runner_file(tmp_path, outputs="list(map(np.nan_to_num, outputs))")
    result = onnxfix.repair(model, runner=runner, inputs={"x": np.arange(1, 9, dtype=np.float32)})
    assert result.ok and not result.changed


def test_noise_does_not_excuse_another_answer_to_the_users_input(tmp_path):
    model = parse("g (float[64] x) => (float[64] y) <float gain = {1e6}> { z = Mul(x, gain)  y = Sin(z) }")
    runner = runner_file(
        tmp_path, inputs="{name: np.nextafter(x, 2 * x) if name == 'x' else x for name, x in inputs.items()}"
    )
    inputs = {"x": np.random.default_rng(0).standard_normal(64, np.float32)}
    result = onnxfix.repair(model, runner=runner, inputs=inputs, time_limit=0)
    assert result.exit_code == 1 and "rounding alone moves" in result.remaining[0].reason
    assert onnxfix.repair(model, runner=runner, inputs=inputs, atol=0.5).ok
