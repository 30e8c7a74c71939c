"""A bug in a user's own pass, a text model in another encoding, and a cache folder that holds the user's own files."""

import runpy

import onnx
import pytest

import onnxfix
from onnxfix.errors import InternalError, Unavailable
from onnxfix.runtimes.install import cache
from onnxfix.runtimes.install.package_index import users_index
from onnxfix.runtimes.install.tools import Deadline
from tests.helpers import ops, parse, saved

MODEL = parse("g (float[n] x) => (float[n] y) { t = Sin(x) y = acme.Smooth(t) }", acme=1)
HEADER = """
import onnxfix
from onnxfix.legality import Effect, Problem
from onnxfix.rewrite import Defect, repairs
from onnxscript.rewriter.pattern import RewriteRule, RewriteRuleClassBase, RewriteRuleSet

def bug(*_, **__):
    raise FileNotFoundError("planted")

def sine(op, x):
    return op.Sin(x)
"""
NODE_PASSES = {
    "function": "@onnxfix.rewrites('acme::Smooth', opset=13)\ndef mine(op, node): bug()",
    "generator": "@onnxfix.rewrites('acme::Smooth')\ndef mine(op, node): yield bug()",
}
MODEL_PASSES = {
    "rule's check": "mine = RewriteRule(sine, sine, bug, name='mine')",
    "rule's rewrite": "mine = RewriteRule(sine, bug, name='mine')",
    "rule's visitor": "mine = RewriteRule(sine, sine, name='mine', graph_pre_visitor=bug)",
    "rule set": "mine = RewriteRuleSet([RewriteRule(sine, bug, name='mine')])",
    "rule class": (
        "class Rule(RewriteRuleClassBase):\n pattern, rewrite = staticmethod(sine), bug\nmine = Rule.rule(name='mine')"
    ),
    "search": "@repairs\ndef mine(context): bug()",
    "mend": "@repairs\ndef mine(context): yield Defect(Problem('mine', 'a fault', Effect.FAILS), mend=bug)",
}
SAID = "the pass mine raised FileNotFoundError('planted') at acme.py:"


def plugin(folder, code):
    (folder / "acme.py").write_text(HEADER + code)
    return folder / "acme.py"


def defined(folder, code):
    return runpy.run_path(str(plugin(folder, code)))["mine"]


@pytest.mark.parametrize("form", NODE_PASSES | MODEL_PASSES)
def test_the_command_line_names_the_pass_that_raised(form, cli, tmp_path):
    model, flags = saved(MODEL, tmp_path / "in.onnx"), ("--no-verify", "--plugin", tmp_path / "acme.py")
    plugin(tmp_path, (NODE_PASSES | MODEL_PASSES)[form])
    code, out, err = cli("repair", model, tmp_path / "out.onnx", *flags)
    said = " ".join((out + err).split())
    assert code == (1 if form in NODE_PASSES else 2) and said.count(SAID) == 1
    assert "internal error" not in said and "Please report" not in said
    with pytest.raises(FileNotFoundError, match="planted"):
        cli("repair", model, tmp_path / "out.onnx", *flags, "--debug")


@pytest.mark.parametrize("form", NODE_PASSES)
def test_a_node_pass_that_raises_is_the_reason_of_a_finding(form, tmp_path):
    (left,) = onnxfix.repair(MODEL, passes=[defined(tmp_path, NODE_PASSES[form])], verify=False).remaining
    assert SAID in left.reason


@pytest.mark.parametrize("form", MODEL_PASSES)
def test_a_rule_or_model_pass_that_raises_stops_the_repair(form, tmp_path):
    with pytest.raises(onnxfix.OnnxfixError) as raised:
        onnxfix.repair(MODEL, passes=[defined(tmp_path, MODEL_PASSES[form])], verify=False)
    assert SAID in str(raised.value) and not isinstance(raised.value, InternalError)
    assert isinstance(raised.value.__cause__, FileNotFoundError)


