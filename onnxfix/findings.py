"""What onnxfix found, and what it did about it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxfix.legality import RUNTIMES, STANDARD, Effect, Problem, Release, Target, all_releases
from onnxfix.legality.problems import worst_effects
from onnxfix.legality.target import cpu_beside
from onnxfix.runtimes.versions import spans


@dataclass(frozen=True)
class SketchNode:
    """The parts of a node that a report needs to draw it."""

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
    unfused: str | None = None  # the operator whose fused kernel is lost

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
    affects: tuple[str, ...]  # the target's releases that have the problem, such as "cuda@1.17"
    upgrade: str | None  # the release from which on no repair is needed
    blocking: bool  # whether it keeps the model from meeting the target
    fix: Fix | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Transfer:
    """A copy between host and device that ONNX Runtime is predicted to insert."""

    value: str
    to_device: bool
    source: str | None  # the operator that computes it; None for an input
    readers: tuple[str, ...]  # the operators on the other side


class Premise(NamedTuple):
    """A condition that a machine must meet for the original model to be a valid reference on it."""

    text: str  # why the original is not a valid reference if the condition fails
    probe: str | None = None  # a model without inputs, in ONNX's text format, that returns whether it is true


class Occurrence(NamedTuple):
    problem: Problem
    where: str
    fix: Fix | None = None
    reason: str | None = None


def group(occurrences: Iterable[Occurrence], target: Target, upgrade: str | None = None) -> tuple[Finding, ...]:
    """Make one finding for each cause, with the most serious first."""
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
            tuple(map(str, sorted(problem.releases & target.releases))),
            upgrade if problem.effect else None,
            target.is_blocked_by(problem),
            fix,
            reason,
        )
        for problem, fix, reason in ordered
    )


def first_sound_version(problems: Iterable[Problem], target: Target) -> str | None:
    """The version from which on the model needs no repair at all, if the target's runtimes are of one product."""
    names = {runtime.name for runtime in target.runtimes}
    troubled = [release.version for release in worst_effects(problems) if release.runtime in names]
    if not troubled or len({runtime.product for runtime in target.runtimes}) > 1:
        return None
    if any(runtime.is_probed for runtime in target.runtimes):  # only the target's own releases have been judged
        return None
    versions = sorted({version for runtime in target.runtimes for version in runtime.versions})
    return next((str(version) for version in versions if version > max(troubled)), None)


def side_effects(before: Iterable[Problem], after: Collection[Problem], target: Target) -> Iterator[str]:
    """Notes on how a repair harms ONNX conformance, or the portable runtimes that are outside the target."""
    was, versions = worst_effects(before), {cpu_beside(release).version for release in target.releases}
    watched = {r for r in all_releases() if r.version in versions and RUNTIMES[r.runtime].is_portable} | {STANDARD}
    worse: dict[tuple[Effect, str], set[Release]] = defaultdict(set)
    for problem in sorted(after, key=lambda problem: (-problem.effect, problem.message)):
        for release in problem.releases & watched - target.releases:
            if problem.effect > was.get(release, Effect.HINT):
                was[release] = problem.effect
                worse[problem.effect, problem.message].add(release)
    for (_, message), where in worse.items():
        names = " and ".join(spans(where))
        yield f"The result is worse than the original for {names}: {message}. Add that target if you need it."


@dataclass(frozen=True)
class Status:
    """The worst effect that a model has on one release."""

    effect: str  # "ok", "stranded", "wrong" or "fails"
    stranded: int = 0  # nodes


def statuses(occurrences: Iterable[Occurrence], target: Target) -> dict[str, Status]:
    worst: dict[Release, Effect] = dict.fromkeys(sorted(target.releases), Effect.HINT)
    stranded: Counter[Release] = Counter()
    for problem, count in Counter(occurrence.problem for occurrence in occurrences).items():
        for release in problem.releases & target.releases:
            worst[release] = max(worst[release], problem.effect)
            stranded[release] += count * (problem.effect == Effect.STRANDED)
    return {
        str(release): Status(effect.name.lower() if effect else "ok", stranded[release] * (effect == Effect.STRANDED))
        for release, effect in worst.items()
    }
