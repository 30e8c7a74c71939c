"""Decides whether one run of the result matches the reference."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from onnxfix.options import VerifyOptions
from onnxfix.runtime import RunFailure, Runner, outputs_of
from onnxfix.verification import compare
from onnxfix.verification.compare import Difference, Tolerance, difference
from onnxfix.verification.locate import NOISE_FACTOR, Culprit, Pieces
from onnxfix.verification.reference import Reference
from onnxfix.verification.subject import Subject

_CHAOTIC = 0.02  # an output that rounding moves by more than this cannot vouch for a model
_FOREIGN_FACTOR = 50  # for outputs from another implementation, whose own noise cannot be measured


class _Miss(NamedTuple):
    feed: int
    output: int
    difference: Difference


@dataclass(frozen=True)
class Judgement:
    matches: bool
    error: float
    tolerance: float | None
    detail: str = ""  # how it differs, or how it was compared if not directly
    culprit: Culprit | None = None
    ran: bool = True
    doubt: str | None = None  # why a difference proves nothing


class Judge:
    def __init__(self, reference: Reference, result: Subject, options: VerifyOptions) -> None:
        self.reference, self.result = reference, result
        models = [subject.model for subject in (reference.subject, result) if subject]
        share = compare.precision(*models)
        if reference.subject is None and share <= compare.FLOAT32:
            share *= _FOREIGN_FACTOR
        self._tolerance = Tolerance(share, options.atol, options.rtol, steps=int(share >= compare.QUANTIZED))

    @cached_property
    def pieces(self) -> Pieces | None:
        return Pieces(self.reference, self.result) if self.reference.subject else None

    def run(
        self, runner: Runner, provider: str, level: str, slack: float = 1, disabled: Sequence[str] = ()
    ) -> Judgement:
        """Run the result and judge it. Raises RunFailure if it does not run.

        `slack` widens the tolerance for runs whose kernels are not the reference's.
        """
        attempts = runner.run(
            self.result.path, self.reference.feeds, provider, level=level, disabled=disabled, exact_integers=True
        )
        runs = list(map(outputs_of, attempts))
        share = self._tolerance.share
        tolerance = replace(self._tolerance, share=min(share * slack, max(5 * share, _CHAOTIC)))
        pairs = [
            (feed, output, got, want)
            for feed, (run, expected) in enumerate(zip(runs, self.reference.outputs, strict=True))
            for output, (got, want) in enumerate(zip(run, expected, strict=True))
        ]
        error = max((difference(got, want, tolerance.steps).error for *_, got, want in pairs), default=0.0)
        misses = [_Miss(f, o, difference(a, b)) for f, o, a, b in pairs if not tolerance.accepts(a, b)]
        if not misses:
            return Judgement(True, error, None if tolerance.is_users else tolerance.share)
        return self._on_closer_look(misses, error, tolerance, runner, provider, level)

    def _on_closer_look(
        self, misses: list[_Miss], error: float, tolerance: Tolerance, runner: Runner, provider: str, level: str
    ) -> Judgement:
        share, calm = tolerance.share, None
        if not tolerance.is_users:
            with contextlib.suppress(RunFailure):
                allowed = [NOISE_FACTOR * noise for noise in self.reference.noise]
                calm = [limit <= max(_CHAOTIC, 5 * self._tolerance.share) for limit in allowed]
                share = max([share, *(limit for limit, is_calm in zip(allowed, calm, strict=True) if is_calm)])
                misses = [m for m in misses if not (calm[m.output] and m.difference.error <= allowed[m.output])]
            if not misses:
                return Judgement(True, error, share, "within the model's own rounding noise")

        worst = max(misses, key=lambda miss: miss.difference.error)
        name = self.result.model.graph.outputs[worst.output].name
        mismatch = Judgement(False, error, share, f"{name} {worst.difference.detail}")
        if self.pieces is None:
            return mismatch
        # Rounding can explain a miss in a chaotic output, and one in a shape or an integer.
        steady = [miss for miss in misses if calm is None or calm[miss.output]]
        is_explicable = calm is not None and all(miss.difference.discrete for miss in steady)
        is_explicable = is_explicable and self.pieces.account_for({miss.output for miss in misses})
        try:
            feeds = dict.fromkeys([worst.feed, *(miss.feed for miss in misses)])
            found = (self.pieces.first_culprit(feed, runner, provider, level, tolerance) for feed in feeds)
            culprit = next(filter(None, found), None)
        except RunFailure as failure:
            if steady or not is_explicable:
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
