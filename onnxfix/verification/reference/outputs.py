"""Finds inputs that a model accepts, and records the reference outputs for them."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfix.errors import Hang
from onnxfix.runtimes import RunFailure, Runner, outputs_of
from onnxfix.runtimes.runner import Feed
from onnxfix.verification import rules
from onnxfix.verification.compare.arrays import Profile, difference, is_informative, leaves, profile_of
from onnxfix.verification.inputs import extremes
from onnxfix.verification.inputs.generator import ROUNDS, Generator, NoInputs, Recipe
from onnxfix.verification.model_under_test import ModelUnderTest

_ENOUGH_FEEDS = 2
_SLOW_SECONDS, _SLOW_TIMES = 3, 16  # a generated feed that takes longer than both is run only once
_MOST_ELEMENTS = 1 << 25  # in the feeds of one kind, which are all kept in memory with their outputs


@dataclass
class Reference:
    """The feeds are in this order: the typical ones, the other ordinary ones, and the extremes."""

    feeds: list[Feed] = field(default_factory=list)
    outputs: list[list[Any]] = field(default_factory=list)  # by feed; none at all if nothing can run the model
    given: int = 0  # how many of the feeds are the user's
    typical: int = 0  # how many are typical: the user's, or else the first generated. A user's tolerance is for these.
    extremes: int = 0  # how many are edge cases, which check only the rewrites
    model: ModelUnderTest | None = None  # None for expected outputs from a file
    oracle: Runner | None = None  # the runner that computed the outputs
    runner: Runner | None = None  # the same kernels in a default session, unless the oracle is ONNX's own
    stand_in: str | None = None  # what gave the outputs, unless that is the original in a runtime
    doubt: str | None = None  # why a difference from them would prove nothing
    left_out: int = 0  # how many more feeds would have been generated for a cheaper model
    large: int | None = None  # the feed that was generated at a magnitude that the user's data may never reach

    @property
    def ordinary(self) -> list[Feed]:
        return self.feeds[: len(self.feeds) - self.extremes]

    def is_strict(self, feed: int, runner: Runner) -> bool:
        """Whether this is the user's own input, in a runtime whose way of rounding ties is not known."""
        return feed < self.given and runner.runtime.is_probed

    def describe(self, feed: int) -> str:
        kind = "your" if feed < self.given else "a generated" if feed < len(self.ordinary) else "an extreme"
        return f", on {kind} input ({rules.describe(self.feeds[feed])})"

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

    def recomputed(self, oracle: Runner) -> "Reference":
        """The same feeds with another oracle's outputs. Raises `RunFailure` unless it takes them all."""
        assert self.model
        runs = oracle.run(self.model.runnable, self.feeds)
        return replace(self, outputs=[outputs_of(run or []) for run in runs], oracle=oracle)


class Sample(NamedTuple):
    feed: Feed
    outputs: list[Any]
    recipe: Recipe | None = None  # None for the user's own


