"""A package adds a runtime by an entry point, and every command works with it. tests/toy_package is that package."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests.helpers import assert_same, ops, parse, random_feeds, run, saved

PACKAGE = Path(__file__).parent / "toy_package"
GATE = "g (float[n] x) => (float[n] y) { y = com.microsoft.QuickGelu(x) }"
WIDE = "g (float[n] x) => (float[m] y) { e = Exp(x) y = Concat<axis = 0>(x, e, x, e, x, e, x) }"


@pytest.fixture
def command(tmp_path):
    def invoke(*arguments, module="onnxfix", has_ort=True):
        folders = [PACKAGE]
        if not has_ort:
            folders.append(tmp_path / "hidden")
            folders[-1].mkdir(exist_ok=True)
            (folders[-1] / "onnxruntime.py").write_text("raise ModuleNotFoundError('No module named onnxruntime')")
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "COLUMNS": "200"}
        call = [sys.executable, "-m", module, *arguments]
        return subprocess.run(call, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)

    return invoke


@pytest.fixture
def repair(command, tmp_path):
    def repaired(model, target, *options, **settings):
        saved(model, tmp_path / "in.onnx")
        done = command("repair", "in.onnx", "out.onnx", "--target", target, "--format", "json", *options, **settings)
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout), onnx.load(tmp_path / "out.onnx")

    return repaired


def test_it_is_listed(command):
    assert "Every node is on Toy's accelerator." in command("targets").stdout


def test_check_goes_by_the_version(command, tmp_path):
    saved(parse("g (float[n] x) => (float[n] y) { y = Tanh(x) }"), tmp_path / "m.onnx")
    old = command("check", "m.onnx", "--target", "toy@4")
    assert old.returncode == 1 and "Tanh" in old.stdout and "ORT" not in old.stdout
    assert command("check", "m.onnx", "--target", "toy@v5").returncode == 0
    assert "older than 4.0" in command("check", "m.onnx", "--target", "toy@3").stderr


def test_a_repair_is_verified_in_it(repair):
    model = parse(GATE, com_microsoft=1)
    code, report, result = repair(model, "toy@5")
    assert code == 0 and ops(result) == {"Mul": 2, "Sigmoid": 1}
    assert "outputs match on Toy (Toy 5.0, toy accelerator" in report["verification"]["summary"]
    assert_same(run(result, random_feeds(model)), run(model, random_feeds(model)))


def test_a_shared_pass_keeps_to_its_own_limit(repair):
    code, _, result = repair(parse(WIDE), "toy@4")
    assert code == 0 and max(len(node.input) for node in result.graph.node) == 3


def test_its_placement_is_reported(repair):
    code, report, _ = repair(parse("g (float[3, 3] x) => (float y) { y = Det(x) }"), "toy")
    (device,) = report["verification"]["devices"]
    assert code == 1 and device["runtime"] == "toy" and device["after"]["stranded"] == {"Det": 1}


def test_a_fault_that_no_table_knows_is_found_and_repaired(repair):
    code, _, result = repair(parse("g (float[n] x) => (float[n] y) { y = Softsign(x) }"), "toy")
    assert code == 0 and "Softsign" not in ops(result)


def test_verification_needs_no_onnx_runtime(repair):
    code, report, _ = repair(parse(WIDE), "toy@4", "--require-verified", "--no-prove", has_ort=False)
    summary = report["verification"]["summary"]
    assert code == 0 and "outputs match on Toy (Toy 4.0" in summary and "match on the CPU" not in summary


def test_recheck_tries_its_quirks(command):
    done = command("toy@4+", module="onnxfix.recheck")
    assert done.returncode == 0, done.stdout + done.stderr
    assert " ".join(done.stdout.split()) == "toy@4.0 1 there, and cured by the repair toy@5.0 1 absent, as listed"


def test_explain_knows_its_messages(command):
    assert "licence has run out" in command("explain", "error TOY-17 at start").stdout
    assert command("explain", "TOY-3: too many operands").stdout.startswith("adapter-limit: ")
