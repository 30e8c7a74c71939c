"""Decides whether one trial of the result matches the reference."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfix.options import VerifyOptions
from onnxfix.runtime import RunFailure
from onnxfix.runtime.rigs import Rig, Run
from onnxfix.verification import changes
from onnxfix.verification.compare import Difference, difference, leaves, scale_of, shape_difference
from onnxfix.verification.pieces import NOISE_FACTOR, Culprit, Pieces
from onnxfix.verification.reference import Reference
from onnxfix.verification.subject import Subject
from onnxfix.verification.tolerance import COARSE, FLOAT32, Tolerance, leeway_of, precision


class _Miss(NamedTuple):
    feed: int
    output: int
    got: Any
    difference: Difference


@dataclass(frozen=True)
class Judgement:
    matches: bool
    error: float = 0.0
    tolerance: float | None = None
    detail: str = ""  # how it differs or fails, or how it was compared if not directly
    culprit: Culprit | None = None
    ran: bool = True
    feed: int | None = None  # one that it differs or fails on
    doubt: str | None = None  # why a difference proves nothing
    is_blind: bool = False  # a read-back hid the rest of a dry run

    @property
    def is_broken(self) -> bool:
        """Beyond doubt, and not just by a tolerance of the user's that is tighter than onnxfix's own."""
        return not (self.matches or self.doubt) and self.error > (self.tolerance or 0)


class Judge:
    def __init__(
        self, reference: Reference, original: Subject, result: Subject, options: VerifyOptions, is_lossy: bool
    ) -> None:
        self.reference, self.result, self._options, self._is_lossy = reference, result, options, is_lossy
        self._original = reference.subject or original
        self._live = [changes.live_nodes(subject.model.graph) for subject in (self._original, result)]
        self._leeways = list(map(leeway_of, self._original.model.graph.outputs))

    @cached_property
    def pieces(self) -> Pieces | None:
        return Pieces(self.reference, self.result) if self.reference.subject else None

    def is_home(self, rig: Rig) -> bool:
        """Whether the rig has the reference's own kernels, so that only a rewrite can make a difference."""
        return rig.runner is self.reference.runner and rig.device is None

    def tolerance(self, before: list[ir.Node], after: list[ir.Node], *, same_kernels: bool = False) -> Tolerance:
        """For these nodes of the original, which became those of the result."""
        share = precision([*before, *after * self._is_lossy], is_optimized=not same_kernels)
        tolerance = Tolerance(share, self._options.atol, self._options.rtol)
        tolerance = tolerance if self.reference.subject else tolerance.for_a_file()
        return tolerance if same_kernels else tolerance.for_other_kernels()

    def run(self, rig: Rig, level: str, disabled: Sequence[str] = (), copy: Path | None = None) -> Judgement:
        """Try the result, or a `copy` that should give the same outputs."""
        same_kernels = self.is_home(rig) and level == "none"
        feeds = self.reference.feeds if same_kernels else self.reference.usual
        try:
            runs = rig.attempt(copy or (self.result.path if rig.is_fed else self.result.named), feeds, level, disabled)
        except RunFailure as failure:
            return Judgement(False, math.inf, detail=str(failure), ran=False)
        for feed, run in enumerate(runs):
            if isinstance(run, RunFailure):
                return Judgement(False, math.inf, detail=f"{run}{self._circumstances(feed)}", ran=False, feed=feed)
        if not rig.computes:
            return self._by_shapes(runs)
        return self._by_values(runs, rig, level, same_kernels)

    def agrees_with(self, runs: Sequence[Run], first_feed: int = 0) -> bool:
        """Whether what other kernels gave is like the reference, as far as it ran."""
        tolerance = replace(self.tolerance(*self._live), atol=None, rtol=None)
        pairs = self._pairs([*[None] * first_feed, *runs])
        return all(tolerance.accepts(got, want, self._leeways[output]) for _, output, got, want in pairs)

    def _pairs(self, runs: Sequence[Run]) -> list[tuple[int, int, Any, Any]]:
        return [
            (feed, output, got, want)
            for feed, (run, expected) in enumerate(zip(runs, self.reference.outputs, strict=False))
            for output, (got, want) in enumerate(zip(run, expected, strict=True) if isinstance(run, list) else ())
        ]

    def _by_shapes(self, runs: Sequence[Run]) -> Judgement:
        for feed, output, got, want in self._pairs(runs):
            if (found := shape_difference(got, want)).error:
                return Judgement(False, found.error, detail=f"{self._name(output)} {found.detail}", feed=feed)
        return Judgement(True, is_blind=any(run is None for run in runs))

    def _by_values(self, runs: Sequence[Run], rig: Rig, level: str, same_kernels: bool) -> Judgement:
        allowed = partial(self.tolerance, same_kernels=same_kernels)
        tolerance, error, misses = allowed(*self._live), 0.0, []
        for feed, output, got, want in self._pairs(runs):
            measure = self._leeways[output], self.reference.profiles[output]
            found = difference(got, want, *measure)
            error = max(error, found.error) if feed < len(self.reference.usual) else error
            if not (tolerance.accepts(got, want) if tolerance.is_users else found.error <= tolerance.share):
                misses.append(_Miss(feed, output, got, found))
        if tolerance.is_users:  # it was chosen for usual inputs
            own = replace(tolerance, atol=None, rtol=None)
            misses = [
                m
                for m in misses
                if m.feed < len(self.reference.usual) or m.difference.error > max(own.share, 4 * error)
            ]

        def culprit_on(feeds: Sequence[int]) -> Culprit | None:
            found = (self.pieces.first_culprit(feed, rig, level, allowed) for feed in feeds if self.pieces)
            return next(filter(None, found), None)

        if misses:
            return self._on_closer_look(misses, error, tolerance, culprit_on)
        # A coarse tolerance is for the rounding of quantizers. It is no licence for the nodes around them.
        if same_kernels and tolerance.share >= COARSE and error > FLOAT32 and not tolerance.is_users:
            with contextlib.suppress(RunFailure):
                if (culprit := culprit_on([0])) and not culprit.is_dequantized:
                    return Judgement(False, math.inf, None, f"{culprit.tensor} {culprit.detail}", culprit, feed=0)
        return Judgement(True, error, None if tolerance.is_users else tolerance.share)

    def _on_closer_look(
        self,
        misses: list[_Miss],
        error: float,
        tolerance: Tolerance,
        culprit_on: Callable[[Sequence[int]], Culprit | None],
    ) -> Judgement:
        share, chaotic, is_measured = tolerance.share, set(), False
        if not tolerance.is_users:
            with contextlib.suppress(RunFailure):
                limits = {m[:2]: NOISE_FACTOR * self.reference.noise[m.feed][m.output] for m in misses}
                chaotic, is_measured = {place for place, limit in limits.items() if limit > tolerance.ceiling}, True
                share = max([share, *(limit for place, limit in limits.items() if place not in chaotic)])
                misses = [m for m in misses if m[:2] in chaotic or m.difference.error > limits[m[:2]]]
            if not misses:
                return Judgement(True, error, share, "within the model's own rounding noise")
        worst = max(misses, key=lambda miss: (miss.feed < len(self.reference.usual), miss.difference.error))
        detail = f"{self._name(worst.output)} {worst.difference.detail}{self._circumstances(worst.feed)}"
        mismatch = Judgement(False, max(error, worst.difference.error), share, detail, feed=worst.feed)
        if all(miss[:2] in chaotic and self._is_residue(miss, tolerance) for miss in misses):
            return replace(mismatch, doubt=f"{self._name(worst.output)} is nothing but rounding errors")
        if self.pieces is None:
            return mismatch

        # Rounding can explain a miss in a chaotic output, one in a shape or an integer, and one at a tie.
        steady = [m for m in misses if m[:2] not in chaotic and m.feed < len(self.reference.usual)]
        is_explicable = is_measured and all(miss.difference.discrete for miss in steady)
        is_explicable = is_explicable and self.pieces.account_for({miss.output for miss in misses})
        try:
            culprit = culprit_on(list(dict.fromkeys([worst.feed, *(miss.feed for miss in misses)])))
        except RunFailure as failure:
            if not is_explicable or any(miss[:2] not in chaotic for miss in misses):
                return mismatch
            doubt = f"the model amplifies rounding errors, and its rewrites could not be run one by one ({failure})"
            return replace(mismatch, doubt=doubt)
        if not is_explicable or (culprit and not culprit.is_dequantized):
            return replace(mismatch, culprit=culprit)
        if culprit:
            doubt = f"{culprit.tensor} is no longer quantized and {culprit.detail}, which the model amplifies"
            return replace(mismatch, doubt=doubt)
        count = len(self.pieces.tensors)
        detail = f"the model amplifies rounding errors, so its {count} rewritten tensors were compared one by one"
        return Judgement(True, error, tolerance.share, detail)

    def _is_residue(self, miss: _Miss, tolerance: Tolerance) -> bool:
        """Whether both outputs are what cancellation leaves of the inputs."""

        def scale(item: Any) -> float:
            return max((scale_of(leaf) for leaf in leaves(item) if leaf.dtype.kind == "f"), default=0.0)

        both = [miss.got, self.reference.outputs[miss.feed][miss.output]]
        is_small = scale(both) <= min(tolerance.share, 1e-3) * scale(list(self.reference.feeds[miss.feed].values()))
        return is_small and math.isfinite(miss.difference.error)

    def _name(self, output: int) -> str | None:
        return self.result.model.graph.outputs[output].name

    def _circumstances(self, feed: int) -> str:
        if feed < len(self.reference.usual):
            return ""
        name, item = next(iter(self.reference.feeds[feed].items()))
        return f", on an extreme input ({name} of shape {list(next(leaves(item)).shape)})"