@dataclass
class Sampler:
    """Finds inputs that a model takes."""

    model: ModelUnderTest
    oracle: Runner
    generator: Generator
    tries_large: bool = False
    left_out: int = 0  # recipes, for their size or their time
    _quickest: float = math.inf  # seconds for a run

    def reference(
        self, given: Sequence[Feed], rewritten: Sequence[ir.Node] = (), *, is_lossy: bool = False, is_slow: bool = False
    ) -> Reference:
        """Raises `RunFailure` if the model refuses one of the user's inputs, or there is no input that it takes."""
        own = []
        for feed, run in zip(given, self._runner.run(self.model.runnable, given) if given else (), strict=True):
            if isinstance(run, RunFailure):
                raise RunFailure(f"{run}, on {rules.describe(feed)}")
            own.append(Sample(feed, run or []))
        try:
            small = self.first_accepted()
        except (RunFailure, NoInputs):
            if not own:
                raise
            small = []
        wider, extreme = list[Sample](), list[Sample]()
        if small and (usual := small[0].recipe):
            large = [replace(usual, large=True)] * self.tries_large
            wider = self._accepted([*large, *extremes.ordinary_variations(usual, self.generator)], small[0])
            wider += self._long(extremes.long_recipes(usual, self.generator)[-2 if is_slow else 0 :], small[0])
            if rewritten:
                recipes = extremes.recipes(usual, self.generator, rewritten, is_lossy=is_lossy)
                extreme = self._accepted(recipes, small[0])
        ordinary = [*own]
        for sample in (*small, *wider):  # NaN where the user's inputs give none shows an input outside the domain
            is_valid = all(rules.may_overrule(sample.outputs, one.outputs) for one in own)
            (ordinary if is_valid else extreme).append(sample)
        samples = [*ordinary, *extreme]
        feeds, outputs = [sample.feed for sample in samples], [sample.outputs for sample in samples]
        found = Reference(feeds, outputs, len(own), len(own or small), len(extreme), self.model, self.oracle)
        found.left_out = self.left_out
        found.large = next((at for at, one in enumerate(ordinary) if one.recipe and one.recipe.large), None)
        # Random operators keep their state, so the outputs have to come from exactly this sequence of runs.
        return found.recomputed(self.oracle) if self.model.is_random else found

    def first_accepted(self) -> list[Sample]:
        """Try ever more cautious inputs until some give useful outputs. Raises the first failure if none runs."""
        useful, useless, failures = list[Sample](), list[Sample](), list[Exception]()
        for recipes in ROUNDS:
            try:
                samples = self._samples(recipes)
            except (RunFailure, NoInputs) as failure:
                failures.append(failure)
                if isinstance(failure, Hang):
                    break
                continue
            for sample in samples:
                (useful if any(is_informative([output]) for output in sample.outputs) else useless).append(sample)
            if len(useful) >= (1 if self.left_out else _ENOUGH_FEEDS) or len(useless) > 2 * _ENOUGH_FEEDS:
                break
        if not (useful or useless):
            raise failures[0]
        return (useful or useless)[: len(ROUNDS[0])]

    def _long(self, recipes: Sequence[Recipe], usual: Sample) -> list[Sample]:
        """The first of these that the original accepts, or a shorter one if that is too costly."""
        left_out = self.left_out
        for recipe in recipes:
            if found := self._accepted([recipe], usual):
                return found
            if self.left_out > left_out:
                return self._accepted([replace(recipe, length=extremes.PAST_A_WARP)], usual)
        return []

    @property
    def _runner(self) -> Runner:
        return self.oracle if self.model.is_random else self.oracle.keeping_sessions()

    def _samples(self, recipes: Iterable[Recipe]) -> list[Sample]:
        made, obstacles, elements = list[tuple[Feed, Recipe]](), [], 0
        for recipe in recipes:
            if (elements := elements + self.generator.size(recipe)) > _MOST_ELEMENTS and made:
                self.left_out += 1
                continue
            try:
                made.append((self.generator.feed(recipe), recipe))
            except NoInputs as obstacle:
                obstacles.append(obstacle)
        if not made:
            raise obstacles[0] if obstacles else NoInputs("there are no recipes")
        valid = rules.valid_runs(self._runner, self.model, [feed for feed, _ in made])
        seconds = dict(enumerate(self._runner.durations()))
        self._quickest = min([self._quickest, *(seconds[index] for index, _ in valid if index in seconds)])
        # Where the data decides the sizes, as in speech synthesis, only a run shows what an input costs.
        slow = {index for index, _ in valid if seconds.get(index, 0) > max(_SLOW_SECONDS, _SLOW_TIMES * self._quickest)}
        self.left_out += len(slow)
        return [Sample(made[index][0], outputs, made[index][1]) for index, outputs in valid if index not in slow]

    def _accepted(self, recipes: Iterable[Recipe], usual: Sample) -> list[Sample]:
        """The samples that the original accepts, leaving out those on which it overflows."""
        with contextlib.suppress(RunFailure, NoInputs):
            return [sample for sample in self._samples(recipes) if rules.may_overrule(sample.outputs, usual.outputs)]
        return []


def _any_differs(first: Any, others: Sequence[Any]) -> bool:
    return any(difference(other, first).error for other in others)
