"""The webgpu target. Each rewrite for it also runs on the real plugin, in test_fixtures.py."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxfix
from onnxfix.graph import Builder
from onnxfix.graph.inference import infer_graph
from onnxfix.graph.spans import span
from onnxfix.legality import RUNTIMES
from onnxfix.recheck.__main__ import quirks_to_try, start_oracle
from onnxfix.recheck.trial import Trial
from onnxfix.runtimes import outputs_of
from onnxfix.runtimes.ort.tables import DATA
from onnxfix.runtimes.ort.webgpu import adapters, generate
from onnxfix.runtimes.ort.webgpu.quirks import adapter_limits
from onnxfix.runtimes.versions import Version
from tests.helpers import FIXTURES, NEWEST, assert_same, ops, parse, random_feeds, run, saved

WEBGPU = RUNTIMES["webgpu"]
SIGN = "g (float[n, 4] x) => (float[n, 4] y) { r = Neg(x) y = Sign(r) }"


def repaired(model, **options):
    return onnxfix.repair(model, target="webgpu", verify=False, **options)


def test_the_table_is_the_plugins(webgpu):
    try:
        read = generate.read_table(webgpu)
    except onnxfix.runtimes.RunFailure as failure:
        pytest.skip(f"only a 64-bit Linux shows the pinned slots: {failure}")
    assert json.loads(json.dumps(read)) == json.loads((DATA / "webgpu" / f"{Version.parse(NEWEST)}.json").read_text())


def test_the_plugin_agrees_with_its_quirks(webgpu, pool):
    own, runner, oracle = quirks_to_try(WEBGPU), WEBGPU.start(pool, NEWEST), start_oracle(pool)
    outcomes = {quirk.message: Trial(quirk, quirk.example, oracle).outcome(runner.release, runner) for quirk in own}
    assert own and not {message: outcome for message, outcome in outcomes.items() if outcome.disagrees}


@pytest.mark.parametrize("name", ["bert", "gpt", "resnet"])
def test_a_network_reads_nothing_back(name, webgpu, tmp_path):
    result = repaired(FIXTURES / "networks" / f"{name}.onnx")
    written, arrays = result.save(tmp_path / "out.onnx"), np.load(FIXTURES / "networks" / f"{name}.npz")
    feeds = {key[3:]: array for key, array in arrays.items() if key.startswith("in:")}
    assert result.ok and not webgpu.place(written, adapters.WEBGPU).read_backs
    expected = [array for key, array in arrays.items() if key.startswith("out:")]
    assert_same(outputs_of(*webgpu.run(written, [feeds], adapters.WEBGPU)), expected, 5e-4)


def test_verification_runs_on_the_adapter_and_names_it(webgpu):
    result = onnxfix.repair(parse(SIGN), target="webgpu")
    adapter = adapters.working_adapter(webgpu)
    assert result.ok and f"outputs match on WebGPU (ORT {NEWEST}, {adapter}" in result.verification.summary
    assert result.verification.worth == f"run in webgpu@{NEWEST}"


def test_verification_sees_a_read_back_in_the_real_session(webgpu):
    result = onnxfix.repair(parse(SIGN), target="webgpu", skip=["sign-by-comparison"])
    assert not result.ok and "leaves 1 Sign, 1 MemcpyToHost on the CPU" in result.verification.summary


def test_without_an_adapter_the_tables_judge(webgpu, monkeypatch, tmp_path):
    if adapters.working_adapter(webgpu) != adapters.SOFTWARE:
        pytest.skip("a GPU cannot be hidden")
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))
    result = onnxfix.repair(parse(SIGN), target="webgpu")
    assert result.ok and f"not run on WebGPU (ORT {NEWEST}): there is no adapter" in result.verification.summary
    assert "lavapipe" in result.verification.summary and "tables alone" in result.verification.worth


def test_without_the_plugin_the_report_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXFIX_CACHE", str(tmp_path))
    monkeypatch.setattr(adapters, "PLUGIN", "no_such_plugin")
    result = onnxfix.repair(parse(SIGN), target="webgpu")
    assert result.ok and "onnxfix[webgpu]" in result.verification.summary


def test_integer_arithmetic_on_shapes_and_inputs_is_left_alone():
    text = """g (int64[n, 4] ids, float[n, 4] x) => (float[n, 4] y) <int64 one = {1}, int64 axis = {1}> {
      sums = CumSum(ids, axis) less = Sub(sums, one) mask = Cast<to = 1>(less)
      shape = Shape(x) same = Mul(shape, one) flat = Reshape(mask, same) y = Mul(flat, x) }"""
    result = repaired(parse(text))
    assert result.ok and not result.changed and not result.remaining


def test_fused_operators_stay_and_float16_is_mentioned():
    text = """g (float16[1, 3, 32] x, uint8[32, 1, 16] w, float16[32] s, int32[1] last, int32 total)
      => (float16[1, 3, 32] y) {
      q = com.microsoft.MatMulNBits<K = 32, N = 32, bits = 4, block_size = 32>(x, w, s)
      a, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(q, q, q, "", "", last, total)
      y = Sign(a) }"""
    result = repaired(parse(text, com_microsoft=1))
    assert result.ok and {"MatMulNBits", "GroupQueryAttention"} <= ops(result.model).keys()
    assert [(finding.kind, finding.blocking) for finding in result.remaining] == [("shader-f16", False)]


def test_an_int64_of_unknown_range_is_narrowed_on_request():
    text = "g (float[n, 4] x, int64[n, 1] k) => (int64[n, 1] y) { best = ArgMax<axis = 1>(x) y = Mul(best, k) }"
    assert not repaired(parse(text)).ok
    result = repaired(parse(text), allow_lossy=True)
    assert result.ok and any("2^31" in (finding.fix.loss or "") for finding in result.fixed)


@pytest.mark.parametrize("seed", range(20))
def test_a_span_holds_what_is_computed(seed):
    random, lines = np.random.default_rng(seed), ["v0 = ArgMax<axis = 1, keepdims = 0>(x)", "v1 = Sub(v0, c)"]
    forms = "Add({},{}) Sub({},{}) Mul({},{}) Max({},{}) Min({},{}) Neg({}) Abs({}) Div({},c) Mod({},c) Clip({},zero)"
    forms += " Mod<fmod=1>({},c) CumSum({},zero) Where(odd,{},{}) Gather({},v0)"
    for step in range(2, 12):
        lines.append(f"v{step} = " + random.choice(forms.split()).format(*(f"v{n}" for n in random.choice(step, 2))))
    results = ", ".join(f"int64[64] v{step}" for step in range(12))
    divisor = random.choice([-3, 2, 5])
    model = parse(
        f"g (float[64, 7] x, bool[64] odd) => ({results}) <int64 c = {{{divisor}}}, int64 zero = {{0}}>"
        f" {{ {' '.join(lines)} }}"
    )
    typed = ir.from_proto(model)
    for node in typed.graph:
        node.version = typed.opset_imports[""]
    infer_graph(typed.graph)
    for value, array in zip(typed.graph.outputs, run(model, random_feeds(model)), strict=True):
        assert -(2**62) < span(value).low <= array.min() <= array.max() <= span(value).high < 2**62, value.name


@pytest.mark.parametrize("call", ["Gather(w, at)", "MatMul(x, w)"])
def test_a_weight_beyond_a_buffer_is_cut(call, monkeypatch, tmp_path):
    monkeypatch.setattr(adapter_limits, "LARGEST_BUFFER", 4096)
    monkeypatch.setattr(Builder, "limit", lambda *_: 4096)
    model = parse(f"g (float[2, 50] x, int64[2] at) => (float[2, 70] y) {{ y = {call} }}")
    weight = np.random.default_rng(0).standard_normal((50, 70), dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    result = repaired(saved(model, tmp_path / "in.onnx"))
    cut, feeds = onnx.load(result.save(tmp_path / "out.onnx")), random_feeds(model, at=[49, -3])
    assert result.ok and max(len(tensor.raw_data) for tensor in cut.graph.initializer) <= 4096
    assert_same(run(cut, feeds), run(model, feeds))


def test_an_activation_beyond_a_buffer_is_a_finding():
    result = repaired(parse("g (float[n, 9000, 9000] x) => (float[n, 9000, 9000] y) { y = Relu(x) }"))
    assert not result.ok and "256 MiB" in result.remaining[0].message
