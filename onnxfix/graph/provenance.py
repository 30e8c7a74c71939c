"""Whether a value follows from constants alone, from sizes too, or from the model's data."""

import enum
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from onnxfix.graph.folded import is_repeatable
from onnxfix.graph.nodes import ASK_FOR_SIZES, all_nodes, op_name
from onnxfix.graph.values import small_constant, stored_tensor

_PROVENANCE = "onnxfix.provenance"


class Provenance(enum.IntEnum):
    CONSTANT = 0  # fixed sizes count as constants
    SIZES = 1
    DATA = 2


def provenance(value: ir.Value) -> Provenance:
    for node in upstream([value], lambda other: _direct(other) is not None):
        known = [_direct(operand) for operand in node.inputs if operand is not None]
        found = max((Provenance.DATA if one is None else one for one in known), default=Provenance.CONSTANT)
        for output in node.outputs:
            output.meta[_PROVENANCE] = found
    return Provenance(_direct(value) or 0)


def forget(nodes: Iterable[ir.Node]) -> None:
    """Clear the cached answers, since a rewrite upstream can make a value constant."""
    for value in (value for node in nodes for value in node.outputs):
        value.meta.data.pop(_PROVENANCE, None)


def upstream(values: Iterable[ir.Value], is_known: Callable[[ir.Value], bool]) -> Iterator[ir.Node]:
    """The nodes that compute these values from known ones, each after those that it reads. They may be drafts."""
    seen: set[ir.Node] = set()
    pending: list[tuple[ir.Value, bool]] = [(value, False) for value in values]
    while pending:
        value, is_ready = pending.pop()
        node = value.producer()
        if node is not None and is_ready:
            yield node
        elif node is not None and node not in seen and not is_known(value):
            seen.add(node)
            pending += [(value, True), *((operand, False) for operand in outer_inputs(node))]


def outer_inputs(node: ir.Node) -> list[ir.Value]:
    """The values that a node and its subgraphs read, other than those that the subgraphs define."""
    inner = list(all_nodes([node]))
    graphs = {other.graph for other in inner[1:]}
    read = dict.fromkeys(value for other in inner for value in other.inputs if value is not None)
    return [value for value in read if value.graph is None or value.graph not in graphs]


def _direct(value: ir.Value) -> Provenance | None:
    """The answer, if it does not depend on the operands of the value's node."""
    if stored_tensor(value) is not None or small_constant(value) is not None:
        return Provenance.CONSTANT
    node = value.producer()
    if node is None or not is_repeatable(node):
        return Provenance.DATA
    known: Provenance | None = value.meta.data.get(_PROVENANCE)
    return Provenance.SIZES if op_name(node) in ASK_FOR_SIZES else known
