"""The tensorrt target, held to the real parser and builder. No engine runs."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfix
from onnxfix.legality import RUNTIMES, Effect, check
from onnxfix.legality.quirk import Basis, quirks_of
from onnxfix.runtimes import RunFailure
from onnxfix.runtimes.install import environments
from onnxfix.runtimes.tensorrt import engines, installation, table
from tests.helpers import FIXTURES, ops, parse, random_feeds, saved
from tests.test_fixtures import REPAIRED, Fixture, each

QUIRKS = quirks_of(RUNTIMES["tensorrt"])
LAYERS = ("Conv", "Gemm", "MatMul")
NEGATION = "g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }"
ANTIALIAS = """g (float[1, 1, 8, 8] x) => (float[1, 1, 4, 4] y) <int64[4] sizes = {1, 1, 4, 4}> {
    a = Abs(x)  b = Resize<mode = "linear", antialias = 1>(a, , , sizes)  y = Neg(b) }"""
ATTENTION = """g (float[1, 2, 3, 8] q, float[1, 2, 3, 8] k) => (float[1, 2, 3, 8] y) {
    v = Neg(k)  a = Attention(q, k, v)  y = Abs(a) }"""


@pytest.fixture(scope="module")
def builder():
    if (environment := installation.cached(table.version())) is None:
        pytest.skip("needs TensorRT for RTX, which `onnxfix check MODEL --target tensorrt --prove` fetches")
    with installation.EngineBuilder(environment) as started:
        yield started


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Returns what would have been installed."""
    asked = []

    def refuse(name, *_, **__):
        asked.append(name)
        raise environments.Unavailable("no network")

    monkeypatch.setenv("ONNXFIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(environments, "install", refuse)
    monkeypatch.setattr(engines.importlib.util, "find_spec", _without_tensorrt(engines.importlib.util.find_spec))
    return asked


def _without_tensorrt(find_spec):
    return lambda name, *rest: None if name.startswith("tensorrt") else find_spec(name, *rest)


def built(result):
    return [claim.holds for claim in result.verification.claims if claim.kind == "built-tensorrt"]


@pytest.mark.parametrize("quirk", [q for q in QUIRKS if q.basis == Basis.MEASURED], ids=lambda q: q.message[9:70])
def test_a_quirk_shows_and_its_repair_builds(quirk, builder, tmp_path):
    model, feed = quirk.example.model(), quirk.example.feeds()
    path = saved(model, tmp_path / "example.onnx")
    if quirk.effect == Effect.FAILS:
        with pytest.raises(RunFailure):
            builder.build(path, feed, feed)
    else:
        outputs = quirk.example.expected() or ReferenceEvaluator(model).run(None, feed)
        assert builder.build(path, feed, feed) != [list(output.shape) for output in outputs]
    if (result := onnxfix.repair(model, target="tensorrt", verify=False)).ok:
        assert builder.build(result.save(tmp_path / "repaired.onnx"), feed, feed)


@each([path for path in REPAIRED if "tensorrt" in Fixture(path).target])
def test_a_fixture_builds_only_once_it_is_repaired(path, builder, tmp_path):
    fixture = Fixture(path)
    feed = random_feeds(fixture.model, **fixture.literal("inputs"))
    least, most = {
        "always-squeeze": (feed, {"x": np.zeros((2, 3, 2))}),
        "name-sizes-apart": ({"x": np.zeros((1, 3, 2, 4))},) * 2,
        "state-squeezed-axes": ({"x": np.zeros((1, 1, 4))},) * 2,
    }.get(fixture.pass_name, (feed, feed))
    with pytest.raises(RunFailure):
        builder.build(saved(fixture.model, tmp_path / "original.onnx"), least, most)
    feed = most if fixture.pass_name == "name-sizes-apart" else feed  # the original takes square images too
    assert builder.build(fixture.repair(fixture.model).save(tmp_path / "repaired.onnx"), feed, feed)


@pytest.mark.parametrize(
    ("fixture", "kept"),
    [
        ("around-128", {"QuantizeLinear": 1, "DequantizeLinear": 2}),
        ("offset", {"QuantizeLinear": 2, "DequantizeLinear": 4}),
        ("asymmetric", {"QuantizeLinear": 1, "DequantizeLinear": 2}),
    ],
)
def test_a_layer_stays_quantized(fixture, kept):
    given = Fixture(FIXTURES / "passes" / "symmetric-quantizers" / f"{fixture}.onnxtxt")
    model = given.repair(given.model).model
    assert kept.items() <= ops(model).items()
    producers = {node.output[0]: node.op_type for node in model.graph.node}
    # A copy keeps the CPU from saturating. TensorRT removes it, and builds the same kernels.
    copies = [node for node in model.graph.node if node.op_type == "Concat" and len(node.input) == 1]
    assert len(copies) == (fixture == "asymmetric")
    producers |= {node.output[0]: producers[node.input[0]] for node in copies}
    read = [[producers.get(name) for name in node.input[:2]] for node in model.graph.node if node.op_type in LAYERS]
    assert read.count(["DequantizeLinear"] * 2) == kept["QuantizeLinear"]


def test_four_bit_weights_stay_four_bits_wide():
    given = Fixture(FIXTURES / "passes" / "symmetric-quantizers" / "blocks.onnxtxt")
    types = {weight.data_type for weight in given.repair(given.model).model.graph.initializer}
    assert types == {onnx.TensorProto.INT4, onnx.TensorProto.FLOAT}


def test_the_report_says_when_a_layer_leaves_the_integers():
    given = Fixture(FIXTURES / "passes" / "symmetric-quantizers" / "fed-zero-point.onnxtxt")
    fixes = [finding.fix for finding in given.repair(given.model).fixed if finding.kind == "quantized-form"]
    assert any("no longer runs in integers" in fix.description for fix in fixes)
    assert not any(fix.lossy for fix in fixes)


def test_an_input_without_a_shape_needs_one_frozen():
    model = parse("g (float[] x) => (float[] y) { y = Neg(x) }")
    (finding,) = onnxfix.check(model, target="tensorrt").remaining
    assert "--freeze-shape" in finding.message
    assert onnxfix.repair(model, target="tensorrt", freeze_shapes={"x": [2, 3]}, verify=False).ok


@pytest.mark.parametrize("flags", [[], ["--no-prove"]])
def test_without_tensorrt_no_engine_is_claimed(empty_cache, cli, tmp_path, flags):
    model = saved(parse(NEGATION), tmp_path / "in.onnx")
    code, out, _ = cli("repair", model, tmp_path / "out.onnx", "-t", "tensorrt", *flags)
    assert code == 0 and bool(empty_cache) != bool(flags) and "Could not try tensorrt" in out.splitlines()[-1]
    assert "build an engine  not done" in out and "It was judged by onnxfix's tables alone." in out.splitlines()[-1]


@pytest.mark.skipif(sys.platform == "darwin", reason="TensorRT for RTX is not made for macOS")
def test_prove_states_the_size_and_the_licence_first(cli, tmp_path, monkeypatch):
    def offline(*_):
        raise environments.Unavailable("no network")

    monkeypatch.setenv("ONNXFIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(environments, "_fill", offline)
    monkeypatch.setattr(engines.importlib.util, "find_spec", _without_tensorrt(engines.importlib.util.find_spec))
    code, _, err = cli("check", saved(parse(NEGATION), tmp_path / "in.onnx"), "-t", "tensorrt", "--prove")
    assert code == 2 and f"tensorrt-rtx-{table.version()}" in err
    assert err.index("115 MB") < err.index("NVIDIA's own licence") < err.index("no network")


def test_the_claim_is_built_and_names_the_tensorrt(builder, cli, tmp_path):
    path = saved(parse(NEGATION), tmp_path / "in.onnx")
    python = installation.cached(table.version()).python  # it has no ONNX Runtime
    code, out, _ = cli("check", path, "-t", "tensorrt", "--python", python, "--format", "json")
    verification = json.loads(out)["models"][0]["verification"]
    assert code == 0 and verification["worth"] == f"built, but not run, in tensorrt@{table.version()}"
    assert f"builds an engine for TensorRT (TensorRT for RTX {table.version()})" in verification["summary"]


def test_the_profile_spans_whole_feeds():
    feeds = [{"x": np.zeros((rows, columns))} for rows, columns in [(2, 3), (1, 9), (1, 2), (4, 3)]]
    assert [feed["x"].shape for feed in engines.profile(feeds)] == [(1, 2), (4, 3)]


def test_shape_sets_the_profile(builder):
    model = parse("g (float[n] x) => (float[n] y, int64[n] at) { k = Shape(x) y, at = TopK(x, k) }")
    assert built(onnxfix.repair(model, target="tensorrt", prove=True, shapes={"n": 100})) == [True]
    too_long = onnxfix.repair(model, target="tensorrt", prove=True, shapes={"n": 5000})
    assert built(too_long) == [False] and not too_long.ok and "TopK" in too_long.remaining[0].message
    assert too_long.verification.worth == f"refused by tensorrt@{table.version()}"


def test_a_failure_for_a_range_of_sizes_names_the_option_that_helps(builder):
    text = """g (float[n, m] x, bool c) => (float[n, k] y) {
        y = If<then_branch = a () => (float[n, k] t) { t = Concat<axis = 1>(x, x) },
               else_branch = b () => (float[n, m] e) { e = Neg(x) }>(c) }"""
    feeds = [{"x": np.ones((size, size + 1), "f4"), "c": np.array(size == 2)} for size in (2, 3)]
    (finding,) = onnxfix.repair(parse(text), target="tensorrt", prove=True, inputs=feeds).remaining
    assert finding.message.endswith("fails on If") and "--freeze-shape" in finding.error
    assert built(onnxfix.repair(parse(text), target="tensorrt", prove=True, freeze_shapes={"x": [2, 3]})) == [True]


@pytest.mark.parametrize(("text", "op"), [(ANTIALIAS, "Resize"), (ATTENTION, "Attention")], ids=["parser", "builder"])
def test_a_failure_that_the_tables_miss_is_found_and_cured(text, op, builder, monkeypatch):
    monkeypatch.setattr(check, "table_problems", lambda *_: [])
    monkeypatch.setattr(check, "quirks_by_op", lambda *_: {})
    result = onnxfix.repair(parse(text, 23, 11), target="tensorrt", prove=True)
    assert result.ok and built(result) == [True] and op not in ops(result.model)
    assert result.fixed[0].message == f"TensorRT for RTX {table.version()} fails on {op}"
