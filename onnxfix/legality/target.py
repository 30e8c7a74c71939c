"""The target: the releases that a user names, and so the problems that matter."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from onnxfix.errors import OnnxfixError
from onnxfix.legality.float16 import WideTensor
from onnxfix.legality.problems import Effect, Problem
from onnxfix.runtimes import Release, Runtime
from onnxfix.runtimes.registry import RUNTIMES, reference_runtime

if TYPE_CHECKING:
    from onnxfix.legality.observed import Observed

PORTABLE = "portable"
_NAME = re.compile(r"(?P<runtime>[^@+]+)(?:@v?(?P<version>[^@+]+)(?P<onward>\+)?)?")


@dataclass(frozen=True)
class Target:
    names: tuple[str, ...]
    strict: frozenset[Release]  # no problem may remain on these
    must_load: frozenset[Release]  # the model has to run and be right on these, though nodes may be stranded
    releases: frozenset[Release]  # repairs aim at all of these
    max_opset: int | None = None
    range_ends: tuple[tuple[str, str], ...] = ()  # each a runtime's name and an exact version
    notes: tuple[str, ...] = ()
    named: frozenset[tuple[str, str]] = frozenset()  # the range ends that are tried by default
    custom_ops: frozenset[str] = frozenset()  # supplied by the user's own library
    observed: tuple["Observed", ...] = ()  # what runs of this very model have shown
    wide_tensors: tuple[tuple[WideTensor, ...], ...] = ()  # what each run in emulated float16 has asked for

    @classmethod
    def parse(cls, target: str | Sequence[str], custom_ops: Sequence[str] = ()) -> "Target":
        given = [target] if isinstance(target, str) else list(target)
        parts = [_parse(name.strip().lower()) for text in given for name in str(text).split(",")] or [_parse(PORTABLE)]
        return cls(
            tuple(dict.fromkeys(name for part in parts for name in part.names)),
            frozenset().union(*(part.strict for part in parts)),
            frozenset().union(*(part.must_load for part in parts)),
            frozenset().union(*(part.releases for part in parts)),
            min((part.max_opset for part in parts if part.max_opset), default=None),
            tuple(dict.fromkeys(end for part in parts for end in part.range_ends)),
            tuple(dict.fromkeys(note for part in parts for note in part.notes)),
            frozenset().union(*(part.named for part in parts)),
            frozenset(custom_ops),
        )

    @cached_property
    def runtimes(self) -> tuple[Runtime, ...]:
        return tuple(RUNTIMES[name] for name in sorted({release.runtime for release in self.releases}))

    @cached_property
    def fallbacks(self) -> "Target":
        """The releases that run what the target's own cannot."""
        return replace(self, releases=frozenset(filter(None, map(fallback_of, self.releases))))

    def minds(self, problem: Problem) -> bool:
        return not self.releases.isdisjoint(problem.releases)

    def is_blocked_by(self, problem: Problem) -> bool:
        return any(self.forbids(problem.effect, release) for release in problem.releases)

    def forbids(self, effect: Effect, release: Release) -> bool:
        if release in self.strict:
            return effect >= Effect.STRANDED
        return release in self.must_load and effect >= Effect.WRONG


def fallback_of(release: Release) -> Release | None:
    fallback = RUNTIMES[release.runtime].fallback
    return Release(fallback.name, release.version) if fallback else None


def cpu_beside(release: Release) -> Release:
    """The CPU release that a user of this release also has: its fallback, itself, or the newest reference one."""
    reference = reference_runtime()
    return fallback_of(release) or (release if release.runtime == reference.name else max(reference.releases()))


def _parse(name: str) -> Target:
    if name == PORTABLE:
        runtimes = [runtime for runtime in RUNTIMES.values() if runtime.is_portable]
        whole = Target.parse([f"{runtime.name}@{runtime.versions[0]}+" for runtime in runtimes])
        newest = frozenset(max(runtime.releases()) for runtime in runtimes)
        return replace(whole, names=(name,), strict=frozenset(), must_load=newest, named=frozenset())
    match = _NAME.fullmatch(name)
    if not match or match["runtime"] not in RUNTIMES:
        raise OnnxfixError(f"unknown target {name!r}. Try {', '.join(RUNTIMES)} or {PORTABLE}; see `onnxfix targets`")
    runtime = match["runtime"]
    choice = RUNTIMES[runtime].choose(match["version"], bool(match["onward"]))
    chosen = frozenset(Release(runtime, version) for version in choice.versions)
    ends = tuple((runtime, version) for version in choice.to_try)
    return Target((name,), chosen, chosen, chosen, choice.max_opset, ends, choice.notes, frozenset(ends[:1]))
