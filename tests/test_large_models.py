"""What bounds the time and memory of a verification, and what it says while it runs."""

import threading
import tracemalloc

import numpy as np

import onnxfix
from onnxfix.cli import progress
from onnxfix.verification.compare.arrays import difference, scale_of
from onnxfix.verification.reference import outputs
from onnxfix.verification.reference.precise import PreciseRunner
from tests.helpers import ops, parse, refusal, repaired, with_weights

GELU = "g (float[4, 8] x) => (float[4, 8] y) { y = com.microsoft.Gelu(x) }"


def test_a_comparison_copies_no_whole_tensor():
    want = np.ones(1 << 23, np.float32)
    got = np.concatenate([want[:-1], np.float32([1.5])])
    tracemalloc.start()
    found = difference(got, want)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.error == 0.5 and peak < want.nbytes / 2


def test_a_mask_fill_in_one_chunk_is_no_scale_for_the_others():
    assert scale_of(np.concatenate([np.full(1 << 17, -1e9), np.full(1 << 17, 3.0)])) == 3


def test_large_inputs_are_fewer_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr(outputs, "_MOST_ELEMENTS", 40)
    verification = onnxfix.repair(parse(GELU, com_microsoft=1), target="onnx").verification
    assert verification.passed and "3 of the usual generated inputs were left out" in verification.notes[0]


def test_an_input_that_takes_far_longer_than_the_others_is_left_out(monkeypatch):
    monkeypatch.setattr(PreciseRunner, "durations", lambda _: [0.1, 60, 0.1])
    verification = onnxfix.repair(parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")).verification
    assert verification.passed and "1 of the usual generated inputs" in verification.notes[0]
    monkeypatch.setattr(PreciseRunner, "durations", lambda _: [50, 60, 50])
    assert not onnxfix.repair(parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")).verification.notes


def test_the_evaluator_is_spared_a_large_convolution():
    model = parse("g (float[1, 1, 9000] x) => (float[1, 1, 7001] y) { y = Conv(x, w) }")
    result = onnxfix.repair(with_weights(model, w=np.ones((1, 1, 2000), np.float32)), target="cpu")
    assert result.verification.passed and "no second opinion" in result.verification.notes[0]


def test_the_time_limit_says_what_it_left_out():
    result = onnxfix.repair(parse("g (float[4] x) => (float[4] y) { y = Relu(x) }"), target="cpu", time_limit=0)
    assert result.verification.passed and "left out the second opinion" in result.verification.notes[0]


def test_a_log_shows_a_stage_that_goes_on_in_silence(monkeypatch):
    lines, printed = [], threading.Event()
    monkeypatch.setattr(progress, "LONG_STAGE_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_print", lambda _, line: (lines.append(line), "Building" in line and printed.set()))
    with progress.of_stages() as show:
        show("Building")
        assert printed.wait(60)
    assert lines[-1].startswith("Building (")


def test_a_long_chain_of_int64_needs_no_loss():
    steps = " ".join(f"a{at + 1} = Add(a{at}, one)" for at in range(300))
    text = f"""g (float[n, 4] x) => (float[n, 1] y) <int64 one = {{1}}> {{
        a0 = ArgMax<axis = 1>(x) {steps} y = Cast<to = 1>(a300) }}"""
    assert ops(repaired(parse(text), "webgpu"))["Add"] == 300


def hardmax_behind_a_squeeze(shape):
    """Inference has no rank for a Squeeze of a dynamic shape, and CUDA has no Hardmax."""
    return parse(
        f"""g (float[{shape}] x) => (float[k] y) <int64[1] flat = {{-1}}> {{
            both = Concat<axis = 0>(x, x) rows = Squeeze(both) best = Hardmax<axis = 0>(rows)
            y = Reshape(best, flat) }}"""
    )


def test_an_unknown_rank_is_taken_from_a_run():
    model = hardmax_behind_a_squeeze("n, 1, 4")
    assert "rank of its input is unknown" in refusal(model, "cuda")
    result = onnxfix.repair(model, target="cuda", prove=False)
    assert result.ok and result.verification.passed and "come from runs" in result.notes[0]


def test_a_rank_that_varies_is_not():
    result = onnxfix.repair(hardmax_behind_a_squeeze("n, m, 4"), target="cuda", prove=False)
    assert "rank of its input is unknown" in result.remaining[0].reason
