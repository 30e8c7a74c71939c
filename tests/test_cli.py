import json
import re
import shutil
import subprocess
import sys

import onnx
import pytest
import yaml

import onnxfix
from tests.helpers import FIXTURES, parse, saved, snapshot

GPT = FIXTURES / "networks" / "gpt.onnx"
FUSED = FIXTURES / "cases" / "fusedconv_no_activation.onnx"
CUSTOM = "g (float[2] x) => (float[2] y) { a = MemcpyToHost(x) y = acme.Magic(a) }"


def test_repair_shows_every_blocker_and_the_table(cli, tmp_path):
    code, out, _ = cli("repair", GPT, tmp_path / "out.onnx", "--device", "cpu")
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in out.splitlines() if line.strip()}
    assert code == 0 and onnxfix.check(tmp_path / "out.onnx", target="cuda@1.16+").ok
    assert "ScatterND 16 on float32, int64 has no CUDA kernel (4 times)" in out
    assert "ORT 1.18 and later need no repair" in out
    assert rows["before"] == "ok 6 nodes on the CPU ok" and rows["after"] == "ok ok ok"
    assert rows["verified"] == "passed" and "outputs match" in out and "not done" in out


def test_problems_that_remain_exit_1_and_the_rest_is_written(cli, tmp_path):
    code, out, _ = cli("repair", saved(parse(CUSTOM, acme=1), tmp_path / "in.onnx"), tmp_path / "out.onnx")
    assert code == 1 and "acme::Magic is not registered" in out and "unverified" in out
    assert [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node] == ["Magic"]


def test_a_mismatch_exits_3_and_writes_nothing(cli, tmp_path):
    other = saved(
        parse("g (float[1, 16, 4, 4] x, float[1, 16, 4, 4] z) => (float[1, 16, 4, 4] y) { y = Add(x, z) }"),
        tmp_path / "other.onnx",
    )
    before = snapshot(tmp_path)
    code, out, _ = cli("repair", FUSED, tmp_path / "new" / "out.onnx", "--reference", other)
    assert code == 3 and "Nothing was written" in out
    assert snapshot(tmp_path) == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "flags",
    [
        ["--target", "tpu"],
        ["--block-size", "12"],
        ["--shape", "x=big"],
        ["--shape", "nothing=3"],
        ["--shape", "x=1x2"],
        ["--inputs", "missing.npz"],
        ["--skip", "nothing"],
        ["--atol", "-1"],
        ["--report", "page.onnx"],
        ["--python", "no/such/python"],
        ["--no-verify", "--prove"],
        ["--format", "yaml"],
    ],
    ids=" ".join,
)
def test_bad_usage_exits_2_and_writes_nothing(cli, tmp_path, flags):
    code, out, err = cli("repair", FUSED, tmp_path / "out.onnx", *flags)
    assert (code, out) == (2, "") and err and not list(tmp_path.iterdir())


def test_require_verified_turns_unverified_into_exit_1(cli, tmp_path):
    unrunnable = saved(
        parse("g (float[2] x) => (float[2] y) { y = com.microsoft.Gelu(x) }", 13, 99, com_microsoft=1),
        tmp_path / "in.onnx",
    )
    assert cli("repair", unrunnable, tmp_path / "a.onnx").code == 0
    assert cli("repair", unrunnable, tmp_path / "b.onnx", "--require-verified").code == 1


def test_check_changes_nothing_and_takes_files_and_folders(cli, tmp_path):
    shutil.copy(FUSED, tmp_path / "fused.onnx")
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "empty.ONNX").touch()
    before = snapshot(tmp_path)
    assert cli("check", tmp_path / "fused.onnx", "--target", "cpu@1.32").code == 0
    code, out, _ = cli("check", tmp_path / "fused.onnx")
    assert code == 1 and "No attribute with name:'activation'is defined" in out and "repairable" in out
    code, out, _ = cli("check", tmp_path, GPT, "--format", "json")
    assert code == 2 and [model["exit_code"] for model in json.loads(out)["models"]] == [2, 1, 0]
    assert snapshot(tmp_path) == before


