"""A release that agrees with itself proves little. Another implementation is asked, where one is at hand."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfix.graph import attribute, op_name, wants
from onnxfix.runtime import RunFailure, Runner
from onnxfix.runtime.machines import Lab
from onnxfix.runtime.rigs import Rig
from onnxfix.targets import PROVIDERS, Effect, Problem, Runtime, runtimes
from onnxfix.verification.faults import Locator
from onnxfix.verification.inputs import Feed
from onnxfix.verification.judge import Judgement
from onnxfix.verification.pair import Observation
from onnxfix.verification.reference import is_finite
from onnxfix.verification.rigging import HOST_PROVIDER, Venue
from onnxfix.verification.sources import STANDARD_NAME, Sources, is_small, is_standard
from onnxfix.verification.subject import Oracle, Subject
from onnxfix.verification.trials import Trials

SPELLED_OUT = "the same in standard operators"

Repair = Callable[[Path], ir.Model | None]


def second_opinion(trials: Trials, sources: Sources, lab: Lab, in_standard_operators: Repair) -> list[Observation]:
    """Either side may be wrong, so a disagreement only leads to a trial of another form, which decides."""
    judge, reference = trials.judge, trials.judge.reference
    if reference.runner is None:
        return []
    for name, oracle, own in _witnesses(trials, sources, lab, in_standard_operators):
        runs = []
        with contextlib.suppress(RunFailure):
            runs = list(oracle(trials.result.path, reference.usual))
        if not runs or not all(isinstance(run, list) for run in runs):
            continue
        differs = (not judge.agrees_with([run], feed) for feed, run in enumerate(runs))
        if (feed := next((feed for feed, is_other in enumerate(differs) if is_other), None)) is None:
            trials.notes += [f"{name} gives the same outputs."] * (own is not None)
            return []
        suspects = Locator(judge, Rig(reference.runner), oracle, feed).node("none", Judgement(False, math.inf)).suspects
        if not suspects or (name == STANDARD_NAME and _is_beyond_the_evaluator(suspects[0][-1])):
            return []
        node = suspects[0][-1]
        message = f"ORT {reference.runner.version} and {name} disagree on {op_name(node)}"
        trials.notes.append(f"{message} {node.name}.")
        # The other form would be the witness itself, which cannot decide its own case.
        return [_dispute(message, [] if name == SPELLED_OUT else suspects, trials, lab, own)]
    # A release often refuses what an older one computed wrongly.
    for fault in trials.faults if not reference.doubt else ():
        if fault.location.suspects and not fault.location.way_around:
            subject = op_name(fault.location.suspects[0][-1])
            message = f"ORT {reference.runner.version} runs a {subject} that {fault.venue.rig} does not"
            return [_dispute(message, fault.location.suspects, trials, lab)]
    return []


def _is_beyond_the_evaluator(node: ir.Node) -> bool:
    """ONNX's ignores the lengths of sequences, misplaces MaxPool's padding and indices, and rounds integer images."""
    if node.op_type in ("GRU", "LSTM", "RNN"):
        return any(node.inputs[4:5])
    if node.op_type == "MaxPool":
        return wants(node, 1) or any(attribute(node, "pads", []))
    return node.op_type == "Resize" and bool(node.outputs[0].dtype and node.outputs[0].dtype.is_integer())


def _dispute(
    message: str, suspects: Sequence[tuple[ir.Node, ...]], trials: Trials, lab: Lab, spared: Runtime | None = None
) -> Observation:
    stood_in_for = {r for r in trials.target.runtimes if PROVIDERS[r.provider].fallback is HOST_PROVIDER}
    affected = (runtimes(HOST_PROVIDER.name) | stood_in_for) - {spared}
    problem = Problem("quirk", message, Effect.WRONG, frozenset(affected), is_observed=True)
    return Observation(problem, suspects, is_tentative=True, must_be_settled=lab.options.prove is True)


def _witnesses(
    trials: Trials, sources: Sources, lab: Lab, in_standard_operators: Repair
) -> Iterator[tuple[str, Oracle, Runtime | None]]:
    result, reference = trials.result, trials.judge.reference
    # Its NumPy, and the function bodies with it, treat NaN and infinity as it comes, not as the standard says.
    if (standard := sources.standard(result)) and is_finite([list(feed.values()) for feed in reference.usual]):
        yield STANDARD_NAME, standard, None
    if reference.doubt or (home := reference.runner) is None:
        return
    if lab.options.prove is True and is_small(result) and not (is_standard(result) or result.is_random):
        yield SPELLED_OUT, partial(_spelled_out, result, home, in_standard_operators), None
    if not trials.faults and all(venue.rig.runner is home for venue in trials.passed if venue.rig.computes):
        for runner in lab.at_hand():
            runtime = Venue(HOST_PROVIDER, Rig(runner)).runtime
            if runner is not home and trials.foreseen.get(runtime, Effect.HINT) < Effect.WRONG:
                yield f"ORT {runner.version}", partial(runner.run, level="none"), runtime
                return


def _spelled_out(
    subject: Subject, runner: Runner, repair: Repair, path: Path, feeds: Sequence[Feed]
) -> list[list[Any] | RunFailure]:
    """ONNX Runtime's own operators have no reference implementation, but onnxfix has their decompositions."""
    if (model := repair(path)) is None:
        return runner.run(path, feeds, level="none")
    with subject.temporary(model) as copy:
        return runner.run(copy, feeds, level="none")
