"""Which nodes of one model the other does not have. Values are matched by name."""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import all_nodes, op_name
from onnxfix.graph.extraction import reads
from onnxfix.graph.nodes import SMALL


class Fingerprints:
    """Gives equal keys to nodes that apply the same operation to values of the same names."""

    def __init__(self, *, with_versions: bool = True, with_weights: bool = True) -> None:
        self._with_versions, self._with_weights = with_versions, with_weights
        self._digests: dict[ir.TensorProtocol, Hashable] = {}

    def of(self, node: ir.Node) -> Hashable:
        version = schemas.since(op_name(node), node.version or 1) if self._with_versions else None
        operands = tuple(value and self._value(value) for value in node.inputs)
        attributes = frozenset((name, self._content(found.value)) for name, found in node.attributes.items())
        return op_name(node), version, operands, attributes, tuple(value.name for value in node.outputs)

    def _value(self, value: ir.Value) -> Hashable:
        return value.name, self._content(value.const_value)

    def _content(self, item: Any) -> Hashable:
        if isinstance(item, ir.Graph):
            return tuple(map(self.of, item)), tuple(map(self._value, (*item.inputs, *item.outputs)))
        if isinstance(item, tuple | list):
            return tuple(map(self._content, item))
        if hasattr(item, "tobytes"):
            return self._digest(item) if self._with_weights or item.size <= SMALL else None
        return item if isinstance(item, Hashable) else repr(item)

    def _digest(self, tensor: ir.TensorProtocol) -> Hashable:
        if tensor not in self._digests:
            data = repr(tensor.numpy().tolist()).encode() if tensor.dtype == ir.DataType.STRING else tensor.tobytes()
            self._digests[tensor] = tensor.dtype, tuple(tensor.shape.numpy()), hashlib.sha256(data).digest()
        return self._digests[tensor]


def changed_nodes(graph: ir.Graph, other: ir.Graph) -> set[ir.Node]:
    fingerprints = Fingerprints()
    known = set(map(fingerprints.of, other))
    return {node for node in graph if fingerprints.of(node) not in known}


def respelled_nodes(graph: ir.Graph, other: ir.Graph) -> list[ir.Node]:
    """Like `changed_nodes`, but including subgraphs, and ignoring operator versions and large weights."""
    fingerprints = Fingerprints(with_versions=False, with_weights=False)
    known = set(map(fingerprints.of, all_nodes(other)))
    return [node for node in all_nodes(graph) if fingerprints.of(node) not in known]


def downstream(
    graph: ir.Graph, starts: Iterable[ir.Node], stops: Callable[[ir.Value], bool] = lambda value: False
) -> list[ir.Value]:
    """The values that these nodes affect, in order. The walk includes a value that `stops`, and ends there."""
    pending, affected, spreading = set(starts), [], set[ir.Value]()
    for node in graph:
        if node in pending or not spreading.isdisjoint(reads(node)):
            affected += [value for value in node.outputs if value.name]
            spreading.update(value for value in node.outputs if not stops(value))
    return affected
