"""Puts every pass's fixtures through the same checks. `fixtures/README.md` describes their format."""

import ast
import re

import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfix
from onnxfix.rewrite import ModelPass, Stage
from onnxfix.rewrite.catalog import built_in
from onnxfix.targets import STANDARD, Target
from tests.helpers import FIXTURES, NEWEST, OLD, assert_same, random_feeds, run

PATHS = sorted(path for path in (FIXTURES / "passes").glob("*/*.onnxtxt") if ".reference" not in path.suffixes)
TESTED_WITH_FILES = {"rewrite-storage", "inline-shape-tensors"}  # the text format cannot hold their faults


class Fixture:
    def __init__(self, path):
        text = path.read_text()
        self.path, self.pass_name = path, path.parent.name
        self.settings = dict(re.findall(r"^# ([a-z]+): (.*)$", text, re.MULTILINE))
        self.model = onnx.parser.parse_model(text)
        self.target = self.settings["target"].split()
        self.options = self.literal("options")

    def literal(self, key):
        return ast.literal_eval(self.settings.get(key, "{}"))

    def repair(self, model):
        return onnxfix.repair(model, target=self.target, verify=False, **self.options)

    def expected(self, feeds):
        twin = self.path.with_suffix(".reference.onnxtxt")
        model = onnx.parser.parse_model(twin.read_text()) if twin.exists() else self.model
        if self.settings.get("oracle") == "onnx":
            return ReferenceEvaluator(model).run(None, feeds)
        return run(model, feeds)


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.stem}")


REFUSED = [path for path in PATHS if "# refused:" in path.read_text()]
REPAIRED = [path for path in PATHS if path not in REFUSED]


def interface(model):
    return [(info.name, info.type) for info in (*model.graph.input, *model.graph.output)]


def test_every_pass_has_a_fixture():
    silent = {p.name for p in built_in().passes if isinstance(p, ModelPass) and p.stage == Stage.TIDY}
    names = {found.name for found in built_in().passes} - silent - TESTED_WITH_FILES
    assert names == {path.parent.name for path in PATHS}


@each(REPAIRED)
def test_repair(path):
    fixture = Fixture(path)
    untouched = fixture.model.SerializeToString()
    result = fixture.repair(fixture.model)
    model = result.model

    assert result.ok, [(finding.message, finding.reason) for finding in result.remaining]
    assert any(fixture.pass_name in finding.fix.passes for finding in result.fixed)
    assert fixture.model.SerializeToString() == untouched
    assert onnxfix.check(model, target=fixture.target).ok
    assert fixture.repair(model).model == model
    if "interface" not in fixture.settings:
        assert interface(model) == interface(fixture.model)
    if onnxfix.check(model, target="onnx").ok or STANDARD in Target.parse(fixture.target).runtimes:
        onnx.checker.check_model(model, full_check=True)
    feeds = random_feeds(model, **fixture.literal("inputs"))
    assert_same(run(model, feeds), fixture.expected(feeds), float(fixture.settings.get("tolerance", 1e-5)))


@each(REFUSED)
def test_refusal(path):
    fixture = Fixture(path)
    result = fixture.repair(fixture.model)
    assert not result.ok
    assert fixture.settings["refused"] in " | ".join(f"{f.message}: {f.reason}" for f in result.remaining)


def real_runtimes(path):
    named = {str(runtime) for runtime in Target.parse(Fixture(path).target).strict}
    releases = {version.rsplit(".", 1)[0]: version for version in (OLD, NEWEST)}
    return [(p, version) for p in ("cpu", "cuda") for minor, version in releases.items() if f"{p}@{minor}" in named]


@each([path for path in REPAIRED if real_runtimes(path)])
def test_repair_in_the_real_release(path, release, tmp_path):
    fixture = Fixture(path)
    result = fixture.repair(fixture.model)
    saved = result.save(tmp_path / "repaired.onnx")
    feeds = random_feeds(result.model, **fixture.literal("inputs"))
    for provider, version in real_runtimes(path):
        assert release(version).place(saved, provider).stranded == {}
        if provider == "cpu":
            (outputs,) = release(version).run(saved, [feeds])
            assert_same(outputs, fixture.expected(feeds), float(fixture.settings.get("tolerance", 1e-5)))
