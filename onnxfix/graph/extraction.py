"""Extracts the part of a model that computes certain values."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfix.graph.inference import Declaration, declare
from onnxfix.graph.nodes import all_nodes, detach

InputName = Callable[[ir.Value], str | None]  # gives the name for a value that is to become an input, else None


def reads(node: ir.Node) -> list[ir.Value]:
    """The values of the node's own graph that it or its subgraphs read."""
    found = (value for inner in all_nodes([node]) for value in inner.inputs if value is not None)
    return [value for value in dict.fromkeys(found) if value.graph is node.graph]


def needed_nodes(outputs: Sequence[ir.Value], is_cut: Callable[[ir.Value], object] = lambda _: False) -> list[ir.Node]:
    """The nodes that compute the outputs from the graph's inputs and from the values that are cut."""
    needed = dict.fromkeys(node for value in outputs if (node := value.producer()))
    pending = list(needed)
    while pending:
        for value in reads(pending.pop()):
            if (source := value.producer()) and source not in needed and not is_cut(value):
                needed[source] = None
                pending.append(source)
    return list(needed)


def extract(model: ir.Model, outputs: Sequence[ir.Value], input_name: InputName = lambda _: None) -> None:
    """Reduce a model, in place, to what these outputs need. A value that becomes an input can be an output too."""
    graph, kept = model.graph, set(needed_nodes(outputs, input_name))
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    read = dict.fromkeys(value for node in graph if node in kept for value in reads(node) if value.producer())
    names = {value: name for value in read if (name := input_name(value))}
    detach(dropped := [node for node in graph if node not in kept])
    graph.remove(dropped)
    inputs = [value for value in graph.inputs if value.uses() or value.is_graph_output()]
    for value, name in names.items():
        inputs.append(given := ir.Value(name=name, type=value.type, shape=value.shape))
        declare(given, Declaration(value.type, value.shape and ir.Shape([None] * len(value.shape))))
        for reader, position in list(value.uses()):
            reader.replace_input_with(position, given)
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output()):
            del graph.initializers[name]
    for value in outputs:
        if not value.is_graph_input():
            declare(value, None)
