"""Runs a small model in a second implementation, since a runtime that agrees with itself may still be wrong."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from onnxfix.graph import op_name
from onnxfix.legality import RUNTIMES, Effect, Problem
from onnxfix.runtimes import RunFailure, Runner
from onnxfix.runtimes.pool import Pool
from onnxfix.runtimes.runner import Feed, Run
from onnxfix.verification import rules
from onnxfix.verification.compare.comparer import Comparison
from onnxfix.verification.locate.locator import Locator
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.reference import evaluator
from onnxfix.verification.reference.choice import References
from onnxfix.verification.request import Observation
from onnxfix.verification.trials import Trials

SPELLED_OUT = "the same in standard operators"

Repair = Callable[[Path], ir.Model | None]


def warm_up(result: ModelUnderTest, pool: Pool) -> None:
    """Let the evaluator start while the runtimes work, since its imports take longer than most of their runs."""
    if evaluator.can_run(result):
        evaluator.Evaluator(pool).start()


def disputes(trials: Trials, references: References, in_standard_operators: Repair) -> list[Observation]:
    """Find where another implementation disagrees. A trial of another form of the node decides which is right."""
    comparer, reference = trials.comparer, trials.reference
    if reference.runner is None or reference.oracle is None:
        return []
    for name, other in _other_implementations(trials, references, in_standard_operators):
        if not trials.has_time_for(f"the second opinion of {name}"):
            break
        runs: Sequence[Run] = []
        feeds = reference.feeds[: reference.typical]
        if name == evaluator.NAME and not (feeds := evaluator.affordable(trials.result, feeds)):
            trials.notes.append(f"{name} gave no second opinion, since the model's tensors are too large for it.")
            continue
        with contextlib.suppress(RunFailure):
            runs = other.run(trials.result.runnable, feeds)
        usable = [
            (feed, run)
            for feed, run in enumerate(runs)
            if isinstance(run, list) and rules.may_overrule(run, reference.outputs[feed])
        ]
        if not usable:
            continue
        if (feed := next((feed for feed, run in usable if not comparer.agrees_with([run], other, feed)), None)) is None:
            return []
        # Two right implementations can differ at the outputs of a chaotic model, and never at a single node.
        if not (node := Locator(comparer, other, reference.oracle, feed).wrong_node(other, _differing_on(feed))):
            return []
        if name == evaluator.NAME and evaluator.miscomputes(node):
            return []
        message = f"{reference.runner} and {name} disagree on {op_name(node)}"
        # The node's other form would be this same decomposition, which cannot confirm itself.
        return [_dispute(message, [] if name == SPELLED_OUT else [(node,)], trials)]
    # A release often refuses what an older one computed wrongly.
    for fault in trials.faults if not reference.doubt else ():
        if fault.location.suspects and not fault.location.workaround:
            subject = op_name(fault.location.suspects[0][-1])
            message = f"{reference.runner} runs a {subject} that {fault.runner} does not"
            return [_dispute(message, fault.location.suspects, trials)]
    return []


def _differing_on(feed: int) -> Comparison:
    return Comparison(False, feed=feed)


def _dispute(message: str, suspects: Sequence[tuple[ir.Node, ...]], trials: Trials) -> Observation:
    """An observation that affects the target's releases of the reference runtime, and those that fall back on it."""
    runtimes = {name: (runtime, runtime.fallback) for name, runtime in RUNTIMES.items()}
    affected = (r for r in trials.target.releases if any(one and one.is_reference for one in runtimes[r.runtime]))
    problem = Problem("quirk", message, Effect.WRONG, frozenset(affected), is_observed=True)
    return Observation(problem, suspects, is_dispute=True)


def _other_implementations(
    trials: Trials, references: References, in_standard_operators: Repair
) -> Iterator[tuple[str, Runner]]:
    result, reference = trials.result, trials.reference
    # The evaluator handles NaN and infinity as NumPy does, which may not be what the standard says.
    if (standard := references.standard(result)) and rules.is_finite(reference.feeds[: reference.typical]):
        yield evaluator.NAME, standard
    is_decomposable = evaluator.is_small(result) and not (evaluator.is_standard(result) or result.is_random)
    if reference.oracle and is_decomposable and not reference.doubt:
        yield SPELLED_OUT, _DecomposingRunner(reference.oracle, result, in_standard_operators)


class _DecomposingRunner(Runner):
    """Runs a model with its vendor operators decomposed, since those have no reference implementation."""

    def __init__(self, oracle: Runner, result: ModelUnderTest, repair: Repair) -> None:
        super().__init__(oracle.runtime, oracle.version)
        self._oracle, self._result, self._repair = oracle, result, repair

    def run(self, model: Path, feeds: Sequence[Feed]) -> Sequence[Run]:
        if (standard := self._repair(model)) is None:
            return self._oracle.run(model, feeds)
        with self._result.temporary(standard) as copy:
            return self._oracle.run(copy, feeds)
