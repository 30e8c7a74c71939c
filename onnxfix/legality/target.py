"""The target: the releases that a user names, and so the problems that matter."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from onnxfix.errors import OnnxfixError
from onnxfix.legality.float16 import WideTensor
from onnxfix.legality.knowledge import Knowledge
from onnxfix.legality.problems import STANDARD, Effect, Problem
from onnxfix.legality.profile import Profile
from onnxfix.options import RepairOptions, Targets, names_in
from onnxfix.runtimes import Release, Runtime
from onnxfix.runtimes.registry import RUNTIMES, reference_runtime
from onnxfix.runtimes.runtime import Choice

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
    ranks: tuple[tuple[str, int], ...] = ()  # by tensor: what runs have shown, where inference finds none
    knowledge: tuple[Knowledge, ...] = ()  # of the releases that are probed

    @classmethod
    def of(cls, options: RepairOptions) -> "Target":
        chosen = [runtime for runtime in RUNTIMES.values() if runtime.option and getattr(options, runtime.option)]
        parts = [_of_choice(runtime.name, runtime, Choice(runtime.versions, ("",))) for runtime in chosen]
        return cls._joined([*_parts(options.target), *parts], names_in(options.custom_ops))

    @classmethod
    def parse(cls, target: Targets, custom_ops: Sequence[str] = ()) -> "Target":
        return cls._joined(_parts(target), custom_ops)

    @classmethod
    def _joined(cls, parts: Sequence["Target"], custom_ops: Sequence[str]) -> "Target":
        parts = parts or [_parse(PORTABLE)]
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
            knowledge=tuple(dict.fromkeys(knowledge for part in parts for knowledge in part.knowledge)),
        )

    @cached_property
    def runtimes(self) -> tuple[Runtime, ...]:
        return tuple(RUNTIMES[name] for name in sorted({release.runtime for release in self.releases}))

    @cached_property
    def fallbacks(self) -> "Target":
        """The releases that run what the target's own cannot."""
        return replace(self, releases=frozenset(filter(None, map(fallback_of, self.releases))))

    @cached_property
    def opset_bounds(self) -> tuple[tuple[Release, int, int], ...]:
        """The oldest and newest opset of each release for which the target, and not a table, says that."""
        learned = ((one.release, one.header.oldest_opset, one.header.newest_opset) for one in self.knowledge)
        return (*learned, *([(STANDARD, 0, self.max_opset)] if self.max_opset else []))

    @property
    def needs_a_trial(self) -> bool:
        """Whether it has a runtime that neither tables nor a profile describe."""
        return not all(runtime.basis for runtime in self.runtimes)

    def newest_ir(self, release: Release) -> int:
        learned = [knowledge.header.newest_ir for knowledge in self.knowledge if knowledge.release == release]
        return min(learned) if learned else RUNTIMES[release.runtime].newest_ir(release.version)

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


def _parts(target: Targets) -> list[Target]:
    """Commas separate names, unless the text is the path of a file."""
    given = names_in(target) if target is not None else []
    return [_parse(name.strip()) for text in given for name in ([text] if os.path.isfile(text) else text.split(","))]  # noqa: PTH113


def _parse(text: str) -> Target:
    for runtime in RUNTIMES.values():
        if choice := runtime.claim(text):
            return _of_choice(text, runtime, choice)
    if (name := text.lower()) == PORTABLE:
        runtimes = [runtime for runtime in RUNTIMES.values() if runtime.is_portable]
        whole = Target.parse([f"{runtime.name}@{runtime.versions[0]}+" for runtime in runtimes])
        newest = frozenset(max(runtime.releases()) for runtime in runtimes)
        return replace(whole, names=(name,), strict=frozenset(), must_load=newest, named=frozenset())
    match = _NAME.fullmatch(name)
    if not match or match["runtime"] not in RUNTIMES:
        known = (runtime.name for runtime in RUNTIMES.values() if runtime.product)
        raise OnnxfixError(f"unknown target {name!r}. Try {', '.join(known)} or {PORTABLE}; see `onnxfix targets`")
    runtime = RUNTIMES[match["runtime"]]
    return _of_choice(name, runtime, runtime.choose(match["version"], bool(match["onward"])))


def _of_choice(name: str, runtime: Runtime, choice: Choice) -> Target:
    chosen = frozenset(Release(runtime.name, version) for version in choice.versions)
    ends = tuple((runtime.name, version) for version in choice.to_try)
    paths = {release: runtime.profile(release.version) for release in sorted(chosen)}
    shipped = (Profile.shipped(path, release) for release, path in paths.items() if path)
    profiles = (Profile.read(choice.profile, min(chosen)),) if choice.profile else tuple(shipped)
    named = frozenset(ends[:1])
    return Target((name,), chosen, chosen, chosen, choice.max_opset, ends, choice.notes, named, knowledge=profiles)