def test_a_pass_that_raised_is_named_though_a_built_in_pass_repairs_the_node(tmp_path):
    mine = defined(tmp_path, NODE_PASSES["function"].replace("'acme::Smooth', opset=13", "'Gelu'"))
    model = parse("g (float[n] x) => (float[n] y) { y = Gelu(x) }", 20)
    result = onnxfix.repair(model, "cpu@1.16", passes=[mine], verify=False)
    assert result.ok and "Gelu" not in ops(result.model)
    for report in (result, onnxfix.check(model, "cpu@1.16", passes=[mine], prove=False)):
        assert sum(SAID in note for note in report.notes) == 1


def test_a_pass_that_returns_no_value_is_named():
    @onnxfix.rewrites("acme::Smooth")
    def forgetful(op, node):
        op.Tanh(node.inputs[0])

    (left,) = onnxfix.repair(MODEL, passes=[forgetful], verify=False).remaining
    assert "the pass forgetful raised TypeError" in left.reason


def text_model(folder, suffix, encoding):
    model = parse("g (float[n] x) => (float[n] y) { y = Sin(x) }")
    model.doc_string = "café"
    text = saved(model, folder / f"model{suffix}").read_text(encoding="utf-8")
    (path := folder / f"encoded{suffix}").write_bytes(text.encode(encoding))
    return path


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".onnxjson"])
def test_a_text_model_is_utf_8_with_or_without_a_byte_order_mark(suffix, cli, tmp_path):
    for encoding in ("utf-8", "utf-8-sig"):
        assert cli("repair", text_model(tmp_path, suffix, encoding), tmp_path / "out.onnx", "--no-verify").code == 0
        assert onnx.load(tmp_path / "out.onnx").doc_string == "café"
    for encoding in ("utf-16", "utf-32", *["cp1252"] * (suffix == ".onnxtxt")):  # the other formats escape the accent
        code, _, err = cli("check", text_model(tmp_path, suffix, encoding))
        assert code == 2 and "is not UTF-8 text" in err and "Save it as UTF-8" in err


def test_uvs_settings_are_utf_8_too(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CONFIG_FILE", str(settings := tmp_path / "uv.toml"))
    settings.write_text("no-index = true", encoding="utf-8-sig")
    assert users_index().links_only
    settings.write_text("no-index = true", encoding="utf-16")
    with pytest.raises(Unavailable, match="Save it as UTF-8"):
        users_index()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXFIX_CACHE", str(tmp_path))
    return tmp_path


def provide(entry, during=lambda: None):
    def build():
        entry.mkdir()
        during()
        (entry / cache.READY).touch()

    cache.provide(entry, lambda: False, build, Deadline(5))


def test_the_cache_command_covers_any_runtime_and_nothing_else(cli, folder):
    for name in ("poetry", "onnxruntime-1.18.0"):  # they look like entries, but onnxfix did not make them
        (folder / name).mkdir()
        (folder / name / cache.READY).write_text("yes")
        (folder / f"{name}.lock").touch()
    users_own = set(folder.rglob("*"))
    provide(folder / "toy-v5")
    out = cli("cache").out
    assert "toy-v5" in out and "poetry" not in out and "1.18.0" not in out
    assert cli("cache", "--clear").code == 0
    assert set(folder.rglob("*")) == users_own


def test_a_folder_is_listed_while_it_is_built_and_is_gone_if_that_fails(folder):
    def fail():
        assert cache.entries() == [folder / "toy-v5"]
        raise Unavailable("planted")

    with pytest.raises(Unavailable, match="planted"):
        provide(folder / "toy-v5", fail)
    (folder / "toy-v5").mkdir()  # the user's own
    assert cache.entries() == []


def test_a_folder_from_before_the_markers_is_still_listed(folder):
    (entry := folder / "onnxruntime-1.17.3").mkdir()
    (entry / cache.READY).write_text("0f" * 32)
    (folder / f"{entry.name}.lock").touch()
    assert cache.entries() == [entry]
    (entry / cache.READY).write_text("")  # too little to list it, but it does not block an installation
    assert cache.entries() == []
    provide(entry)
    assert cache.entries() == [entry]
