"""`--prove` in real releases, and CUDA runs."""

import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnxfix
from onnxfix.driver import commands
from onnxfix.legality import check
from onnxfix.options import RepairOptions, VerifyOptions
from onnxfix.runtimes import Placement, RunFailure, Unavailable, outputs_of
from onnxfix.runtimes.install.environments import Environment
from onnxfix.runtimes.ort.cuda import devices, null_device
from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.runtimes.pool import Pool
from tests.helpers import FIXTURES, NEWEST, OLD, assert_same, load_case, ops, parse, saved

CASES = FIXTURES / "cases"
SCATTER, GPT = CASES / "scatternd_opset16.onnx", FIXTURES / "networks" / "gpt.onnx"


def claims(verification):
    return {(claim.kind, claim.release): claim.holds for claim in verification.claims}


@pytest.fixture
def both_releases(release):
    return release(OLD), release(NEWEST)


def test_a_range_is_proved_at_both_ends_and_placement_is_no_cuda_run(both_releases):
    verification = onnxfix.repair(GPT, target="cuda@1.17+", prove=True, device="cpu").verification
    held = {key for key, holds in claims(verification).items() if holds}
    assert held >= {(kind, version) for kind in ("matched-cpu", "placed-cuda") for version in (OLD, NEWEST)}
    assert not any(kind == "matched-cuda" for kind, _ in held)
    assert "null device, nothing computed" in verification.summary and "not run on CUDA" in verification.summary


def test_check_shows_what_the_real_release_does(release, cli):
    python = release(OLD).environment.python
    code, out, _ = cli("check", SCATTER, "-t", "cuda@1.17", "--python", python, "--device", "cpu", "--format", "json")
    (report,) = json.loads(out)["models"]
    assert code == 1 and len(report["remaining"]) == 1
    assert report["verification"]["cuda_after"] == {"stranded": {"ScatterND": 1}, "copies": 2, "latency_ms": None}


def test_the_release_overrules_the_tables(release, monkeypatch):
    release(OLD)
    monkeypatch.setattr(check, "table_problems", lambda *_: [])
    assert not onnxfix.repair(SCATTER, target="cuda@1.17", prove=False).changed
    result = onnxfix.repair(SCATTER, target="cuda@1.17", prove=True, device="cpu")
    assert (
        result.ok
        and "leaves ScatterND on the CPU" in result.fixed[0].message
        and result.verification.cuda_after.stranded == {}
    )


def test_where_the_null_device_cannot_be_built_the_report_says_why(release, monkeypatch):
    release(OLD)
    monkeypatch.setattr(null_device, "_TOOLS", ("no-such-compiler",))
    verification = onnxfix.repair(SCATTER, target="cuda@1.17", prove=True, device="cpu").verification
    assert claims(verification)["placed-cuda", OLD] is None and "no-such-compiler not found" in verification.summary


def test_a_cuda_build_without_cuda_is_not_mistaken_for_a_gpu(release, cli, tmp_path):
    python = release(OLD).environment.python
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with OrtProcess(Environment(python)) as runner, pytest.raises(RunFailure):
            runner.place(SCATTER, "cuda")
        for flags in ([], ["--python", python]):
            code, _, err = cli("repair", SCATTER, tmp_path / "out.onnx", "--device", "cuda", *flags)
            assert code == 2 and "--device cuda" in err and not list(tmp_path.iterdir())


def test_the_null_device_is_never_run(release):
    with pytest.raises(ValueError, match="computes nothing"):
        release(OLD).run(SCATTER, [], "cuda")


@pytest.fixture
def pretend_gpu(monkeypatch, tmp_path):
    """The CPU stands in for CUDA, to test how CUDA's answers are judged and reported. Returns its settings."""
    settings = {"factor": 1, "respell": str}

    def run(self, model, feeds):
        text = onnx.printer.to_text(onnx.load(model))
        twin = model if settings["respell"] is str else saved(parse(settings["respell"](text)), tmp_path / "twin.onnx")
        factor = 1 if str(model) == settings.get("spared") else settings["factor"]
        return [[output * factor for output in outputs_of(run)] for run in self.process.run(twin, feeds)]

    monkeypatch.setattr(devices.GpuRunner, "run", run)
    monkeypatch.setattr(devices.GpuRunner, "place", lambda *_: Placement())
    monkeypatch.setattr(devices.GpuRunner, "latency", lambda self, model, feed: self.timer.latency(model, feed))
    monkeypatch.setattr(devices, "working_gpu", lambda runner: "Pretend GPU")
    return settings


def test_a_cuda_run_is_reported_with_its_gpu_and_latency(pretend_gpu, cli, tmp_path):
    code, out, _ = cli("repair", SCATTER, tmp_path / "out.onnx", "--device", "cuda")
    assert code == 0 and re.search(r"cuda@\S+ \(Pretend GPU\) +run +outputs match", out)
    assert out.count("ms a run") == 2 and "run_with_iobinding" in out


def test_a_difference_on_cuda_that_only_the_result_shows_is_a_mismatch(pretend_gpu):
    pretend_gpu.update(factor=2, spared=str(SCATTER.absolute()))
    result = onnxfix.repair(SCATTER)
    assert result.exit_code == 3 and "outputs differ on CUDA" in result.verification.summary


def test_a_difference_on_cuda_that_the_original_shows_too_is_reported_and_written(pretend_gpu, cli, tmp_path):
    pretend_gpu["factor"] = 2
    code, out, _ = cli("repair", SCATTER, tmp_path / "out.onnx")
    assert code == 1 and re.search(r"\(Pretend GPU\) +run +outputs differ", out) and (tmp_path / "out.onnx").exists()


