"""Where nodes and copies fall: the prediction against real sessions, the cuda-graph target, and frozen shapes."""

import os
import subprocess

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import onnxfix
from onnxfix.cli.app import app
from onnxfix.report import as_html
from onnxfix.runtimes import RunFailure
from onnxfix.runtimes.ort.process import Backend
from tests.helpers import FIXTURES, NEWEST, OLD, assert_same, ops, parse, random_feeds, repaired, run, saved

CAPTURED = Backend("cuda", (("enable_cuda_graph", "1"),))
REMEDIES = ("slice-instead-of-gather", "bring-sizes-to-device", "fold-known-sizes")
EXAMPLES = {f"{name}/{p.stem}": p.read_text() for name in REMEDIES for p in (FIXTURES / "passes" / name).iterdir()}
NETWORKS = sorted((FIXTURES / "networks").glob("*.onnx"))
MEAN = EXAMPLES["bring-sizes-to-device/mean"]
BRANCH = EXAMPLES["fold-known-sizes/dynamic-branch"]
RECIPE = (FIXTURES.parent / "docs" / "cuda-graphs.md").read_text().split("```python")[1].split("```")[0]


@pytest.mark.parametrize("version", [OLD, NEWEST])
@pytest.mark.parametrize("name", sorted(EXAMPLES))
def test_copies_are_predicted_and_removed(name, version, release, tmp_path):
    original = saved(parse(EXAMPLES[name]), tmp_path / "original.onnx")
    result = onnxfix.repair(original, f"cuda-graph@{version}", verify=False)
    assert len(result.copies_before) == release(version).place(original, "cuda").copies
    written = result.save(tmp_path / "result.onnx")
    assert result.ok == ("# refused" not in EXAMPLES[name])
    if result.ok:
        assert release(version).place(written, CAPTURED).stranded == {}
    else:
        with pytest.raises(RunFailure, match="cannot use the"):
            release(version).place(written, CAPTURED)


@pytest.mark.parametrize("path", NETWORKS, ids=lambda path: path.stem)
def test_networks_can_be_captured(path, release, tmp_path):
    result = onnxfix.repair(path, f"cuda-graph@{OLD}", verify=False, allow_lossy=True, block_size=8)
    assert result.ok and not result.copies_after
    assert release(OLD).place(result.save(tmp_path / "result.onnx"), CAPTURED).copies == 0


@pytest.mark.parametrize(("version", "copies"), [(OLD, 1), (NEWEST, 0)])
def test_a_size_that_only_newer_releases_infer(version, copies, release, tmp_path):
    model = parse(
        """g (float[2, 3] x) => (float[2, 2] y) {
            e = Einsum<equation = "ik,jk->ij">(x, x) s = Shape(e) f = Cast<to = 1>(s) y = Mul(e, f) }"""
    )
    result = onnxfix.repair(model, f"cuda-graph@{version}", verify=False)
    assert (
        len(result.copies_before) == release(version).place(saved(model, tmp_path / "a.onnx"), "cuda").copies == copies
    )
    assert release(version).place(result.save(tmp_path / "b.onnx"), CAPTURED).copies == 0


def test_a_copy_that_was_there_is_a_hint_for_cuda():
    result = onnxfix.repair(parse(MEAN), "cuda@1.23", verify=False)
    assert result.ok and not result.changed
    assert [(f.kind, f.effect, f.where) for f in result.remaining] == [("copy", "hint", ("f",))]


def test_no_upgrade_is_advised_for_a_copy_that_every_release_makes():
    (finding,) = onnxfix.check(parse(MEAN), "cuda-graph@1.23").remaining
    assert finding.blocking and finding.upgrade is None


def test_a_repair_adds_no_copy(release, tmp_path):
    model = parse(
        """g (float[1, 3, h, w] x) => (float[1, 3, 4, 4] y) <int64[4] sizes = {1, 3, 4, 4}> {
            y = Resize<antialias = 1, mode = "linear">(x, "", "", sizes) }""",
        18,
    )
    placement = release(OLD).place(saved(repaired(model, f"cuda@{OLD}"), tmp_path / "result.onnx"), "cuda")
    assert (placement.stranded, placement.copies) == ({}, 0)


def test_an_input_that_the_host_reads_cannot_be_replayed():
    model = parse("g (float[n] x, int64[1] end) => (float[m] y) <int64[1] zero = {0}> { y = Slice(x, zero, end) }")
    report = onnxfix.check(model, "cuda-graph@1.23")
    assert not report.ok and "--freeze-value end=VALUE" in report.remaining[0].reason
    assert onnxfix.repair(model, "cuda-graph@1.23", freeze_values={"end": 3}, verify=False).ok


def test_a_kernel_that_waits_for_the_gpu_cannot_be_captured():
    model = parse("g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }")
    assert onnxfix.check(model, "cuda@1.23").ok
    assert not onnxfix.check(model, "cuda-graph@1.23").ok


def test_the_page_draws_the_copies():
    page = as_html.page([onnxfix.repair(parse(MEAN), "cuda-graph@1.23", verify=False)])
    assert "before: 1 copy node" in page and "after: 0 copy nodes" in page and "<title>f</title>" in page


