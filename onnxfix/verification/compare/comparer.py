"""Runs the result in one runner, and decides whether its outputs match the reference."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfix.graph.extraction import needed_nodes
from onnxfix.options import VerifyOptions
from onnxfix.runtimes import RunFailure, Runner
from onnxfix.runtimes.runner import Run
from onnxfix.verification import rules
from onnxfix.verification.compare import noise
from onnxfix.verification.compare.arrays import Difference, difference, leaves, scale_of, shape_difference
from onnxfix.verification.compare.pieces import Culprit, Pieces
from onnxfix.verification.compare.tolerance import CHAOTIC, COARSE, FLOAT16, FLOAT32, Tolerance, leeway_of, precision
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.reference.outputs import Reference

_AMPLIFIES = "the model amplifies rounding"


class _Miss(NamedTuple):
    feed: int
    output: int
    got: Any
    difference: Difference


@dataclass(frozen=True)
class Comparison:
    matches: bool
    error: float = 0.0
    tolerance: float | None = None
    detail: str = ""  # how it differs or fails, or how it was compared if not directly
    culprit: Culprit | None = None
    ran: bool = True
    feed: int | None = None  # a feed that the model differs or fails on; None if it does not load
    right_feeds: int = 0  # if it differs: how many feeds, from the first on, are known to match
    blind_spot: str | None = None  # why a wrong model would have matched too
    is_amplified: bool = False  # it differs by too much, although rounding explains that
    is_incomplete: bool = False  # a read-back from the device ended a dry run

    @classmethod
    def failure(cls, detail: object, feed: int | None = None) -> "Comparison":
        return cls(False, math.inf, detail=str(detail), ran=False, feed=feed)

    @property
    def is_broken(self) -> bool:
        """Whether the error exceeds onnxfix's own tolerance, and not just a tighter one of the user's."""
        return not self.matches and self.error > (self.tolerance or 0)


class Comparer:
    def __init__(
        self,
        reference: Reference,
        original: ModelUnderTest,
        result: ModelUnderTest,
        options: VerifyOptions,
        is_lossy: bool,
    ) -> None:
        self.reference, self.result, self._options, self._is_lossy = reference, result, options, is_lossy
        graphs = [model.model.graph for model in (reference.model or original, result)]
        self._live = [needed_nodes(graph.outputs) for graph in graphs]
        self._leeways = list(map(leeway_of, graphs[0].outputs))
        self._strict_leeways = [leeway_of(value, is_strict=True) for value in graphs[0].outputs]
        self._noise = noise.Noise(reference)
        self._is_float16_copy = is_lossy and precision(self._live[0]) < precision(self._live[1]) == FLOAT16

    @cached_property
    def rewrites(self) -> Pieces:
        return Pieces.of_rewrites(self.reference, self.result)

    @cached_property
    def _nodes(self) -> Pieces:
        return Pieces.of_every_node(self.reference, self.result)

    @cached_property
    def in_oracle(self) -> Comparison:
        """Compare in the oracle. With the same kernels and no optimizer, only the rewrites can cause a difference."""
        assert self.reference.oracle
        return Comparison(True) if self.reference.model is self.result else self.run(self.reference.oracle)

    def tolerance(self, before: list[ir.Node], after: list[ir.Node], *, runner: Runner | None = None) -> Tolerance:
        """The tolerance for the original's nodes `before`, which became the result's nodes `after`."""
        same_kernels = runner is not None and runner is self.reference.oracle
        share = precision([*before, *after * self._is_lossy], is_optimized=not same_kernels)
        share = max(share, FLOAT16) if runner and runner.rounds_float32 else share
        tolerance = Tolerance(share, self._options.atol, self._options.rtol)
        tolerance = tolerance if self.reference.model else tolerance.for_a_file()
        if same_kernels and self._is_float16_copy:  # every weight has been rounded
            return replace(tolerance, share=max(tolerance.share, CHAOTIC))
        return tolerance if same_kernels else tolerance.for_other_kernels()

    def run(self, runner: Runner, copy: Path | None = None) -> Comparison:
        """Try the result, or a `copy` that should give the same outputs. Only the oracle gets the extreme inputs."""
        reference = self.reference
        feeds = reference.feeds if runner is reference.oracle else reference.ordinary
        feeds = feeds if runner.is_fed else feeds[: reference.typical]  # they set its optimization profile
        try:
            if copy or runner is reference.oracle:
                runs = runner.run(copy or self.result.runnable, feeds)
            else:
                runs = rules.run_as_deployed(runner, self.result, feeds)
        except RunFailure as failure:
            return Comparison.failure(failure)
        for feed, run in enumerate(runs):
            if isinstance(run, RunFailure):
                return Comparison.failure(f"{run}{reference.describe(feed)}", feed)
        if not runner.computes:
            return self._by_shapes(runs)
        if (runner.device or runner.runtime.is_probed) and self.result.is_random and reference.oracle:
            return self._node_by_node(runner, Comparison(True), [0], "it draws other random numbers there")
        return self._by_values(runs, runner)

    def agrees_with(self, runs: Sequence[Run], runner: Runner, first_feed: int = 0) -> bool:
        """Whether another runner's outputs match the reference, on the feeds that it ran."""
        tolerance = replace(self.tolerance(*self._live), atol=None, rtol=None)
        pairs = self._pairs([*[None] * first_feed, *runs])
        return all(tolerance.accepts(got, want, self._leeway(feed, at, runner)) for feed, at, got, want in pairs)

    def culprits(self, runner: Runner, feeds: Iterable[int]) -> Iterator[Culprit]:
        """The wrong tensors: rewritten ones in the oracle, any in other runners. Raises `RunFailure`."""
        same_kernels = runner is self.reference.oracle
        pieces = self.rewrites if same_kernels else self._nodes
        for feed in dict.fromkeys(feeds):
            yield from pieces.culprits(feed, runner, partial(self.tolerance, runner=runner))

    def _pairs(self, runs: Sequence[Run]) -> list[tuple[int, int, Any, Any]]:
        return [
            (feed, output, got, want)
            for feed, (run, expected) in enumerate(zip(runs, self.reference.outputs, strict=False))
            for output, (got, want) in enumerate(zip(run, expected, strict=True) if isinstance(run, list) else ())
        ]

    def _by_shapes(self, runs: Sequence[Run]) -> Comparison:
        for feed, output, got, want in self._pairs(runs):
            if (found := shape_difference(got, want)).error:
                return Comparison(False, found.error, detail=self._describe(_Miss(feed, output, got, found)), feed=feed)
        return Comparison(True, is_incomplete=any(run is None for run in runs))

    def _by_values(self, runs: Sequence[Run], runner: Runner) -> Comparison:
        same_kernels, typical = runner is self.reference.oracle, self.reference.typical
        tolerance, error, misses = self.tolerance(*self._live, runner=runner), 0.0, []
        for feed, output, got, want in self._pairs(runs):
            found = difference(got, want, self._leeway(feed, output, runner), self.reference.profiles[output])
            error = max(error, found.error) if feed < typical else error
            if not (tolerance.accepts(got, want) if tolerance.is_users else found.error <= tolerance.share):
                misses.append(_Miss(feed, output, got, found))
        if tolerance.is_users:  # it was chosen for typical inputs
            misses = [m for m in misses if m.feed < typical or m.difference.error > max(tolerance.share, 4 * error)]
        if misses:
            return self._explained(misses, error, tolerance, runner)
        # The coarse tolerance allows for quantizers' rounding, and could hide a fault, so check the nodes separately.
        is_suspect = error > FLOAT32 if same_kernels else runner.runtime.is_probed and error > COARSE
        if is_suspect and tolerance.share >= COARSE and not tolerance.is_users:
            with contextlib.suppress(RunFailure):
                if culprit := next(self.culprits(runner, [0]), None):
                    return _blaming(culprit, 0, self.reference)
        return Comparison(True, error, None if tolerance.is_users else tolerance.share)

    def _leeway(self, feed: int, output: int, runner: Runner) -> float:
        return (self._strict_leeways if self.reference.is_strict(feed, runner) else self._leeways)[output]

    def _explained(self, misses: list[_Miss], error: float, tolerance: Tolerance, runner: Runner) -> Comparison:
        """Accept a difference as rounding only if the reference is as sensitive to it, and each piece is right."""
        typical, same_kernels = self.reference.typical, runner is self.reference.oracle
        is_own = not (tolerance.is_users and any(miss.feed < typical for miss in misses))
        rounding = noise.FLOAT16 if self._is_float16_copy else 0 if same_kernels else tolerance.rounding
        limits = self._noise_limits(misses, rounding) if is_own else None
        beyond = [m for m in misses if not limits or m.difference.error > limits[m[:2]] or _is_overflow(m.difference)]
        worst = max(beyond or misses, key=lambda miss: (miss.feed < typical, miss.difference.error))
        feeds = [worst.feed, *(miss.feed for miss in misses)]
        error = max(error, worst.difference.error)
        detail = self._describe(worst)
        mismatch = Comparison(False, error, tolerance.share, detail, feed=worst.feed, right_feeds=min(feeds))
        if limits and all(limits[m[:2]] > tolerance.ceiling and self._is_residue(m, tolerance) for m in misses):
            return Comparison(True, error, blind_spot=f"{self._name(worst.output)} is nothing but rounding errors")
        if any(self._is_another_answer(miss, runner) for miss in misses):
            return mismatch if beyond else replace(mismatch, is_amplified=True)
        if self._is_float16_copy and any(m.feed < self.reference.given and not m.difference.discrete for m in misses):
            return mismatch  # noise explains this, but the user's own input gets another answer all the same
        if not same_kernels:
            return mismatch if beyond else self._node_by_node(runner, mismatch, feeds, _AMPLIFIES)
        if limits and not beyond and self._is_float16_copy:
            why = f"{_AMPLIFIES}, so {detail}"
            return Comparison(True, error, tolerance.share, why, blind_spot=None if self.reference.given else why)
        if limits and not beyond and (share := max(limits.values())) <= tolerance.ceiling:
            return Comparison(True, error, share, "within the model's own rounding noise")

        # The other nodes are the same as the reference's, so correct pieces prove the result, even if an integer
        # output or an extreme input is at a rounding tie.
        steady = [m for m in beyond if m.feed < len(self.reference.ordinary) and not m.difference.discrete]
        steady = [m for m in steady if not limits or limits[m[:2]] <= tolerance.ceiling or _is_overflow(m.difference)]
        with contextlib.suppress(RunFailure):
            if culprit := next(self.culprits(runner, feeds), None):
                return replace(mismatch, culprit=culprit)
            if limits and not steady and self.rewrites.account_for({miss.output for miss in misses}):
                count = len(self.rewrites.tensors)
                detail = f"{_AMPLIFIES}, so its {count} rewritten tensors were compared one by one"
                return Comparison(True, error, tolerance.share, detail)
        return mismatch

    def _is_another_answer(self, miss: _Miss, runner: Runner) -> bool:
        """Whether the user's own input gets a visibly different result, which no explanation excuses."""
        if miss.difference.discrete:
            return self._leeway(miss.feed, miss.output, runner) < self._leeways[miss.output]
        return self.reference.is_strict(miss.feed, runner) and miss.difference.error > CHAOTIC

    def _noise_limits(self, misses: list[_Miss], share: float) -> dict[tuple[int, int], float] | None:
        """For each miss, the error that rounding explains. None if the reference cannot be run again."""
        limits = None
        for estimate in self._noise.estimates(share):
            limits = {miss[:2]: noise.FACTOR * float(estimate[miss[:2]]) for miss in misses}
            # More trials help only where a tie is in question, or where the noise is near the miss.
            unexplained = [miss for miss in misses if miss.difference.error > limits[miss[:2]]]
            if not share or not any(
                m.difference.discrete or m.difference.error < 4 * limits[m[:2]] for m in unexplained
            ):
                break
        return limits

    def _node_by_node(self, runner: Runner, seen: Comparison, feeds: list[int], why: str) -> Comparison:
        """Compare each of the result's nodes with the oracle. That requires the result to be right in the oracle."""
        if not self.in_oracle.matches:
            return self.in_oracle if seen.matches else seen
        for feed in list(dict.fromkeys(feeds))[:2]:
            try:
                if culprit := next(self.culprits(runner, [feed]), None):
                    return _blaming(culprit, feed, self.reference) if seen.matches else replace(seen, culprit=culprit)
            except RunFailure as failure:
                return Comparison.failure(f"{failure}{self.reference.describe(feed)}", feed) if seen.matches else seen
        detail = f"{why}, so its {len(self._nodes.tensors)} tensors were compared one by one"
        return Comparison(True, math.inf if seen.matches else seen.error, seen.tolerance, detail)

    def _is_residue(self, miss: _Miss, tolerance: Tolerance) -> bool:
        """Whether both outputs are so small beside the inputs that they are only cancellation error."""

        def scale(item: Any) -> float:
            return max((scale_of(leaf) for leaf in leaves(item) if leaf.dtype.kind == "f"), default=0.0)

        both = [miss.got, self.reference.outputs[miss.feed][miss.output]]
        is_small = scale(both) <= min(tolerance.share, 1e-3) * scale(list(self.reference.feeds[miss.feed].values()))
        return is_small and math.isfinite(miss.difference.error)

    def _name(self, output: int) -> str | None:
        return self.result.model.graph.outputs[output].name

    def _describe(self, miss: _Miss) -> str:
        return f"{self._name(miss.output)} {miss.difference.detail}{self.reference.describe(miss.feed)}"


def _blaming(culprit: Culprit, feed: int, reference: Reference) -> Comparison:
    detail = f"{culprit.tensor} {culprit.detail}{reference.describe(feed)}"
    return Comparison(False, math.inf, None, detail, culprit, feed=feed)


def _is_overflow(found: Difference) -> bool:
    """Whether NaN or infinity is in other places, or the type differs. Rounding never explains that."""
    return math.isinf(found.error) and not found.discrete
