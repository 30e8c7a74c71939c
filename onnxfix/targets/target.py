"""Runtimes, the problems that a model has on them, and the target that says which of those matter."""

import enum
import importlib.metadata
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnxfix.errors import OnnxfixError
from onnxfix.targets.tables import RELEASES, Release, table

PROVIDERS = ("cpu", "cuda")
OLDEST_TARGET_OPSET = 7
_DISTRIBUTIONS = ("onnxruntime-gpu", "onnxruntime")
_ORT_TARGET = re.compile(r"(cpu|cuda)(?:@v?(\d{1,3}\.\d{1,3}(?:\.\d{1,3})?)(\+)?)?", re.ASCII)
_ONNX_TARGET = re.compile(r"onnx(?:@(\d{1,3}))?", re.ASCII)


class Runtime(NamedTuple):
    """One provider in one ONNX Runtime release, or the ONNX standard itself."""

    provider: str
    release: Release

    def __str__(self) -> str:
        return self.provider if self == STANDARD else f"{self.provider}@{self.release}"


def runtimes(provider: str | None = None, *, first: str = "0.0", last: str = "999.0") -> frozenset[Runtime]:
    """`runtimes("cuda", last="1.17")`. Without a provider, both."""
    releases = [release for release in RELEASES if Release.parse(first) <= release <= Release.parse(last)]
    return frozenset(Runtime(name, release) for name in PROVIDERS if provider in (None, name) for release in releases)


STANDARD = Runtime("onnx", Release(0, 0))
ORT = runtimes()
EVERYWHERE = ORT | {STANDARD}


def spans(chosen: Iterable[Runtime]) -> list[str]:
    """Neighbouring releases run together: `["cpu 1.16-1.20", "cuda 1.17"]`."""
    found = []
    position = {release: index for index, release in enumerate(RELEASES)}
    numbered = enumerate(sorted(chosen))
    for _, run in itertools.groupby(numbered, lambda n: (n[1].provider, position.get(n[1].release, 0) - n[0])):
        first, *rest = (runtime for _, runtime in run)
        releases = f"{first.release}-{rest[-1].release}" if rest else str(first.release)
        found.append(first.provider if first == STANDARD else f"{first.provider} {releases}")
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
    error: str = ""  # what ONNX Runtime would say
    is_observed: bool = False  # in a run of one release, so nothing is known about the others

    def within(self, chosen: frozenset[Runtime]) -> "Problem":
        return replace(self, runtimes=self.runtimes & chosen)


@dataclass(frozen=True)
class Target:
    names: tuple[str, ...]
    strict: frozenset[Runtime]  # no problem may remain on these
    must_load: frozenset[Runtime]  # nodes may be stranded on these
    runtimes: frozenset[Runtime]  # repairs aim at all of these
    max_opset: int | None = None
    proofs: tuple[tuple[str, str], ...] = ()  # (provider, exact version): the two ends of each range
    notes: tuple[str, ...] = ()

    @classmethod
    def parse(cls, target: str | Sequence[str]) -> "Target":
        given = [target] if isinstance(target, str) else list(target)
        parts = [_parse(name.strip().lower()) for text in given for name in str(text).split(",")]
        if not parts:
            return _parse("portable")
        return cls(
            tuple(dict.fromkeys(name for part in parts for name in part.names)),
            frozenset().union(*(part.strict for part in parts)),
            frozenset().union(*(part.must_load for part in parts)),
            frozenset().union(*(part.runtimes for part in parts)),
            min((part.max_opset for part in parts if part.max_opset), default=None),
            tuple(dict.fromkeys(proof for part in parts for proof in part.proofs)),
            tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        )

    def minds(self, problem: Problem) -> bool:
        return not self.runtimes.isdisjoint(problem.runtimes)

    def is_blocked_by(self, problem: Problem) -> bool:
        return any(self.forbids(problem.effect, runtime) for runtime in problem.runtimes)

    def forbids(self, effect: Effect, runtime: Runtime) -> bool:
        if runtime in self.strict:
            return effect >= Effect.STRANDED
        return runtime in self.must_load and effect >= Effect.WRONG


def installed_version() -> str | None:
    for distribution in _DISTRIBUTIONS:
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def _parse(name: str) -> Target:
    oldest, newest = RELEASES[0], RELEASES[-1]
    if name == "portable":
        ends = tuple((provider, table(release).version) for release in (oldest, newest) for provider in PROVIDERS)
        return Target((name,), frozenset(), runtimes(first=str(newest)), ORT, proofs=ends)
    if match := _ONNX_TARGET.fullmatch(name):
        if match[1] and int(match[1]) < OLDEST_TARGET_OPSET:
            raise OnnxfixError(f"target {name}: the oldest opset that can be asked for is {OLDEST_TARGET_OPSET}")
        only = frozenset([STANDARD])
        return Target((name,), only, only, only, int(match[1]) if match[1] else None)
    if not (match := _ORT_TARGET.fullmatch(name)):
        raise OnnxfixError(f"unknown target {name!r}. Try cuda@1.17, cpu@1.20+, cuda, onnx@17 or portable")

    provider, version, onward = match[1], match[2] or installed_version() or str(newest), bool(match[3])
    release = Release.parse(version)
    if release < oldest:
        raise OnnxfixError(f"target {name}: ONNX Runtime {version} is older than {oldest}, the oldest known release")
    known = max(candidate for candidate in RELEASES if candidate <= release)
    notes = () if known == release else (f"ONNX Runtime {version} is newer than the tables; judged as {known}.",)
    chosen = runtimes(provider, first=str(known), last=str(newest if onward else known))
    exact = version if version.count(".") == 2 else table(known).version if known == release else f"{version}.0"
    versions = dict.fromkeys([exact, *([table(newest).version] if onward and known < newest else [])])
    return Target((name,), chosen, chosen, chosen, proofs=tuple((provider, end) for end in versions), notes=notes)
