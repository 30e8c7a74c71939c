"""Runtimes, and the problems that a model has on them."""

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnxfix.tables import Release
from onnxfix.targets.provider import UNVERSIONED
from onnxfix.targets.providers import PROVIDERS


class Runtime(NamedTuple):
    """One provider in one release."""

    provider: str
    release: Release

    @classmethod
    def parse(cls, name: str) -> "Runtime":
        provider, _, release = name.partition("@")
        return cls(provider, Release.parse(release) if release else UNVERSIONED)

    def __str__(self) -> str:
        return self.provider if self.release == UNVERSIONED else f"{self.provider}@{self.release}"


def runtimes(kernels: str | None = None, *, first: str = "0.0", last: str = "999.0") -> frozenset[Runtime]:
    """`runtimes("cuda", last="1.17")`: those that have this provider's kernels. By default, all in ONNX Runtime."""
    return frozenset(
        Runtime(provider.name, release)
        for provider in PROVIDERS.values()
        if (provider.kernels == kernels if kernels else provider.is_in_ort)
        for release in provider.releases
        if Release.parse(first) <= release <= Release.parse(last)
    )


STANDARD = Runtime("onnx", UNVERSIONED)
ORT = runtimes()
EVERYWHERE = frozenset(Runtime(name, release) for name, known in PROVIDERS.items() for release in known.releases)


def spans(chosen: Iterable[Runtime]) -> list[str]:
    """Neighbouring releases run together: `["cpu 1.16-1.20", "cuda 1.17"]`."""

    def run_of(numbered: tuple[int, Runtime]) -> object:
        index, (provider, release) = numbered
        return provider, release.major, release.minor - index

    found = []
    for _, run in itertools.groupby(enumerate(sorted(chosen)), run_of):
        first, *rest = (runtime for _, runtime in run)
        found.append(str(first).replace("@", " ") + (f"-{rest[-1].release}" if rest else ""))
    return found


class Effect(enum.IntEnum):
    """What a problem does to a model, mildest first."""

    HINT = 0
    STRANDED = 1
    WRONG = 2
    FAILS = 3


@dataclass(frozen=True)
class Problem:
    """One cause. Nodes with equal problems are reported together, so the message names no single node."""

    kind: str  # a key of `onnxfix.kinds.KINDS`
    message: str
    effect: Effect = Effect.FAILS
    runtimes: frozenset[Runtime] = EVERYWHERE
    error: str = ""  # what the runtime would say
    is_observed: bool = False  # in a run of one release, and only presumed in the others
    is_regional: bool = False  # no rewrite of one node is held to it

    def within(self, chosen: frozenset[Runtime]) -> "Problem":
        return replace(self, runtimes=self.runtimes & chosen)


def worst_effects(problems: Iterable[Problem]) -> dict[Runtime, Effect]:
    """The gravest effect on each runtime that has any."""
    ordered = sorted(set(problems), key=lambda problem: problem.effect)
    return {runtime: problem.effect for problem in ordered if problem.effect for runtime in problem.runtimes}
