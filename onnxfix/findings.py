"""What onnxfix found, and what it did about it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxfix.targets import RELEASES, Effect, Problem, Runtime, Target


@dataclass(frozen=True)
class SketchNode:
    """Just enough of a node to draw it."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Fix:
    description: str
    passes: tuple[str, ...] = ()
    loss: str | None = None  # how the numbers change, if they do
    before: tuple[SketchNode, ...] = field(default=(), compare=False, repr=False)
    after: tuple[SketchNode, ...] = field(default=(), compare=False, repr=False)
    caveat: str | None = None  # the unusual inputs, such as NaN, for which the result differs

    @property
    def lossy(self) -> bool:
        return self.loss is not None


@dataclass(frozen=True)
class Finding:
    """One cause and every place that it occurs, with its `fix` or the `reason` that there is none."""

    kind: str
    message: str
    effect: str  # "hint", "stranded", "wrong" or "fails"
    error: str  # what ONNX Runtime would say
    where: tuple[str, ...]
    affects: tuple[str, ...]  # the target's runtimes that have the problem, such as "cuda@1.17"
    upgrade: str | None  # the release from which on no repair is needed
    blocking: bool  # whether it keeps the model from meeting the target
    fix: Fix | None = None
    reason: str | None = None


class Occurrence(NamedTuple):
    problem: Problem
    where: str
    fix: Fix | None = None
    reason: str | None = None


def group(occurrences: Iterable[Occurrence], target: Target) -> tuple[Finding, ...]:
    """One finding a cause, the gravest first."""
    places: dict[tuple[Problem, Fix | None, str | None], list[str]] = {}
    for problem, where, fix, reason in occurrences:
        places.setdefault((problem, fix, reason), []).append(where)
    ordered = sorted(places, key=lambda key: (not target.is_blocked_by(key[0]), -key[0].effect))
    return tuple(
        Finding(
            problem.kind,
            problem.message,
            problem.effect.name.lower(),
            problem.error,
            tuple(filter(None, places[problem, fix, reason])),
            tuple(map(str, sorted(problem.runtimes & target.runtimes))),
            _first_unaffected(problem, target),
            target.is_blocked_by(problem),
            fix,
            reason,
        )
        for problem, fix, reason in ordered
    )


def _first_unaffected(problem: Problem, target: Target) -> str | None:
    providers = {runtime.provider for runtime in problem.runtimes & target.runtimes}
    if "onnx" in providers or problem.is_observed:
        return None
    last = max(runtime.release for runtime in problem.runtimes if runtime.provider in providers)
    return next((str(release) for release in RELEASES if release > last), None)


@dataclass(frozen=True)
class Status:
    """How a model fares on one runtime."""

    effect: str  # "ok", "stranded", "wrong" or "fails"
    stranded: int = 0  # nodes


def statuses(occurrences: Iterable[Occurrence], target: Target) -> dict[str, Status]:
    worst: dict[Runtime, Effect] = dict.fromkeys(sorted(target.runtimes), Effect.HINT)
    stranded: Counter[Runtime] = Counter()
    for problem, count in Counter(occurrence.problem for occurrence in occurrences).items():
        for runtime in problem.runtimes & target.runtimes:
            worst[runtime] = max(worst[runtime], problem.effect)
            stranded[runtime] += count * (problem.effect == Effect.STRANDED)
    return {
        str(runtime): Status(effect.name.lower() if effect else "ok", stranded[runtime] * (effect == Effect.STRANDED))
        for runtime, effect in worst.items()
    }
