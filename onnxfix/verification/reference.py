"""Inputs that a model accepts, and the outputs that the result is held to."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnxfix.runtime import RunFailure, Runner, outputs_of
from onnxfix.verification import inputs
from onnxfix.verification.compare import Profile, difference, is_informative, jitter, leaves, profile_of
from onnxfix.verification.inputs import Feed, Generator, Recipe
from onnxfix.verification.subject import Oracle, Subject

_ENOUGH_FEEDS = 2
_NOISE_TRIALS = 2

_Sample = tuple[Feed, list[Any]]


@dataclass
class Reference:
    feeds: list[Feed]
    outputs: list[list[Any]]  # by feed; none at all if nothing can run the model
    extremes: int = 0  # how many of the feeds, at the end, are only for judging rewrites
    subject: Subject | None = None  # None for expected outputs from a file
    oracle: Oracle | None = None
    runner: Runner | None = None  # if the oracle is ONNX Runtime
    stand_in: str | None = None  # what gave the outputs, unless that is the original in ONNX Runtime
    doubt: str | None = None  # why a difference from them would prove nothing

    @property
    def usual(self) -> list[Feed]:
        return self.feeds[: len(self.feeds) - self.extremes]

    def tells_something(self, output: int) -> bool:
        """Whether an output has varied values, and follows the inputs where those varied."""
        runs = [(feed, run[output]) for feed, run in zip(self.feeds, self.outputs, strict=True)]
        (feed, first), *others = filled = [pair for pair in runs if any(leaf.size for leaf in leaves(pair[1]))] or runs
        inputs_vary = _any_differs(feed, [other for other, _ in others])
        ignores_inputs = inputs_vary and not _any_differs(first, [sample for _, sample in others])
        return is_informative([sample for _, sample in filled]) and not ignores_inputs

    @cached_property
    def profiles(self) -> list[Profile]:
        return [profile_of(samples) for samples in zip(*self.outputs, strict=True)]

    @cached_property
    def noise(self) -> list[list[float]]:
        """For each feed and output, how far rounding errors in the inputs and weights move it."""
        worst = np.zeros((len(self.outputs), len(self.profiles)))
        for trial in range(_NOISE_TRIALS if self.subject and self.oracle else 0):
            assert self.subject and self.oracle
            rng = np.random.default_rng(trial)
            feeds = [{name: jitter(item, rng) for name, item in feed.items()} for feed in self.feeds]
            with self.subject.temporary(self.subject.with_jittered_weights(trial)) as copy:
                runs = self.oracle(copy, feeds)
            for row, run, expected in zip(worst, runs, self.outputs, strict=True):
                if isinstance(run, list):
                    moved = zip(run, expected, self.profiles, strict=True)
                    row[:] = np.maximum(row, [difference(a, b, 0, profile).error for a, b, profile in moved])
        pooled: list[list[float]] = np.maximum(worst, worst[: len(self.usual)].max(axis=0)).tolist()
        return pooled


def on_given_inputs(subject: Subject, oracle: Oracle, feeds: list[Feed]) -> Reference:
    return Reference(feeds, list(map(outputs_of, oracle(subject.path, feeds))), 0, subject, oracle)


def on_generated_inputs(
    subject: Subject, oracle: Oracle, generator: Generator, extremes_of: Callable[[Recipe], Iterable[Recipe]]
) -> Reference:
    """Try ever more cautious inputs until some give useful outputs. Raises the first failure if none runs."""
    useful: dict[Recipe, _Sample] = {}
    useless: dict[Recipe, _Sample] = {}
    failures: list[RunFailure] = []
    for recipes in inputs.ROUNDS:
        feeds = [generator.feed(recipe) for recipe in recipes]
        for recipe, feed, run in zip(recipes, feeds, oracle(subject.path, feeds), strict=True):
            if isinstance(run, RunFailure):
                failures.append(run)
            else:
                (useful if any(is_informative([output]) for output in run) else useless)[recipe] = feed, run
        if len(useful) >= _ENOUGH_FEEDS or len(useless) > 2 * _ENOUGH_FEEDS:
            break
    if not (accepted := useful or useless):
        raise failures[0]
    usual = list(accepted.values())[: len(inputs.ROUNDS[0])]
    extreme = _accepted(subject, oracle, list(map(generator.feed, extremes_of(next(iter(accepted))))))
    # Where the original itself overflows, a result that does not is no worse.
    extreme = [sample for sample in extreme if is_finite(sample[1]) or not is_finite(usual[0][1])]
    feeds, outputs = map(list, zip(*usual, *extreme, strict=True))
    if subject.is_random:  # its operators keep their state, so the outputs must come from exactly this sequence
        outputs = on_given_inputs(subject, oracle, feeds).outputs
    return Reference(feeds, outputs, len(extreme), subject, oracle)


def _accepted(subject: Subject, oracle: Oracle, feeds: list[Feed]) -> list[_Sample]:
    """One of these feeds may well kill the process."""
    with contextlib.suppress(RunFailure):
        runs = oracle(subject.path, feeds) if feeds else []
        return [(feed, run) for feed, run in zip(feeds, runs, strict=True) if isinstance(run, list)]
    return [sample for feed in feeds for sample in _accepted(subject, oracle, [feed])] if len(feeds) > 1 else []


def is_finite(outputs: list[Any]) -> bool:
    return all(np.isfinite(leaf).all() for leaf in leaves(outputs) if leaf.dtype.kind == "f")


def _any_differs(first: Any, others: Sequence[Any]) -> bool:
    return any(difference(other, first).error for other in others)
