"""Every quirk's example sets it off, and the real releases agree with what the quirks say."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from onnxfix import api
from onnxfix.graph import stored_tensor
from onnxfix.graph.folded import folded_constant
from onnxfix.legality import RUNTIMES, Effect
from onnxfix.legality.example import Example
from onnxfix.legality.quirk import Quirk, quirks_of
from onnxfix.recheck.__main__ import main, recheck, start_oracle
from onnxfix.recheck.trial import Trial, Verdict, listed_for_example
from onnxfix.recheck.variations import typed
from onnxfix.runtimes.ort.quirks import optimizer_elementwise
from onnxfix.runtimes.ort.releases import ORT, releases
from tests.helpers import NEWEST, OLD

CPU, CUDA = RUNTIMES["cpu"], RUNTIMES["cuda"]
EVEN_LRN = next(quirk for quirk in quirks_of(CPU) if quirk.message == "LRN takes only an odd size")
NEGATION = "(float[2] x) => (y) { y = Neg(x) }"


def each(quirks):
    return pytest.mark.parametrize("quirk", quirks, ids=lambda quirk: quirk.message[:70])


def test_every_quirk_has_an_example_that_sets_it_off():
    assert not [quirk.message for quirk in quirks_of(*RUNTIMES.values()) if not listed_for_example(quirk)]


def test_an_example_fills_in_what_it_leaves_out():
    text = "(float16[n, 4] x) => (y) <float16[4, 2] w> { h = MatMul(x, w) y = ReduceSum(h, axes) }"
    example = Example(13, text, n=2, x=[1, 2], axes=[1])
    onnx.checker.check_model(example.model(), full_check=True)
    assert {tensor.name: list(tensor.dims) for tensor in example.model().graph.initializer} == {
        "w": [4, 2],
        "axes": [1],
    }
    assert example.feeds()["x"].dtype == np.float16 and example.feeds()["x"].tolist() == [[1, 2, 1, 2]] * 2


def test_a_fault_of_unusual_values_is_no_finding():
    listed = [quirk for quirk in quirks_of(CUDA) if quirk.only_with]
    findings = api.check(listed[0].example.model(), target=str(max(listed[0].on))).remaining
    assert listed[0].message not in [finding.message for finding in findings]


@pytest.mark.parametrize("version", [OLD, NEWEST])
def test_the_release_agrees_with_the_quirks(version, release, pool):
    release(version)
    outcomes = [
        (runtime.name, quirk.message, outcome)
        for runtime in (CPU, CUDA)
        for quirk, outcome in recheck(
            quirks_of(CPU, CUDA), runtime.at(version), runtime.start(pool, version), start_oracle(pool)
        )
    ]
    assert not [found for found in outcomes if found[-1].disagrees]
    assert sum(outcome.verdict in (Verdict.CURED, Verdict.THERE) for *_, outcome in outcomes) > 50
    assert sum(outcome.verdict == Verdict.VARIED for *_, outcome in outcomes) > 300


@pytest.fixture
def verdict(release, pool):
    def in_the_newest(quirk, runtime=CPU):
        runner = runtime.start(pool, release(NEWEST).version)
        return Trial(quirk, quirk.example, start_oracle(pool)).outcome(runner.release, runner).verdict

    return in_the_newest


def test_a_fault_that_is_gone_disagrees(verdict):
    invented = Quirk("Neg", "Neg fails", Effect.FAILS, ORT, example=Example(13, NEGATION))
    assert verdict(invented) == Verdict.GONE
    assert verdict(replace(invented, on=releases("cuda")), CUDA) == Verdict.GONE


def test_a_fault_beyond_its_range_disagrees(verdict):
    invented = Quirk("Neg", "Neg errs", Effect.WRONG, releases(last="1.20"), example=Example(13, NEGATION, x=1, y=1))
    assert verdict(invented) == Verdict.UNLISTED
    assert verdict(invented, CUDA) == Verdict.NEEDS_GPU


def test_a_quirk_that_knows_one_spelling_disagrees(release, monkeypatch, capsys):
    release(NEWEST)
    arguments = [NEWEST, "--only", "even for integers", "--thorough"]
    assert main(arguments) == 0
    monkeypatch.setattr(optimizer_elementwise, "is_number", lambda value, _: stored_tensor(value) is not None)
    assert main(arguments) == 1
    assert f"{Verdict.MISSED.value}: one behind a Cast" in capsys.readouterr().out


NEAR_MISSES = {
    "a Range of positions": Example(
        14,
        "(float[n, 4] x) => (y) <float[9, 4] w> { s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one)"
        " y = Gather(w, r) }",
        zero=0,
        one=1,
    ),
    "a reciprocal of what was cast to its own type": Example(
        14, "(float[3] x) => (y) { c = Cast<to = 1>(x) e = Exp(c) d = Div(one, e) y = Mul(c, d) }", one=1.0
    ),
    "sizes as int32": Example(14, "(float[n] x) => (y) { s = Shape(x) i = Cast<to = 6>(s) y = Cast<to = 1>(i) }"),
    "a residual behind a batch normalization": Example(
        14,
        "(float[1, 4, 5, 5] x) => (y) <float[4, 4, 1, 1] w, float[4] s>"
        " { c = Conv(x, w) b = BatchNormalization(c, s, s, s, s) a = Add(b, x) y = Relu(a) }",
    ),
    "a transposed weight": Example(
        14, "(float[4] x) => (y) <float16[4, 3] w> { t = Transpose(w) c = Cast<to = 1>(t) y = MatMul(c, x) }"
    ),
    "two equal quantizers": Example(
        14,
        "(float[4] x) => (y) { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)"
        " r = QuantizeLinear(d, t, z) y = DequantizeLinear(r, t, z) }",
        s=0.1,
        t=0.1,
        z=np.uint8(3),
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_healthy_pattern_is_no_fault_of_the_optimizer(name):
    findings = api.check(NEAR_MISSES[name].model(), target=["cpu@1.16", "cuda@1.17", "cpu@1.32"]).remaining
    assert not [finding.message for finding in findings if "optimizer" in finding.message]


def test_a_constant_is_evaluated_through_the_nodes_that_are_folded():
    text = "(float16[1] x) => (y) { c = Cast<to = 10>(three) p = Pow(c, c) y = Add(x, p) }"
    *_, add = typed(Example(14, text, three=3.0).model()).graph
    assert [folded_constant(value) for value in add.inputs] == [None, 27]


def test_a_repair_that_does_not_cure_fails_the_command(release, monkeypatch, capsys):
    release(NEWEST)
    arguments = [NEWEST, "--only", EVEN_LRN.message]
    assert main(arguments) == 0
    monkeypatch.setattr(api, "repair", lambda model, **_: SimpleNamespace(ok=True, changed=True, model=model))
    assert main(arguments) == 1
    assert f"cpu@{NEWEST}: {EVEN_LRN.message}: the repair does not cure it" in capsys.readouterr().out


@each([quirk for quirk in quirks_of(CUDA) if any(runtime.runtime == CUDA.name for runtime in quirk.on)])
def test_a_gpu_agrees_with_the_quirk(quirk, gpu, pool):
    runner = CUDA.start(pool, None)
    assert runner.computes
    outcome = Trial(quirk, quirk.example, CPU.start(pool, None).unoptimized()).outcome(runner.release, runner)
    assert not outcome.disagrees, f"{outcome.verdict.value}: {outcome.detail}"
    if outcome.verdict in (Verdict.HIDDEN, Verdict.NO_ORACLE):
        pytest.skip(outcome.verdict.value)