def test_verify_compares_two_files(cli, tmp_path):
    a, b = (
        saved(parse(f"g (float[n] x) => (float[n] y) {{ y = {op}(x) }}"), tmp_path / f"{op}.onnx")
        for op in ("Relu", "Abs")
    )
    assert cli("verify", a, a).code == 0
    code, out, _ = cli("verify", a, b, "--save-repro", tmp_path / "repro")
    assert code == 3 and "first at y" in out
    repro = tmp_path / "repro"
    assert cli("verify", repro / "original.onnx", repro / "repaired.onnx", "--inputs", repro / "inputs.npz").code == 3
    assert cli("verify", a, b, "--atol", "100").code == 0


def test_explain(cli):
    assert "both providers refuse that string" in " ".join(cli("explain", "unfuse-conv").out.split())
    assert "strip-device-copies" in cli("explain").out
    code, out, _ = cli(
        "explain",
        "[ONNXRuntimeError] : 9 : NOT_IMPLEMENTED : Could not find an\nimplementation for MemcpyToHost(1) node",
    )
    assert code == 0 and "saved-optimized" in out and "onnxfix repair" in out
    assert cli("explain", "unfuse-con")[:2] == (
        1,
        "That is neither a pass nor an error that onnxfix knows. Did you mean unfuse-conv?\n",
    )


def test_targets_and_version(cli):
    assert ["1.17.1", "20", "9"] in [line.split() for line in cli("targets").out.splitlines()]
    assert cli("--version").out == f"onnxfix {onnxfix.__version__}\n"


def imported_by(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onnxfix", *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_help_imports_no_onnx_and_no_command_imports_the_runtime(tmp_path):
    for arguments in (["--help"], ["repair", "--help"], ["targets"], ["explain", "Unsupported model IR version: 11"]):
        assert not imported_by(*arguments) & {"onnx", "onnx_ir", "numpy"}
    assert imported_by("repair", FUSED, tmp_path / "out.onnx") & {"onnx_ir", "onnxruntime", "onnxscript"} == {"onnx_ir"}


@pytest.mark.parametrize("command", ["repair", "check", "verify", "batch"])
def test_a_bare_command_prints_its_usage(cli, command):
    code, _, err = cli(command)
    assert code == 2 and "Usage:" in err and "Missing argument" in err


@pytest.mark.parametrize("page", ["file/report.html", "read-only.html"])
def test_an_unwritable_report_is_refused_before_anything_is_written(cli, tmp_path, page):
    (tmp_path / "file").touch()
    (tmp_path / "read-only.html").touch(0o444)
    code, _, err = cli("repair", FUSED, tmp_path / "out.onnx", "--report", tmp_path / page)
    assert code == 2 and "cannot write" in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "read-only.html"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_report_that_fails_late_does_not_deny_the_model(cli, tmp_path):
    (tmp_path / "r.html").symlink_to("/dev/full")
    code, _, err = cli("repair", FUSED, tmp_path / "out.onnx", "--no-verify", "--report", tmp_path / "r.html")
    assert code == 0 and "cannot write" in err and (tmp_path / "out.onnx").exists()


def test_a_read_only_output_stays(cli, tmp_path):
    (tmp_path / "out.onnx").touch(0o444)
    code, _, err = cli("repair", FUSED, tmp_path / "out.onnx")
    assert code == 2 and "read-only" in err and (tmp_path / "out.onnx").read_bytes() == b""


def test_choices_take_any_case(cli):
    assert json.loads(cli("check", FUSED, "--format", "JSON", "--device", "CPU").out)["exit_code"] == 1


def test_the_pre_commit_hook_checks_models_only(cli):
    (hook,) = yaml.safe_load((FIXTURES.parent / ".pre-commit-hooks.yaml").read_text())
    names = ["a/m.onnx", "M.ONNX", "m.onnxtxt", "m.onnx.data", "config.json"]
    assert [name for name in names if re.search(hook["files"], name)] == names[:3]
    program, *arguments = hook["entry"].split()
    assert program == "onnxfix" and cli(*arguments, "--target", "cuda@1.20+", FUSED).code == 1
