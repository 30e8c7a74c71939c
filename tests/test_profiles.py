"""`onnxfix learn`, and repairs by a profile alone."""

import json

import jsonschema
import pytest

import onnxfix
from onnxfix.legality import RUNTIMES, Effect, profile
from onnxfix.legality.example import Example
from onnxfix.probing import corpus
from onnxfix.probing.induction import Trial, entry_of
from tests.helpers import FIXTURES, ops, opset, parse, saved
from tests.test_any_runtime import SOFTSIGN, assert_repaired, toy  # noqa: F401, since it is a fixture

STORED = FIXTURES / "formats" / "profile-1.json"
SCHEMA = json.loads(profile.SCHEMA.read_text())


@pytest.fixture
def few_cases(monkeypatch):
    nodes = ["Softsign(x)", "Relu(x)", "Abs(x)", "Add(x, x)", "Div(x, x)", "LeakyRelu(x)", "Elu(x)"]
    examples = [Example(17, f"(float[2, 4] x) => (y) {{ y = {node} }}") for node in nodes]
    monkeypatch.setattr(corpus, "cases", lambda: [corpus.Case(one.model(), one.feeds()) for one in examples])
    monkeypatch.setattr(corpus, "conversions", list)


def test_a_profile_is_learned_once_and_serves_without_the_runtime(toy, few_cases, cli, tmp_path):  # noqa: F811
    runner = toy.having(refuses=["Softsign"], confuses={"Elu": "Relu"}, lacks=["defaults", "double"], opsets=[13, 16])
    code, out, _ = cli("learn", path := tmp_path / "new" / "toy, v2.json", "--runner", runner)
    assert code == 0 and out.startswith("toy runner.py loads opsets 13 to 16, and takes ")
    content = json.loads(path.read_text())
    jsonschema.validate(content, SCHEMA)
    assert tmp_path.name not in path.read_text() and "double" in content["lacks"]
    assert content["operators"]["Softsign-1"] == {"refuses": [""]}
    assert content["operators"]["Elu-6"] == {"wrong": [""]}
    assert content["operators"]["LeakyRelu-16"]["refuses"] == ["alpha:omitted"]
    assert content["operators"]["Abs-13"]["types"]["T"].startswith("float float16 int16")
    runner.unlink()
    source = saved(parse(SOFTSIGN), tmp_path / "in.onnx")
    code, out, _ = cli("repair", source, tmp_path / "out.onnx", "--target", path)
    assert code == 0 and "It was judged by the profile alone." in out.splitlines()[-1]
    assert "Softsign" in out and cli("check", tmp_path / "out.onnx", "--target", path).code == 0


def test_a_profile_that_ran_out_of_time_says_so(toy, few_cases, cli, tmp_path):  # noqa: F811
    code, out, _ = cli("learn", tmp_path / "toy.json", "--runner", toy.having(), "--time-limit", 0)
    assert code == 1 and "unfinished" in out
    report = onnxfix.check(parse(SOFTSIGN), target=tmp_path / "toy.json")
    assert not report.ok and "is unfinished" in report.notes[0]
    (tmp_path / "toy.json").write_text(STORED.read_text())
    assert cli("learn", tmp_path / "toy.json", "--runner", toy.script, "--time-limit", 0).code == 2
    assert (tmp_path / "toy.json").read_text() == STORED.read_text()


def test_a_broken_runner_leaves_the_earlier_profile(toy, cli, tmp_path):  # noqa: F811
    toy.script.write_text("def run(path, inputs): raise OSError('no device')")
    (path := tmp_path / "toy.json").write_text("earlier")
    assert cli("learn", path, "--runner", toy.script).code == 2 and path.read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["out.onnx", "--runner", "run.py"], "ends in .json"), (["p.json"], "takes one runtime")],
)
def test_learn_names_mistakes(cli, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    code, _, err = cli("learn", *arguments)
    assert code == 2 and cause in err and not list(tmp_path.iterdir())


def test_a_stored_profile_of_format_1_still_means_the_same():
    pool = "MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>"
    model = parse(f"g (float[1, 1, 4, 4] x) => (float[1, 1, 2, 2] y) {{ h = Softsign(x)  y = {pool}(h) }}", 17, 10)
    messages = {finding.message for finding in onnxfix.check(model, target=STORED).remaining}
    assert messages >= {"opset 17 is too new", "IR version 10 is too new"}
    result = onnxfix.repair(model, target=STORED)
    assert_repaired(result, model)
    assert (opset(result.model), result.model.ir_version) == (16, 8) and "Softsign" not in ops(result.model)
    assert not [a for node in result.model.graph.node for a in node.attribute if a.name == "ceil_mode" and a.i]


def test_what_a_profile_does_not_list_is_refused():
    for text in ("(float[2] x) => (int64[1, ?] y) { y = NonZero(x) }", "(double[2] x) => (double[2] y) { y = Abs(x) }"):
        assert not onnxfix.repair(parse(f"g {text}", 16), target=STORED, verify=False).ok


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read the profile"),
        ("{", "it is not JSON"),
        ('{"format_version": 2}', "needs a newer onnxfix"),
        ((FIXTURES / "formats" / "report-1.json").read_text(), "is not a profile that `onnxfix learn` wrote"),
        (STORED.read_text().replace("[7, 16]", '"16"'), "$.opsets"),
    ],
    ids=["absent", "cut", "newer", "report", "edited"],
)
def test_a_bad_profile_is_named(tmp_path, text, cause):
    if text:
        (tmp_path / "p.json").write_text(text)
    with pytest.raises(onnxfix.OnnxfixError) as error:
        onnxfix.check(parse(SOFTSIGN), target=tmp_path / "p.json")
    assert cause in str(error.value)


def test_a_profile_saved_by_a_windows_shell_is_read(tmp_path):
    (tmp_path / "P.JSON").write_text(STORED.read_text(), encoding="utf-16", newline="\r\n")
    assert onnxfix.repair(parse(SOFTSIGN), target=tmp_path / "P.JSON", verify=False).ok


def test_rules_blame_the_traits_that_never_worked():
    def trial(traits, effect=None, dtype="float"):
        return Trial(frozenset([("T", dtype)]), frozenset([f"T={dtype}", *traits.split()]), effect)

    working = [trial("mode=linear rank=4"), trial("mode=cubic rank=4"), trial("mode=linear rank=3", dtype="int32")]
    failing = [
        trial("mode=linear rank=4 antialias=1", Effect.WRONG),
        trial("mode=cubic rank=4 antialias=1", Effect.WRONG),
        trial("mode=cubic rank=3", Effect.FAILS, "int32"),
        trial("mode=linear rank=4", Effect.FAILS, "double"),
    ]
    assert entry_of([*working, *failing]) == {
        "types": {"T": "float int32"},
        "refuses": ["T=int32 mode=cubic", "mode=cubic rank=3"],
        "wrong": ["antialias=1"],
    }


def test_the_shipped_profiles_fit_the_schema():
    paths = [path for runtime in RUNTIMES.values() for path in map(runtime.profile, runtime.versions) if path]
    assert len(paths) == 6
    for content in (json.loads(path.read_text()) for path in paths):
        jsonschema.validate(content, SCHEMA)
        assert content["complete"] and content["checks_numbers"]
