"""Turns a fault that was seen in a trial of the user's model into a rule for which nodes are illegal."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import dims, op_name, rank, stored_tensor, type_name
from onnxfix.graph.chains import Chain
from onnxfix.graph.nodes import SMALL, attribute_key
from onnxfix.legality.problems import Problem

Traits = frozenset[tuple[str, Hashable]]
Form = tuple[Traits, ...]  # one entry for each node

_LAYER_TRAITS = frozenset(["sizes", "values", "sources"])  # the traits that vary between a network's layers
_KIND_TRAITS = frozenset(["types", "ranks", "constants", "attributes", "outputs", "version"])


@dataclass(frozen=True)
class Observed:
    """Makes nodes illegal if they have all the traits of a form that failed. Any other form may be tried."""

    problem: Problem
    ops: tuple[str, ...]  # one node, or two of which the second reads the first
    forms: frozenset[Form]

    @classmethod
    def of(cls, problem: Problem, nodes: tuple[ir.Node, ...]) -> "Observed":
        form = tuple(_traits(node, node.version) for node in nodes)
        # A fault between two nodes was seen to need a copy between them, so another opset does not avoid it.
        form = _without(form, {"version", *_LAYER_TRAITS}) if len(nodes) > 1 else form
        return cls(problem, tuple(map(op_name, nodes)), frozenset([form]))

    def widened(self, again: "Observed") -> "Observed":
        """Add another failed form. If it is listed already, the rule missed it, so match on fewer traits."""
        (form,) = again.forms
        looser = (_without(form, {"version", *traits}) for traits in ((), _LAYER_TRAITS, _LAYER_TRAITS | _KIND_TRAITS))
        fresh = next((form for form in looser if form not in self.forms), None)
        problem = replace(self.problem, releases=self.problem.releases | again.problem.releases)
        return Observed(problem, self.ops, self.forms | {fresh} if fresh else self.forms)

    def among(self, others: Collection["Observed"]) -> "Observed":
        """If a similar node has failed before, extend the rule to all nodes of that kind."""
        kinds = {_without(form, _LAYER_TRAITS) for other in others if other.ops == self.ops for form in other.forms}
        return replace(self, forms=self.forms | (kinds & {_without(form, _LAYER_TRAITS) for form in self.forms}))

    def holds(self, node: ir.Node, opset: int) -> bool:
        if op_name(node) != self.ops[-1]:
            return False
        traits = _traits(node, opset)
        forms = [form for form in self.forms if form[-1] <= traits]
        if len(self.ops) == 1 or not forms:
            return bool(forms)
        firsts = (_traits(match[0], opset) for match in Chain("! ".join(self.ops)).matches(node))
        return any(form[0] <= first for first in firsts for form in forms)


def _without(form: Form, names: Collection[str]) -> Form:
    return tuple(frozenset(trait for trait in traits if trait[0] not in names) for traits in form)


def _traits(node: ir.Node, opset: int | None) -> Traits:
    found: Mapping[str, Hashable] = {
        "types": tuple(map(type_name, node.inputs)),
        "ranks": tuple(map(rank, node.inputs)),
        "constants": tuple(stored_tensor(value) is not None for value in node.inputs),
        "attributes": frozenset(key for key in attribute_key(node) if key[1] != ir.AttributeType.GRAPH),
        "outputs": tuple(value.name != "" for value in node.outputs),
        "version": schemas.since(op_name(node), opset) if opset and not node.domain else None,
        "sizes": tuple(tuple(size if isinstance(size, int) else None for size in dims(v) or ()) for v in node.inputs),
        "values": tuple(map(_small_constant, node.inputs)),
        "sources": tuple(map(_source, node.inputs)),
    }
    return frozenset(found.items())


def _small_constant(value: ir.Value | None) -> bytes | None:
    tensor = stored_tensor(value)
    if tensor is None or tensor.size > SMALL or tensor.dtype == ir.DataType.STRING:
        return None
    return tensor.tobytes()


def _source(value: ir.Value | None) -> str | None:
    """The operator that computes a value, looking through nodes that only copy it."""
    node = value.producer() if value and stored_tensor(value) is None else None
    if node is None:
        return None
    return _source(node.inputs[0]) if node.op_type in ("Concat", "Identity") and len(node.inputs) == 1 else node.op_type
