"""Quirks: cases in which a node has a kernel, but the runtime refuses it or computes it wrongly."""

import enum
from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property
from typing import Any

import onnx_ir as ir

from onnxfix.graph.chains import Chain, Match
from onnxfix.graph.limits import Limit
from onnxfix.graph.node_checks import damage
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.legality.problems import Effect, Problem
from onnxfix.runtimes import Release
from onnxfix.runtimes.registry import RUNTIMES
from onnxfix.runtimes.runtime import Runtime


class Basis(enum.Enum):
    """The evidence for a quirk."""

    MEASURED = "measured"  # in the real releases: on the CPU, by placement, or in a dry run
    GPU = "seen on an H100"  # in some releases; the source gives the range
    SPECIFICATION = "guaranteed limit"  # the device at hand may allow more
    SOURCE = "read in the source"


@dataclass(frozen=True)
class Avoid:
    """Returned by a condition when a dynamic size may trigger the fault, but a repair would slow all other sizes."""

    sizes: str  # completes "avoid ..."


@dataclass(frozen=True)
class Quirk:
    """A condition on operator, attributes, types and release.

    `when` gets the node in any version of its operator. It may return a set of releases, to narrow `on`.
    For a dynamic size, it returns true if an ordinary value triggers the fault, or `Avoid` to give only a hint.
    """

    ops: str  # separated by spaces
    message: str
    effect: Effect
    on: frozenset[Release]
    when: Callable[[Any], object] = lambda node: True
    error: str = ""
    kind: str = "quirk"
    _: KW_ONLY
    example: Example | None = None  # only what was observed in a user's model has none
    basis: Basis = Basis.MEASURED
    spared_opsets: range = range(0)  # of the model
    only_with: str = ""  # unusual values that it needs, such as "NaN"; it is then documented, but not reported
    is_regional: bool = False  # a multi-node pass repairs it later, so a rewrite of one node may leave it
    limit: tuple[Limit, int] | None = None  # what the node exceeds, and the most that the runtime takes

    @cached_property
    def anchors(self) -> frozenset[str]:
        """The operators of the nodes that the quirk is reported on."""
        return frozenset(self.ops.split())

    def can_occur_among(self, ops: Set[str]) -> bool:
        return True

    def problem(self, node: ir.Node) -> Problem | None:
        if not (verdict := self.holds(node)):
            return None
        if isinstance(verdict, Avoid):
            return Problem(self.kind, f"{self.message}; avoid {verdict.sizes}", Effect.HINT, self.on, self.error)
        affected = self.on & verdict if isinstance(verdict, frozenset) else self.on
        return Problem(
            self.kind, self.message, self.effect, affected, self.error, is_regional=self.is_regional, limit=self.limit
        )

    def holds(self, node: ir.Node) -> object:
        return self.when(node)


@dataclass(frozen=True)
class FusionQuirk(Quirk):
    """An optimizer bug on nodes that are each correct alone. `ops` is a `Chain`, and `when` gets its match."""

    when: Callable[[Match], object] = lambda match: True
    kind: str = OPTIMIZER_BUG

    @cached_property
    def chain(self) -> Chain:
        return Chain(self.ops)

    @cached_property
    def anchors(self) -> frozenset[str]:
        return self.chain.anchors

    def can_occur_among(self, ops: Set[str]) -> bool:
        return not any(map(ops.isdisjoint, self.chain.required))

    def holds(self, node: ir.Node) -> object:
        sound = (match for match in self.chain.matches(node) if not any(map(damage, match.nodes)))
        return next(filter(None, map(self.when, sound)), None)


def quirks_of(*runtimes: Runtime) -> list[Quirk]:
    """The quirks of these runtimes, and of the runtimes whose kernels they share or fall back on."""
    drawn_on = (used for runtime in runtimes for used in (runtime, RUNTIMES[runtime.kernels], runtime.fallback) if used)
    return list({id(quirk): quirk for runtime in dict.fromkeys(drawn_on) for quirk in runtime.quirks()}.values())


@cache
def quirks_by_op(runtimes: tuple[Runtime, ...]) -> Mapping[str, tuple[Quirk, ...]]:
    names = {used.name for runtime in runtimes for used in (runtime, runtime.fallback) if used}
    index: dict[str, tuple[Quirk, ...]] = defaultdict(tuple)
    for quirk in quirks_of(*runtimes):
        if not quirk.only_with and any(release.runtime in names for release in quirk.on):
            for op in quirk.anchors:
                index[op] += (quirk,)
    return dict(index)


def is_model_input(value: ir.Value | None) -> bool:
    """Whether a caller supplies the value, and so may pass one that triggers a quirk. Computed ones are trusted."""
    return value is not None and value.producer() is None and value.const_value is None
