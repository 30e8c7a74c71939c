"""Walks the subgraphs of a model, together with the outer names that each can see."""

from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import subgraphs


class Nested(NamedTuple):
    graph: ir.Graph
    owner: ir.Node
    earlier: ChainMap[str | None, ir.Value]  # defined before the owner
    anywhere: ChainMap[str | None, ir.Value]  # defined in an enclosing graph, in any order


def nested_graphs(model: ir.Model) -> Iterator[Nested]:
    """Every subgraph, outermost first. The mappings of a result are valid only until the iterator advances."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        yield from _within(root, ChainMap(), ChainMap())


def _inputs_and_initializers(graph: ir.Graph) -> list[ir.Value]:
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values()]))


def own_values(graph: ir.Graph) -> list[ir.Value]:
    return [*_inputs_and_initializers(graph), *(value for node in graph for value in node.outputs if value.name)]


def _within(
    graph: ir.Graph, earlier: ChainMap[str | None, ir.Value], anywhere: ChainMap[str | None, ir.Value]
) -> Iterator[Nested]:
    if not any(subgraphs(node) for node in graph if node.attributes):
        return
    earlier = earlier.new_child({value.name: value for value in _inputs_and_initializers(graph)})
    anywhere = anywhere.new_child({value.name: value for value in own_values(graph)})
    for node in graph:
        for body in subgraphs(node):
            yield Nested(body, node, earlier, anywhere)
            yield from _within(body, earlier, anywhere)
        earlier.update({value.name: value for value in node.outputs if value.name})
