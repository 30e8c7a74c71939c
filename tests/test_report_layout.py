"""What a person reads: each thing once, the targets' trials as a table, and what to do next."""

from types import SimpleNamespace

import numpy as np
import pytest

from onnxfix.report import wording
from tests.helpers import parse, saved


@pytest.fixture
def report(cli, tmp_path):
    def printed(nodes, *options, command="repair", outputs="float[n, 4] y"):
        source = saved(parse(f"g (float[n, 4] x) => ({outputs}) {{ {nodes} }}", 20, 9, acme=1), tmp_path / "in.onnx")
        return cli(command, source, *[tmp_path / "out.onnx"] * (command == "repair"), *options).out

    return printed


def test_findings_with_one_cure_are_printed_once(report):
    nodes = "e = Equal(x, x) c = Cast<to = 1>(e) s = Shape(c) z = ConstantOfShape(s) y = Add(z, c)"
    printed = report(nodes, "--target", "cuda@1.17", "--no-verify")
    assert printed.count("has no CUDA kernel") > 1
    assert printed.count("Moved the model from opset") == printed.count("need no repair") == 1


def test_the_table_of_trials_has_only_the_target(report):
    lines = report("y = Relu(x)", "--target", "cpu").splitlines()
    heading, *rows = lines[lines.index("verified    passed") + 1 : -2]
    assert heading.split() == "runtime what was done result".split()
    assert [row.split()[0][:4] for row in rows] == ["cpu@"] and "outputs match" in rows[0]
    assert lines[-1].endswith("You can deploy it.")


@pytest.mark.parametrize(
    ("nodes", "options", "advice"),
    [
        ("r = Relu(x) y = acme.Own(r)", ["--no-verify"], "Next, repair it with --outputs r."),
        ("y = acme.Own(x)", ["--no-verify"], "Next, change the model"),
        ("y = Sub(x, x)", [], "Next, check it on real data"),
    ],
)
def test_the_last_line_says_what_to_do(nodes, options, advice, report):
    assert advice in report(nodes, *options).splitlines()[-1]


def test_github_gets_the_worst_annotations_and_the_count_of_the_rest(report):
    nodes = " ".join(f"v{at + 1} = acme.Op{at}(v{at})" for at in range(14))
    lines = report(f"v0 = Relu(x) {nodes} y = Relu(v14)", "--format", "github", command="check").splitlines()
    errors = [line for line in lines if line.startswith("::error")]
    assert len(errors) == 10 and "5 more errors" in errors[-1]
    assert sum("is not registered" in line for line in lines) == 14


def test_help_shows_the_common_options_first(cli):
    printed = cli("repair", "--help").out
    places = [printed.index(option) for option in ("--target", "--allow-lossy", "--inputs", "--runner", "--block-size")]
    assert places == sorted(places)


@pytest.mark.parametrize("command", ["repair", "check", "verify", "batch", "learn", "cache"])
def test_help_shows_no_value_after_a_switch(cli, command):
    lines = cli(command, "--help").out.splitlines()
    assert any("--help" in line for line in lines)
    assert not [line for line in lines if "<bool>" in line and "--help" not in line]


def test_a_place_is_named_once():
    finding = SimpleNamespace(where=("gru", "gru", "a", "gru", "b", "c", "c"))
    assert wording.places(finding) == "gru, a, b and 1 more"


def test_float16_is_not_called_ready_without_real_inputs(report, tmp_path):
    np.savez(tmp_path / "real.npz", x=np.float32([[1, -2, 3, 4]]))
    nodes, options = "a = Tanh(x) b = Mul(a, x) y = Add(b, x)", ["--float16", "--no-prove", "-t", "cpu"]
    assert report(nodes, *options).endswith("can overflow float16.\n")
    assert "overflow" not in report(nodes, *options, "--inputs", tmp_path / "real.npz").splitlines()[-1]
