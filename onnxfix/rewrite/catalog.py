"""Collects the passes and opset steps that the modules of `onnxfix.passes` define."""

import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import onnxfix.passes
from onnxfix.errors import OnnxfixError
from onnxfix.rewrite.rules import ANY_OP, Context, Defect, ModelPass, Pass, Stage
from onnxfix.rewrite.steps import Step, Steps


@dataclass(frozen=True)
class Catalog:
    passes: tuple[Pass | ModelPass, ...]
    steps: Steps

    def customised(self, extra: Sequence[Pass | ModelPass], skip: Sequence[str]) -> "Catalog":
        passes = (*extra, *self.passes)
        if unknown := sorted(set(skip) - {found.name for found in passes}):
            raise OnnxfixError(f"there is no pass named {unknown[0]!r}; `onnxfix explain` lists them")
        # The tables find what a node's pass would have repaired, but a model pass is its own detector.
        detectors = [
            replace(found, find=partial(_unmended, found))
            for found in self.passes
            if found.name in skip and isinstance(found, ModelPass) and found.stage != Stage.TIDY
        ]
        return replace(self, passes=(*(found for found in passes if found.name not in skip), *detectors))

    def for_op(self, op: str) -> list[Pass]:
        """The passes written for this operator, then the general ones."""
        return self._by_op.get(op, []) + self._by_op.get(ANY_OP, [])

    def at(self, stage: Stage) -> list[ModelPass]:
        chosen = [found for found in self.passes if isinstance(found, ModelPass) and found.stage == stage]
        return sorted(chosen, key=lambda found: found.order)

    @cached_property
    def _by_op(self) -> dict[str, list[Pass]]:
        index: dict[str, list[Pass]] = {}
        for found in self.passes:
            if isinstance(found, Pass):
                for op in found.ops:
                    index.setdefault(op, []).append(found)
        return index


def _unmended(skipped: ModelPass, context: Context) -> Iterator[Defect]:
    for defect in skipped.find(context):
        yield replace(defect, mend=None, reason=f"the pass {skipped.name} is skipped") if defect.mend else defect


@cache
def built_in() -> Catalog:
    members = list({id(member): member for member in _members()}.values())
    passes = tuple(member for member in members if isinstance(member, Pass | ModelPass))
    return Catalog(passes, Steps(member for member in members if isinstance(member, Step)))


def _members() -> Iterator[object]:
    for found in pkgutil.walk_packages(onnxfix.passes.__path__, "onnxfix.passes."):
        module = importlib.import_module(found.name)
        yield from vars(module).values()
        yield from getattr(module, "STEPS", ())
