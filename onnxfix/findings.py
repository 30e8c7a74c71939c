"""What onnxfix found, and what it did about it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxfix.targets import ORT, PROVIDERS, RELEASES, STANDARD, Effect, Problem, Runtime, Target, spans
from onnxfix.targets.problems import worst_effects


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
    affects: tuple[str, ...]  # the target's runtimes that have the problem, such as "cuda@1.17"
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
    """What has to be true of a machine for the original to compute there what it is meant to."""

    text: str  # why the original is no reference otherwise
    probe: str | None = None  # a model without inputs, in ONNX's text format, that returns whether it is true


class Occurrence(NamedTuple):
    problem: Problem
    where: str
    fix: Fix | None = None
    reason: str | None = None


def group(occurrences: Iterable[Occurrence], target: Target, upgrade: str | None = None) -> tuple[Finding, ...]:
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
            upgrade if problem.effect else None,
            target.is_blocked_by(problem),
            fix,
            reason,
        )
        for problem, fix, reason in ordered
    )


def first_sound_release(problems: Iterable[Problem], target: Target) -> str | None:
    """The release from which on a model with these problems needs no repair at all for the target's providers."""
    providers = {provider.name for provider in target.providers}
    troubled = [runtime for runtime in worst_effects(problems) if runtime.provider in providers]
    if not troubled or not all(provider.is_in_ort for provider in target.providers):
        return None
    return next((str(release) for release in RELEASES if release > max(r.release for r in troubled)), None)


def side_effects(before: Iterable[Problem], after: Collection[Problem], target: Target) -> Iterator[str]:
    """How a repair makes the model worse for providers outside the target, in the releases that the target names."""
    was, named = worst_effects(before), {runtime.release for runtime in target.runtimes & ORT} or {RELEASES[-1]}
    watched = {r for r in ORT if r.release in named and PROVIDERS[r.provider].is_portable} | {STANDARD}
    worse: dict[tuple[Effect, str], set[Runtime]] = defaultdict(set)
    for problem in sorted(after, key=lambda problem: (-problem.effect, problem.message)):
        for runtime in problem.runtimes & watched - target.runtimes:
            if problem.effect > was.get(runtime, Effect.HINT):
                was[runtime] = problem.effect
                worse[problem.effect, problem.message].add(runtime)
    for (_, message), where in worse.items():
        names = " and ".join(spans(where))
        yield f"The result is worse than the original for {names}: {message}. Add that target if you need it."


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
