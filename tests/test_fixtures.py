"""Puts every pass's fixtures through the same checks. `fixtures/README.md` describes their format."""

import ast
import contextlib
import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfix
from onnxfix.legality import STANDARD, Target
from onnxfix.legality.kinds import OBSERVED
from onnxfix.passes import built_in
from onnxfix.rewrite import Cleanup
from onnxfix.runtimes import RunFailure, outputs_of
from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.runtimes.ort.webgpu.adapters import WEBGPU
from tests.helpers import FIXTURES, NEWEST, OLD, assert_same, random_feeds, run, saved

PATHS = sorted(path for path in (FIXTURES / "passes").glob("*/*.onnxtxt") if ".reference" not in path.suffixes)
# The text format cannot hold their faults.
TESTED_WITH_FILES = {"rewrite-storage", "inline-shape-tensors", "split-large-weight"}
# These fire only for runtimes that are probed.
TESTED_WITH_A_TOY = set(
    """accept-rounding embed-weights fold-constants fuse-gelu inline-functions name-dynamic-sizes respell-defaults
    cast-by-way-of-int32 compute-empty-outputs
    copy-shared-constants restate-shapes name-nameless-nodes scale-into-float16""".split()
)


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

    @property
    def tolerance(self):
        return float(self.settings.get("tolerance", 1e-5))

    @property
    def meaning(self):
        twin = self.path.with_suffix(".reference.onnxtxt")
        return onnx.parser.parse_model(twin.read_text()) if twin.exists() else self.model

    def repair(self, model, *targets):
        return onnxfix.repair(model, target=[*self.target, *targets], verify=False, **self.options)

    def expected(self, feeds):
        if self.settings.get("oracle") == "onnx":
            return ReferenceEvaluator(self.meaning).run(None, feeds)
        return run(self.meaning, feeds)


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.stem}")


REFUSED = [path for path in PATHS if "# refused:" in path.read_text()]
REPAIRED = [path for path in PATHS if path not in REFUSED]


def interface(model):
    return [(info.name, info.type) for info in (*model.graph.input, *model.graph.output)]


def test_every_pass_has_a_fixture():
    silent = {p.name for p in built_in().passes if isinstance(p, Cleanup)}
    experiments = {p.name for p in built_in().node_passes if p.only_for == OBSERVED}  # see passes/test_other_forms.py
    names = {found.name for found in built_in().passes} - silent - experiments - TESTED_WITH_FILES - TESTED_WITH_A_TOY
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
    if onnxfix.check(model, target="onnx").ok or STANDARD in Target.parse(fixture.target).releases:
        onnx.checker.check_model(model, full_check=True)
    feeds = random_feeds(model, **fixture.literal("inputs"))
    assert_same(run(model, feeds), fixture.expected(feeds), fixture.tolerance)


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
    written = result.save(tmp_path / "repaired.onnx")
    feeds = random_feeds(result.model, **fixture.literal("inputs"))
    for provider, version in real_runtimes(path):
        assert release(version).place(written, provider).stranded == {}
        if provider == "cpu":
            (outputs,) = release(version).run(written, [feeds])
            assert_same(outputs, fixture.expected(feeds), fixture.tolerance)


@each([path for path in REPAIRED if Fixture(path).target == [WEBGPU.name]])
def test_repair_on_webgpu(path, webgpu, tmp_path):
    fixture = Fixture(path)
    written = fixture.repair(fixture.model).save(tmp_path / "repaired.onnx")
    feeds = random_feeds(fixture.model, **fixture.literal("inputs"))
    assert not webgpu.place(written, WEBGPU).read_backs
    assert_same(outputs_of(*webgpu.run(written, [feeds], WEBGPU)), fixture.expected(feeds), fixture.tolerance)


@pytest.fixture(scope="module")
def installed():
    """In a process of its own, since an empty tensor makes some kernels kill theirs."""
    with OrtProcess() as runner:
        yield runner


def empty_batches(model, feeds):
    """The feeds again for each dynamic leading dimension, with that dimension 0 wherever it occurs."""
    names = {
        info.name: [None if d.HasField("dim_value") else d.dim_param for d in info.type.tensor_type.shape.dim]
        for info in model.graph.input
    }
    for batch in sorted({axes[0] for axes in names.values() if axes} - {None}):
        cuts = {name: [slice(0 if axis == batch else None) for axis in axes] for name, axes in names.items()}
        yield {name: array[(*cuts[name], ...)] for name, array in feeds.items()}


def with_nan(feeds):
    for name in [name for name, array in feeds.items() if array.dtype.kind == "f" and array.size > 1][:1]:
        spoilt = feeds[name].copy()
        spoilt.flat[[0, spoilt.size // 2]] = np.nan
        yield feeds | {name: spoilt}


def assert_same_when_optimized(fixture, model, runner, unusual, installed, folder):
    """On ordinary inputs, on empty batches, and on the `unusual` ones, as far as the original takes them."""
    feeds = random_feeds(model, **fixture.literal("inputs"))
    cases = [(feeds, fixture.expected(feeds))]
    original = saved(fixture.meaning, folder / "original.onnx")
    for other in (*(() if "nonempty" in fixture.settings else empty_batches(model, feeds)), *unusual(feeds)):
        with contextlib.suppress(RunFailure, TypeError, ValueError):
            by_onnx = fixture.settings.get("oracle") == "onnx"
            want = fixture.expected(other) if by_onnx else outputs_of(*installed.run(original, [other], level="none"))
            cases.append((other, want))
    runs = runner.run(saved(model, folder / "repaired.onnx"), [given for given, _ in cases])
    for got, (_, want) in zip(runs, cases, strict=True):
        assert_same(outputs_of(got), want, fixture.tolerance)


@each(REPAIRED)
def test_repair_survives_the_installed_optimizer(path, installed, tmp_path):
    fixture = Fixture(path)
    result = fixture.repair(fixture.model)
    is_announced = any(finding.fix.caveat or finding.fix.loss for finding in result.fixed)
    unusual = (lambda _: ()) if is_announced or "finite" in fixture.settings else with_nan
    assert_same_when_optimized(fixture, result.model, installed, unusual, installed, tmp_path)


@each(REPAIRED)
def test_repair_survives_the_old_optimizer(path, release, installed, tmp_path):
    fixture = Fixture(path)
    result = fixture.repair(fixture.model, f"cpu@{OLD}", f"cuda@{OLD}")
    if not result.ok:
        result = fixture.repair(fixture.model, f"cpu@{OLD}")
    if not result.ok:
        pytest.skip(f"{OLD} cannot run it: {result.remaining[0].message}")
    assert_same_when_optimized(fixture, result.model, release(OLD), lambda _: (), installed, tmp_path)
