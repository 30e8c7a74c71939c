"""Finds inputs that the original accepts, and the outputs that it gives for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnxfix.runtime import RunFailure, Runner
from onnxfix.verification import inputs
from onnxfix.verification.compare import difference, is_informative, jitter
from onnxfix.verification.datasets import Sample
from onnxfix.verification.inputs import Feed, Generator
from onnxfix.verification.subject import Subject

_ENOUGH_FEEDS = 2
_NOISE_TRIALS = 2


@dataclass
class Reference:
    feeds: list[Feed]
    outputs: list[list[Any]]  # by feed
    subject: Subject | None = None  # None for expected outputs from a file
    runner: Runner | None = None
    untaken: frozenset[tuple[str, bool]] = frozenset()  # (condition, value) of changed branches that never ran

    def tells_something(self, output: int) -> bool:
        """Whether an output has varied values, and follows the inputs where those varied."""
        first, *others = samples = [run[output] for run in self.outputs]
        ignores_inputs = _any_differs(self.feeds[0], self.feeds[1:]) and not _any_differs(first, others)
        return is_informative(samples) and not ignores_inputs

    @cached_property
    def noise(self) -> list[float]:
        """For each output, how far rounding errors in the inputs and weights move it."""
        worst = [0.0] * len(self.outputs[0])
        for trial in range(_NOISE_TRIALS if self.subject and self.runner else 0):
            assert self.subject and self.runner
            rng = np.random.default_rng(trial)
            feeds = [{name: jitter(item, rng) for name, item in feed.items()} for feed in self.feeds]
            copy = self.subject.with_jittered_weights(trial)
            for run, expected in zip(self.runner.run(copy, feeds, level="none"), self.outputs, strict=True):
                if isinstance(run, list):
                    worst = [max(w, difference(a, b).error) for w, a, b in zip(worst, run, expected, strict=True)]
            for file in copy.parent.glob(f"{copy.name}*"):
                file.unlink()
        return worst


def on_given_inputs(subject: Subject, runner: Runner, feeds: list[Feed]) -> Reference:
    runs = runner.run(subject.path, feeds, level="none")
    if failure := next((run for run in runs if isinstance(run, RunFailure)), None):
        raise failure
    return Reference(feeds, [run for run in runs if isinstance(run, list)], subject, runner)


def on_generated_inputs(
    subject: Subject, runner: Runner, generator: Generator, branches: set[tuple[str, bool]]
) -> Reference:
    """Try ever more cautious inputs until some give useful outputs. Raises the first failure if none runs."""
    useful: list[Sample] = []
    useless: list[Sample] = []
    failures: list[RunFailure] = []
    for recipes in inputs.ROUNDS:
        for sample in _attempt(subject, runner, [generator.feed(recipe) for recipe in recipes], failures):
            (useful if _says_something(sample) else useless).append(sample)
        if len(useful) >= _ENOUGH_FEEDS or len(useless) > 2 * _ENOUGH_FEEDS:
            break
    chosen = (useful or useless)[: len(inputs.ROUNDS[0])]
    if not chosen:
        raise failures[0]
    if branches:
        spare = _attempt(subject, runner, [generator.feed(recipe) for recipe in inputs.FOR_BRANCHES], failures)
        chosen, branches = _covering(subject, runner, chosen, spare, branches)
    feeds = [sample.feed for sample in chosen]
    # Random operators keep their state from run to run, so the outputs must come from exactly this sequence.
    reference = (
        on_given_inputs(subject, runner, feeds)
        if subject.is_random
        else Reference(feeds, [sample.expected or [] for sample in chosen], subject, runner)
    )
    reference.untaken = frozenset(branches)
    return reference


def untaken_branches(reference: Reference, branches: set[tuple[str, bool]]) -> frozenset[tuple[str, bool]]:
    assert reference.subject and reference.runner
    samples = [Sample(feed, None) for feed in reference.feeds]
    return frozenset(_covering(reference.subject, reference.runner, samples, [], branches)[1] if branches else ())


def _attempt(subject: Subject, runner: Runner, feeds: list[Feed], failures: list[RunFailure]) -> list[Sample]:
    runs = runner.run(subject.path, feeds, level="none")
    failures += [run for run in runs if isinstance(run, RunFailure)]
    return [Sample(feed, run) for feed, run in zip(feeds, runs, strict=True) if isinstance(run, list)]


def _any_differs(first: Any, others: Sequence[Any]) -> bool:
    return any(difference(other, first).error for other in others)


def _says_something(sample: Sample) -> bool:
    return any(is_informative([output]) for output in sample.expected or ())


def _covering(
    subject: Subject, runner: Runner, chosen: list[Sample], spare: Sequence[Sample], branches: set[tuple[str, bool]]
) -> tuple[list[Sample], set[tuple[str, bool]]]:
    """Add the spare samples that take a branch that no other takes; also return the branches still untaken."""
    known = {value.name for node in subject.model.graph for value in node.outputs}
    known |= {value.name for value in subject.model.graph.inputs}
    untaken = {branch for branch in branches if branch[0] in known}
    candidates = [*chosen, *spare]
    conditions = subject.capture(runner, sorted({name for name, _ in untaken}), [s.feed for s in candidates])
    kept = []
    for index, (sample, values) in enumerate(zip(candidates, conditions, strict=True)):
        taken = {(name, bool(value.any())) for name, value in values.items()}
        if index < len(chosen) or taken & untaken:
            kept.append(sample)
            untaken -= taken
    return kept, untaken
