"""A fault that a trial of this very model has shown, as a rule for which nodes are illegal."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfix.graph import op_name, rank, schemas, stored_tensor, type_name
from onnxfix.graph.chains import Chain
from onnxfix.graph.nodes import attribute_key
from onnxfix.targets.problems import Problem

Traits = frozenset[tuple[str, Hashable]]


@dataclass(frozen=True)
class Observed:
    """Nodes like the one that failed are taken to fail too. A form that differs in any trait is worth a trial."""

    problem: Problem
    ops: tuple[str, ...]  # one node, or two of which the second reads the first
    traits: tuple[Traits, ...]

    @classmethod
    def of(cls, problem: Problem, nodes: tuple[ir.Node, ...]) -> "Observed":
        # Between two nodes a copy is the cure that was seen to work, so another opset is no way out.
        traits = (_traits(node, node.version if len(nodes) == 1 else None) for node in nodes)
        return cls(problem, tuple(map(op_name, nodes)), tuple(traits))

    def widened(self, again: "Observed") -> "Observed":
        """Another form has failed too, so what set it apart does not matter."""
        problem = replace(self.problem, runtimes=self.problem.runtimes | again.problem.runtimes)
        return Observed(problem, self.ops, tuple(a & b for a, b in zip(self.traits, again.traits, strict=True)))

    def holds(self, node: ir.Node, opset: int) -> bool:
        if op_name(node) != self.ops[-1] or not self.traits[-1] <= _traits(node, opset):
            return False
        if len(self.ops) == 1:
            return True
        return any(self.traits[0] <= _traits(match[0], opset) for match in Chain("! ".join(self.ops)).matches(node))


def _traits(node: ir.Node, opset: int | None) -> Traits:
    found: Mapping[str, Hashable] = {
        "types": tuple(map(type_name, node.inputs)),
        "ranks": tuple(map(rank, node.inputs)),
        "constants": tuple(stored_tensor(value) is not None for value in node.inputs),
        "attributes": frozenset(key for key in attribute_key(node) if key[1] != ir.AttributeType.GRAPH),
        **({"version": schemas.since(op_name(node), opset)} if opset and not node.domain else {}),
    }
    return frozenset(found.items())
