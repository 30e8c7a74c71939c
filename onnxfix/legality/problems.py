"""The problems that a model has in some releases."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from onnxfix.runtimes.registry import all_releases
from onnxfix.runtimes.versions import UNVERSIONED, Release

if TYPE_CHECKING:
    from onnxfix.graph.limits import Limit

STANDARD = Release("onnx", UNVERSIONED)  # the standard itself, as onnx.checker enforces it


class Effect(enum.IntEnum):
    """What a problem does to a model, mildest first."""

    HINT = 0
    STRANDED = 1
    WRONG = 2
    FAILS = 3


@dataclass(frozen=True)
class Problem:
    """One cause. Nodes with equal problems are reported together, so the message names no single node."""

    kind: str  # a key of `onnxfix.legality.kinds.KINDS`
    message: str
    effect: Effect = Effect.FAILS
    releases: frozenset[Release] = field(default_factory=all_releases)
    error: str = ""  # what the runtime would say
    is_observed: bool = False  # in a run of one release, and only presumed in the others
    is_regional: bool = False  # a multi-node pass repairs it, so a rewrite of one node may leave it
    limit: "tuple[Limit, int] | None" = None  # what is exceeded, and the most that these releases take

    def within(self, chosen: frozenset[Release]) -> "Problem":
        return replace(self, releases=self.releases & chosen)


def worst_effects(problems: Iterable[Problem]) -> dict[Release, Effect]:
    """The worst effect in each release that has more than a hint."""
    ordered = sorted(set(problems), key=lambda problem: problem.effect)
    return {release: problem.effect for problem in ordered if problem.effect for release in problem.releases}