def test_rounding_on_cuda_that_a_node_amplifies_is_no_fault(pretend_gpu):
    """The stand-in computes a Div as a product with the reciprocal, as GPUs may."""
    text = "g (float[n, 64] x) => (float[n, 64] y) <float k = {%s}> { a = %s(x, k) y = Sin(a) }"
    pretend_gpu["respell"] = lambda model: model.replace("Div", "Mul").replace("3e-07", "3333333.2")
    result = onnxfix.repair(parse(text % ("3e-07", "Div")))
    assert result.ok and "2 tensors were compared one by one" in result.verification.summary


def test_a_wrong_node_on_cuda_is_found_although_the_model_amplifies_rounding(pretend_gpu):
    pretend_gpu["respell"] = lambda model: model.replace("Tanh", "Softsign")
    text = "g (float[n, 64] x) => (float[n, 64] y) <float k = {3e6}> { t = Tanh(x) a = Mul(t, k) y = Sin(a) }"
    (finding,) = onnxfix.check(parse(text), "cuda", python=sys.executable).remaining
    assert finding.blocking and finding.message.endswith("on CUDA computes Tanh wrongly")


def test_a_model_that_draws_random_numbers_is_compared_on_cuda_all_the_same(pretend_gpu):
    model = parse("g (float[n, 64] x) => (float[n, 64] y) { r = RandomNormalLike(x) t = Tanh(r) y = Add(t, x) }")
    assert onnxfix.check(model, "cuda", python=sys.executable).ok
    pretend_gpu["respell"] = lambda model: model.replace("Tanh", "Softsign")
    assert "computes Tanh wrongly" in onnxfix.check(model, "cuda", python=sys.executable).remaining[0].message


def test_a_missing_library_is_named_with_its_cure(monkeypatch):
    def refuse(*_):
        raise RunFailure("Failed to load library libonnxruntime_providers_cuda.so: libcudnn.so.9: cannot open")

    monkeypatch.setattr(devices, "probe", refuse)
    runner = SimpleNamespace(version="1.32.0", is_built_with=lambda _: True, gpu_name=lambda: "H100")
    with pytest.raises(Unavailable, match=r"libcudnn.so.9 does not load.*onnxruntime-gpu\[cuda,cudnn\]"):
        devices.working_gpu(runner)


def test_a_provider_that_does_not_load_says_which_library_it_lacks(release):
    with OrtProcess(Environment(release(OLD).environment.python)) as runner, pytest.raises(RunFailure, match="libcu"):
        runner.run(SCATTER, [], "cuda")


@pytest.mark.parametrize("name", ["cases/fusedconv_no_activation", "cases/gridsample_opset16", "networks/gpt"])
def test_repairs_give_the_right_answers_on_a_real_gpu(gpu, tmp_path, name):
    result = onnxfix.repair(FIXTURES / f"{name}.onnx", device="cuda")
    feeds, expected = load_case(*reversed(name.split("/")))
    assert result.ok and claims(result.verification)["matched-cuda", gpu.version]
    assert result.verification.cuda_after.stranded == {} and result.verification.cuda_after.latency_ms > 0
    assert_same(gpu.run(result.save(tmp_path / "out.onnx"), [feeds], "cuda")[0], expected, 5e-4)


def test_a_release_that_refuses_the_second_model_is_no_match(release):
    release(OLD)
    old, new = (parse("g (float[n] x) => (float[n] y) { y = Neg(x) }", 13, version) for version in (8, 11))
    with Pool(VerifyOptions(prove=True)) as pool:
        report = commands.verify(old, new, RepairOptions(target=f"cpu@{OLD}"), pool)
    assert report.exit_code == 1 and report.remaining[0].kind == "ir-version"
    assert report.remaining[0].error.startswith("Unsupported model IR version") and not report.remaining[0].upgrade


def test_shape_arithmetic_that_is_fused_after_placement_is_not_stranded(release, tmp_path):
    constants = ", ".join(f"int64 i{i} = {{{i}}}" for i in range(3))
    sizes = " ".join(f"s{i} = Gather(s, i{i}) u{i} = Unsqueeze(s{i}, first)" for i in range(3))
    model = parse(
        f"g (float[a, b, c] x) => (float[] y) <{constants}, int64[1] first = {{0}}, int64[3] order = {{0, 2, 1}}>"
        f"{{ t = Shape(x) s = Gather(t, order) {sizes} to = Concat<axis = 0>(u2, u1, u0) y = Reshape(x, to) }}"
    )
    placement = release(NEWEST).place(saved(model, tmp_path / "m.onnx"), "cuda", save_as=tmp_path / "optimized.onnx")
    assert "Split" in ops(onnx.load(tmp_path / "optimized.onnx")) and placement.stranded == {}


def test_a_dry_run_shows_shapes_and_refusals_until_something_is_read_back(release, tmp_path):
    def dry_run(body):
        model = saved(parse(f"g (float[n, 4] x) => (y) {{ {body} }}", 13), tmp_path / "m.onnx")
        return release(OLD).dry_run(model, [{"x": np.ones((3, 4), "f4")}])[0]

    assert dry_run("y = Transpose(x)") == [[4, 3]]
    assert "dimension mismatch" in str(dry_run("y = MatMul(x, x)"))
    assert dry_run("y = NonZero(x)") is None
    # The run ends there. Behind it lie sizes from stale memory, and here a Compress that would crash.
    crash = "keep = Constant<value = bool[0] {}>() at = NonZero(x) y = Compress<axis = 1>(at, keep)"
    assert dry_run(crash) is None
    assert dry_run("s = Add(x, x) y = Dropout(s)") == [[3, 4]]  # its fused kernel divides by the device's threads
