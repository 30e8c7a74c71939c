"""The target: the runtimes that a user names, and so the problems that matter."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from onnxfix.errors import OnnxfixError
from onnxfix.tables import RELEASES
from onnxfix.targets.problems import Effect, Problem, Runtime
from onnxfix.targets.provider import Provider
from onnxfix.targets.providers import PROVIDERS

if TYPE_CHECKING:
    from onnxfix.targets.observed import Observed

PORTABLE = "portable"
_NAME = re.compile(r"(?P<provider>[^@+]+)(?:@v?(?P<version>[^@+]+)(?P<onward>\+)?)?")


@dataclass(frozen=True)
class Target:
    names: tuple[str, ...]
    strict: frozenset[Runtime]  # no problem may remain on these
    must_load: frozenset[Runtime]  # nodes may be stranded on these
    runtimes: frozenset[Runtime]  # repairs aim at all of these
    max_opset: int | None = None
    proofs: tuple[tuple[str, str], ...] = ()  # (provider, exact version): the two ends of each range
    notes: tuple[str, ...] = ()
    named: frozenset[tuple[str, str]] = frozenset()  # those of the proofs that are tried by default
    custom_ops: frozenset[str] = frozenset()  # supplied by the user's own library
    observed: tuple["Observed", ...] = ()  # what trials of this very model have shown

    @classmethod
    def parse(cls, target: str | Sequence[str], custom_ops: Sequence[str] = ()) -> "Target":
        given = [target] if isinstance(target, str) else list(target)
        parts = [_parse(name.strip().lower()) for text in given for name in str(text).split(",")] or [_parse(PORTABLE)]
        return cls(
            tuple(dict.fromkeys(name for part in parts for name in part.names)),
            frozenset().union(*(part.strict for part in parts)),
            frozenset().union(*(part.must_load for part in parts)),
            frozenset().union(*(part.runtimes for part in parts)),
            min((part.max_opset for part in parts if part.max_opset), default=None),
            tuple(dict.fromkeys(proof for part in parts for proof in part.proofs)),
            tuple(dict.fromkeys(note for part in parts for note in part.notes)),
            frozenset().union(*(part.named for part in parts)),
            frozenset(custom_ops),
        )

    @cached_property
    def providers(self) -> tuple[Provider, ...]:
        return tuple(PROVIDERS[name] for name in sorted({runtime.provider for runtime in self.runtimes}))

    @cached_property
    def fallbacks(self) -> "Target":
        """The same releases of the providers that run what the target's own cannot."""
        hosts = (r._replace(provider=host.name) for r in self.runtimes if (host := PROVIDERS[r.provider].fallback))
        return replace(self, runtimes=frozenset(hosts))

    def minds(self, problem: Problem) -> bool:
        return not self.runtimes.isdisjoint(problem.runtimes)

    def is_blocked_by(self, problem: Problem) -> bool:
        return any(self.forbids(problem.effect, runtime) for runtime in problem.runtimes)

    def forbids(self, effect: Effect, runtime: Runtime) -> bool:
        if runtime in self.strict:
            return effect >= Effect.STRANDED
        return runtime in self.must_load and effect >= Effect.WRONG


def reference_provider() -> Provider:
    return next(provider for provider in PROVIDERS.values() if provider.is_reference)


def cpu_beside(runtime: Runtime) -> Runtime:
    """The CPU that a user of this runtime has too: its fallback, itself, or the newest reference runtime."""
    provider = PROVIDERS[runtime.provider]
    if provider.fallback or provider.is_reference:
        return runtime._replace(provider=(provider.fallback or provider).name)
    return Runtime((reference := reference_provider()).name, reference.releases[-1])


def _parse(name: str) -> Target:
    if name == PORTABLE:
        whole = Target.parse([f"{known.name}@{RELEASES[0]}+" for known in PROVIDERS.values() if known.is_portable])
        newest = frozenset(runtime for runtime in whole.runtimes if runtime.release == RELEASES[-1])
        return replace(whole, names=(name,), strict=frozenset(), must_load=newest, named=frozenset())
    match = _NAME.fullmatch(name)
    if not match or match["provider"] not in PROVIDERS:
        raise OnnxfixError(f"unknown target {name!r}. Try {', '.join(PROVIDERS)} or {PORTABLE}; see `onnxfix targets`")
    provider = match["provider"]
    choice = PROVIDERS[provider].choose(match["version"], bool(match["onward"]))
    chosen = frozenset(Runtime(provider, release) for release in choice.releases)
    proofs = tuple((provider, version) for version in choice.versions)
    return Target(
        (name,),
        chosen,
        chosen,
        chosen,
        choice.max_opset,
        proofs,
        choice.notes,
        frozenset(proofs[:1]),
    )
