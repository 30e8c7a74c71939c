"""The passes and opset steps that one repair may use."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from onnxfix.errors import OnnxfixError
from onnxfix.rewrite.opset_steps import Steps
from onnxfix.rewrite.pass_forms import ANY_OP, Context, Defect, ModelPass, Pass, Stage, Staged


@dataclass(frozen=True)
class Catalog:
    node_passes: tuple[Pass, ...]
    stages: Mapping[Stage, tuple[Staged, ...]]
    steps: Steps
    users: frozenset[str] = frozenset()  # the names of the passes that are not built in

    @property
    def passes(self) -> list[Pass | Staged]:
        return [*self.node_passes, *(found for stage in self.stages.values() for found in stage)]

    def extended(self, extra: Sequence[Pass | ModelPass]) -> "Catalog":
        """Add a user's passes.

        Node passes go before the built-in ones, and model passes and rules end the TYPES stage.
        """
        rules = tuple(found for found in extra if isinstance(found, ModelPass))
        return Catalog(
            (*(found for found in extra if isinstance(found, Pass)), *self.node_passes),
            {**self.stages, Stage.TYPES: self.stages[Stage.TYPES] + rules},
            self.steps,
            frozenset(found.name for found in extra),
        )

    def without(self, skip: Sequence[str]) -> "Catalog":
        if unknown := sorted(set(skip) - {found.name for found in self.passes}):
            raise OnnxfixError(f"there is no pass named {unknown[0]!r}; `onnxfix explain` lists them")

        def remaining(stage: Sequence[Staged]) -> Iterator[Staged]:
            for found in stage:
                if found.name not in skip:
                    yield found
                # Only the pass itself can find its problem, so it still runs, without mending.
                elif isinstance(found, ModelPass) and found.name not in self.users:
                    yield replace(found, find=partial(_unmended, found))

        kept = tuple(found for found in self.node_passes if found.name not in skip)
        return replace(self, node_passes=kept, stages={key: tuple(remaining(s)) for key, s in self.stages.items()})

    def for_op(self, op: str) -> list[Pass]:
        """The passes for an operator, in the order to try them.

        Passes for one kind of fault come early, since they change the least.
        """
        found = self._by_op.get(op, []) + self._by_op.get(ANY_OP, [])
        return sorted(
            found,
            key=lambda p: (p.name not in self.users, not p.goes_first, not p.only_for, not p.keeps_fused),
        )

    @cached_property
    def _by_op(self) -> dict[str, list[Pass]]:
        index: dict[str, list[Pass]] = {}
        for found in self.node_passes:
            for op in found.ops:
                index.setdefault(op, []).append(found)
        return index


def _unmended(skipped: ModelPass, context: Context) -> Iterator[Defect]:
    for defect in skipped.find(context):
        yield replace(defect, mend=None, reason=f"the pass {skipped.name} is skipped") if defect.mend else defect