def declared_shapes(model):
    infos = (*model.graph.input, *model.graph.output)
    return [[d.dim_param or d.dim_value for d in info.type.tensor_type.shape.dim] for info in infos]


@pytest.mark.parametrize(
    ("shapes", "left", "shape"),
    [({"n": 1}, "Neg", [1, "m"]), ({"x": (2, 3)}, "Abs", [2, 3]), ({"x": np.array([1, 3]), "n": 1}, "Neg", [1, 3])],
)
def test_a_frozen_shape_decides_an_if(shapes, left, shape):
    result = onnxfix.repair(parse(BRANCH), "cuda-graph@1.23", freeze_shapes=shapes, prove=False)
    assert result.ok and result.verification.verdict == "passed"
    assert ops(result.model) == {left: 1}
    assert declared_shapes(result.model) == [shape, shape]


def test_a_frozen_input_fixes_its_named_dimensions_elsewhere():
    model = parse("g (float[n, 2] a, float[n, k] b) => (float[n, w] y) { y = Concat<axis = 1>(a, b) }")
    assert declared_shapes(repaired(model, "cpu", freeze_shapes={"a": (5, 2)})) == [[5, 2], [5, "k"], [5, "w"]]


def test_sizes_are_folded_through_floats():
    model = parse(
        """g (float[n] x) => (float[m] y) <float half = {0.5}, int64[1] zero = {0}> {
            s = Shape(x) f = Cast<to = 1>(s) h = Mul(f, half) c = Ceil(h) end = Cast<to = 7>(c)
            y = Slice(x, zero, end) }"""
    )
    frozen = repaired(model, "cpu", freeze_shapes={"n": 7})
    assert ops(frozen) == {"Slice": 1} and declared_shapes(frozen) == [[7], [4]]
    assert_same(run(frozen, random_feeds(frozen)), run(model, random_feeds(frozen)))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": 1}, "no input or dimension has that name; the model has x, w, k, m, n"),
        ({"x": (2,)}, r"\[2\] contradicts its \[n, k\]"),
        ({"w": (3, 5)}, r"\[3, 5\] contradicts its \[m, 4\]"),
        ({"x": (2, 3), "n": 4}, r"contradicts its \[4, k\]"),
        ({"k": 2, "m": 3}, "MatMul y cannot take these shapes"),
        ({"n": -1}, "takes a size or a shape"),
        ({"n": "2"}, "takes a size or a shape"),
    ],
)
def test_a_shape_that_contradicts_the_model_is_an_error(shapes, message):
    model = parse("g (float[n, k] x, float[m, 4] w) => (float[n, 4] y) { y = MatMul(x, w) }")
    with pytest.raises(onnxfix.OnnxfixError, match=message):
        onnxfix.repair(model, freeze_shapes=shapes)


def test_inputs_have_to_fit_the_frozen_shape():
    with pytest.raises(onnxfix.OnnxfixError, match=r"has the shape \[1, 8\], not \[2, 8\]"):
        onnxfix.repair(parse(MEAN), freeze_shapes={"n": 1}, inputs={"x": np.ones((2, 8), "f4")})


def test_freeze_shape_on_the_command_line(tmp_path):
    source, out = saved(parse(BRANCH), tmp_path / "in.onnx"), tmp_path / "out.onnx"
    done = CliRunner().invoke(app, ["repair", str(source), str(out), "--freeze-shape", "x=1x3", "--no-verify"])
    assert done.exit_code == 0 and "Fixed it at [1, 3]" in done.output
    assert declared_shapes(onnx.load(out)) == [[1, 3], [1, 3]]


def test_the_manuals_recipe_replays_a_repaired_model(gpu, tmp_path, monkeypatch):
    result = onnxfix.repair(parse(MEAN), "cuda-graph", device="cuda")
    assert result.ok and result.verification.verdict == "passed"
    result.save(tmp_path / "captured.onnx")
    monkeypatch.chdir(tmp_path)
    exec(RECIPE, names := {})
    assert_same([names["result"]], run(parse(MEAN), {"x": names["batch"]}))


def test_the_manuals_recipe_gets_through_a_session_on_the_null_device(release, tmp_path):
    saved(repaired(parse(MEAN), f"cuda-graph@{NEWEST}"), tmp_path / "captured.onnx")
    environment = release(NEWEST).environment
    command = [environment.python, "-c", f"{RECIPE}\nprint(session.get_providers()[0], result.shape)"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment.variables, capture_output=True, text=True)
    assert done.stdout.strip() == "CUDAExecutionProvider (4, 8)", done.stderr


def test_verifications_replay_gets_through_a_session_on_the_null_device(release, tmp_path):
    path = saved(repaired(parse(MEAN), f"cuda-graph@{NEWEST}"), tmp_path / "captured.onnx")
    setup = CAPTURED._replace(replays=True)._asdict() | {"model": str(path), "level": "all"}
    (output,) = release(NEWEST).call("replay", setup=setup, feed={"x": np.ones((4, 8), "f4")})
    assert output.shape == (4, 8)
