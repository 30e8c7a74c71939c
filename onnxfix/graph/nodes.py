"""Reading nodes, and walking graphs. `node.version` is the opset that the node is written for."""

from collections.abc import Hashable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.errors import Unsupported
from onnxfix.graph.meta_keys import REPLACES

ORIGIN = "onnxfix.origin"
SMALL = 128  # elements: axes, pads and shapes, but not weights
ASK_FOR_SIZES = ("Shape", "Size")
_HOLD_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


class Origin(NamedTuple):
    """For a node that onnxfix wrote: the original node that it stands for, and the pass that began the rewrite."""

    label: str
    author: str


def op_name(node: ir.Node) -> str:
    """`Conv`, or `com.microsoft::FusedConv`."""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def replaced(value: ir.Value) -> ir.Value:
    """The model's own value that a draft's output stands for, or else `value` itself."""
    while REPLACES in value.meta:
        value = value.meta[REPLACES]
    return value


def origin(node: ir.Node) -> Origin | None:
    found: Origin | None = node.meta.data.get(ORIGIN)
    return found


def label(node: ir.Node) -> str:
    """A name for the node that the user can find in the original model."""
    if found := origin(node):
        return found.label
    return node.name or next((output.name for output in node.outputs if output.name), node.op_type)


def inputs(node: ir.Node, count: int) -> list[Any]:
    """Exactly `count` inputs, with None for those left out. Refuses a node that has more."""
    if any(value is not None for value in node.inputs[count:]):
        raise Unsupported(f"it has more than the {count} inputs that onnxfix knows")
    return [*node.inputs[:count], *[None] * (count - len(node.inputs))]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.data.get(name)
    if found is None:
        return default
    return list(found.value) if isinstance(found.value, tuple) else found.value


def attributes(node: ir.Node, *without: str) -> dict[str, Any]:
    """The attributes, for passing on to another node."""
    return {name: found for name, found in node.attributes.items() if name not in without}


def options(node: ir.Node, **defaults: Any) -> SimpleNamespace:
    """The named attributes or their defaults. Refuses any other attribute, so that none is silently ignored."""
    if unknown := sorted(node.attributes.keys() - defaults.keys()):
        raise Unsupported(f"onnxfix does not know its attribute {unknown[0]}")
    # An attribute is a float32, and so is its default, even for a float64 tensor.
    stored = {name: float(np.float32(value)) if isinstance(value, float) else value for name, value in defaults.items()}
    return SimpleNamespace(**{name: attribute(node, name, default) for name, default in stored.items()})


def attribute_key(node: ir.Node) -> tuple[tuple[str, ir.AttributeType, Hashable], ...]:
    """Equal for nodes with equal attributes. Graphs and large tensors compare by identity."""
    return tuple([(name, found.type, _hashable(found.value)) for name, found in node.attributes.data.items()])


def _hashable(value: Any) -> Hashable:
    if isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_hashable, value))
    if hasattr(value, "tobytes") and value.size <= SMALL and value.dtype != ir.DataType.STRING:
        return value.dtype, value.shape.numpy(), value.tobytes()
    return value if isinstance(value, Hashable) else repr(value)


def consumers(value: ir.Value) -> list[ir.Node]:
    """The nodes in the model that read a value; drafts do not count."""
    return [node for node in value.consumers() if node.graph is not None]


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or any(node.graph is not None for node, _ in value.uses())


def wants(node: ir.Node, position: int) -> bool:
    """Whether a rewrite has to produce this output."""
    if position >= len(node.outputs) or node.outputs[position].name == "":
        return False
    return node.graph is None or is_used(node.outputs[position])


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for candidate in node.attributes.data.values():  # the plain dict; this is the hottest loop
        if candidate.type in _HOLD_GRAPHS and (held := candidate.value) is not None:
            found += [held] if candidate.type == ir.AttributeType.GRAPH else held
    return found


def all_nodes(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Each node, then the nodes of its subgraphs."""
    for node in nodes:
        yield node
        if node.attributes.data:
            for graph in subgraphs(node):
                yield from all_nodes(graph)


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    yield graph
    for node in all_nodes(graph):
        if node.attributes.data:
            yield from subgraphs(node)


def model_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, the functions' bodies, and every subgraph of either."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        yield from all_graphs(root)


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Every value that a graph or its subgraphs define."""
    for scope in all_graphs(graph):
        yield from scope.inputs
        yield from (value for value in scope.initializers.values() if not value.is_graph_input())
        for node in scope:
            yield from node.outputs


def detach(nodes: Iterable[ir.Node]) -> None:
    """Disconnect nodes that are not in the model from their inputs, so that they no longer count as uses."""
    for node in all_nodes(nodes):
        for position in range(len(node.inputs)):
            node.replace_input_with(position, None)
