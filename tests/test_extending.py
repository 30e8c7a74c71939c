"""Users' passes and operators, transactions, and onnxfix's own errors."""

import dataclasses
import typing

import onnx
import pytest
from onnxscript.rewriter.pattern import RewriteRule

import onnxfix
from onnxfix import options
from onnxfix.rewrite.planner import Planner
from tests.helpers import FIXTURES, assert_same, ops, parse, random_feeds, run, saved

SMOOTH = parse("g (float[n] x) => (float[n] y) { y = acme.Smooth(x) }", acme=1)
PLUGIN = """
import onnxfix

@onnxfix.rewrites("acme::Smooth", opset=13)
def smooth(op, node):
    return op.%s(node.inputs[0])
"""


@pytest.mark.parametrize("name", ["acme_passes", "acme_passes.py"])
def test_a_plugin_is_a_module_or_a_file(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme_passes.py").write_text(PLUGIN % "Tanh")
    saved(SMOOTH, tmp_path / "in.onnx")
    assert cli("repair", "in.onnx", "out.onnx", "--no-verify").code == 1
    assert cli("repair", "in.onnx", "out.onnx", "--no-verify", "--plugin", name).code == 0
    assert ops(onnx.load("out.onnx")) == {"Tanh": 1}


def test_a_batch_is_redone_when_its_plugin_changes(cli, tmp_path):
    saved(SMOOTH, tmp_path / "in" / "m.onnx")
    for op in ("Tanh", "Sigmoid"):
        (tmp_path / "acme.py").write_text(PLUGIN % op)
        flags = "--no-verify", "--jobs", 1, "--plugin", tmp_path / "acme.py"
        assert cli("batch", tmp_path / "in", tmp_path / "out", *flags).code == 0
        assert ops(onnx.load(tmp_path / "out" / "m.onnx")) == {op: 1}


def test_an_entry_point_loads_passes(tmp_path, monkeypatch):
    (tmp_path / "acme_installed.py").write_text(PLUGIN % "Tanh")
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[onnxfix.plugins]\nacme = acme_installed\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(options, "_installed_plugins", options._installed_plugins.__wrapped__)
    assert onnxfix.repair(SMOOTH, verify=False).ok


@pytest.mark.parametrize(("plugin", "words"), [("no_such_module", "cannot load"), ("json", "defines neither")])
def test_a_bad_plugin_is_one_message(cli, plugin, words):
    code, _, err = cli("check", FIXTURES / "networks", "--plugin", plugin)
    assert code == 2 and words in err


def test_a_custom_operator_is_legal_and_the_rest_is_repaired():
    model = parse("g (float[n] x) => (float[n] y) { t = Gelu(x) y = acme.Smooth(t) }", 20, acme=1)
    result = onnxfix.repair(model, target="cpu@1.16", custom_ops=["acme::Smooth"])
    assert result.ok and result.verification.verdict == "unverified"
    assert ops(result.model)["Smooth"] == 1 and "Gelu" not in ops(result.model)
    with pytest.raises(onnxfix.OnnxfixError, match="DOMAIN::OP"):
        onnxfix.check(model, custom_ops=["Smooth"])


TWO_TYPES = parse("g (float[n] x, double[n] z) => (float[n] a, double[n] b) { a = Sin(x) b = Sin(z) }")


def test_a_rule_is_kept_only_where_it_does_no_harm():
    by_tangent = RewriteRule(lambda op, x: op.Sin(x), lambda op, x: op.Mul(op.Tan(x), op.Cos(x)), name="by-tangent")
    result = onnxfix.repair(TWO_TYPES, target="cpu@1.17", passes=[by_tangent], verify=False)
    assert result.ok and ops(result.model) == {"Sin": 1, "Tan": 1, "Cos": 1, "Mul": 1}
    (left,) = result.remaining
    assert left.where == ("b",) and "would do harm" in left.reason
    assert_same(run(result.model, feeds := random_feeds(TWO_TYPES)), run(TWO_TYPES, feeds))


@pytest.mark.parametrize(
    "replacement",
    [
        lambda op, x: op.Smooth(x, _domain="acme"),
        lambda op, x: op.Cast(x, to=7),
        lambda op, x: op.ReduceSum(x, keepdims=0),
    ],
    ids=["unknown", "type", "rank"],
)
def test_a_rule_that_breaks_a_healthy_model_changes_nothing(replacement):
    result = onnxfix.repair(TWO_TYPES, passes=[RewriteRule(lambda op, x: op.Sin(x), replacement)], verify=False)
    assert result.ok and not result.changed


def test_a_crash_of_onnxfix_is_not_blamed_on_the_model(monkeypatch, cli):
    monkeypatch.setattr(Planner, "best", lambda self: self.planted)
    model = FIXTURES / "cases" / "scatternd_opset16.onnx"
    code, _, err = cli("check", model)
    assert code == 2 and "internal error" in err and "--debug" in err
    with pytest.raises(AttributeError, match="planted"):
        cli("check", model, "--debug")


def test_debug_says_why_a_pass_declined(cli, tmp_path):
    model = saved(parse("g (float[3, 3] x) => (float y) { y = Det(x) }"), tmp_path / "m.onnx")
    assert cli("check", model, "--debug").err.count("no-sensible-rewrite declined Det y: a determinant") == 1
    assert "declined" not in cli("check", model).err


def test_every_option_is_typed():
    fields = {
        field.name for kind in (options.RepairOptions, options.VerifyOptions) for field in dataclasses.fields(kind)
    }
    assert typing.get_type_hints(options.VerifyKeywords).keys() == fields


def test_an_upgrade_is_promised_only_where_the_whole_model_needs_no_repair():
    scatter = "g (float[4] x, int64[1, 1] at, float[1] new) => (float[4] y) { t = ScatterND(x, at, new) y = %s(t) }"
    upgrades = [onnxfix.check(parse(scatter % op), "cuda@1.17").remaining[0].upgrade for op in ("Neg", "Asin")]
    assert upgrades == ["1.18", None]


def test_the_report_says_what_a_repair_costs_another_provider():
    model = FIXTURES / "passes" / "contrib-grid-sample" / "border.onnxtxt"
    result = onnxfix.repair(model, "cuda@1.17", verify=False)
    assert any("worse than the original for onnx: com.microsoft::GridSample" in note for note in result.notes)
