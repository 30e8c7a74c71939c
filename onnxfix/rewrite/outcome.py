"""The result of legalizing one node, and how two such results compare."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from onnxfix.graph import Draft, Editor, op_name
from onnxfix.legality import Effect, Problem, Release
from onnxfix.legality.problems import worst_effects
from onnxfix.rewrite import cost
from onnxfix.rewrite.pass_forms import ANY_OP, Pass


@dataclass
class Outcome:
    """A node that stays as it is, or the draft that replaces it together with the outcomes of the draft's own nodes."""

    node: ir.Node
    problems: list[Problem] = field(default_factory=list)
    misfit: str | None = None  # why the node cannot be written at this opset at all
    refusal: str | None = None  # why no pass improved on it
    draft: Draft | None = None
    author: Pass | None = None  # None for an opset step
    parts: list["Outcome"] = field(default_factory=list)
    read_backs: int | None = None  # once the legalizer has counted them

    def walk(self) -> Iterator["Outcome"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def leaves(self) -> list["Outcome"]:
        if self.draft is None:
            return [self]
        return [leaf for part in self.parts for leaf in (part.leaves if part.draft else (part,))]

    @cached_property
    def faults(self) -> dict[Release, Effect]:
        """The worst effect that remains on each release."""
        return worst_effects(problem for leaf in self.leaves for problem in leaf.problems)

    @cached_property
    def stuck(self) -> str | None:
        return next((leaf.misfit for leaf in self.leaves if leaf.misfit), None)

    @cached_property
    def loss(self) -> str | None:
        return next((outcome.draft.loss for outcome in self.walk() if outcome.draft and outcome.draft.loss), None)

    @property
    def caveat(self) -> str | None:
        caveats = (outcome.draft.caveat for outcome in self.walk() if outcome.draft and outcome.draft.caveat)
        return "; ".join(dict.fromkeys(caveats)) or None

    @cached_property
    def growth(self) -> int:
        """The number of nodes added.

        A workaround for one fault counts as 0, so that it never causes a change of opset.
        """
        if self.author and self.author.only_for:
            return 0
        return max(0, sum(op_name(leaf.node) not in ("Identity", "Constant") for leaf in self.leaves) - 1)

    @cached_property
    def loses_fusion(self) -> bool:
        return cost.loses_fusion(self.node, (leaf.node for leaf in self.leaves))

    @property
    def authors(self) -> list[Pass]:
        return list({outcome.author.name: outcome.author for outcome in self.walk() if outcome.author}.values())

    @property
    def is_perfect(self) -> bool:
        if self.draft is None:  # this runs for every node, so it avoids the slower cached properties
            return not (self.misfit or any(problem.effect for problem in self.problems))
        return not (self.stuck or self.faults or self.loss)

    @property
    def merely_delegates(self) -> bool:
        """Whether the operator's own pass only led to a general pass, which may give the same result by itself."""
        same = (part for part in self.walk() if op_name(part.node) == op_name(self.node))
        is_general = [ANY_OP in part.author.ops for part in same if part.author]
        return any(is_general) and not is_general[0]

    def improves_on(self, other: "Outcome") -> bool:
        if self.stuck or other.stuck:
            return not self.stuck
        return self.faults != other.faults and not cost.is_worse_anywhere(self.faults, other.faults)

    def commit(self, editor: Editor, opset: int) -> None:
        if self.draft is None:
            if not self.node.domain:
                self.node.version = opset
            return
        editor.replace(self.node, self.draft)
        for part in self.parts:
            part.commit(editor, opset)
