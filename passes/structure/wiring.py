"""Repairs how nodes are connected and ordered, and reports cycles and undefined values."""

import graphlib
from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Editor, all_nodes, is_used, label
from onnxfix.graph.nodes import model_graphs
from onnxfix.legality import Problem, Trait, all_releases, releases_with, releases_without, validity
from onnxfix.passes.structure.scopes import nested_graphs
from onnxfix.rewrite import Context, Defect, repairs, written_anew

_OUTER_OUTPUT = Problem(
    "wiring", "a subgraph returns an outer value", error="is an outer scope value being returned directly"
)
_PASSED_THROUGH = Problem(
    "wiring",
    "a function returns its input",
    releases=releases_with(Trait.CHECKS_CALLS),
    error="failed validating the check: !(it.GetName().empty())",
)
_UNSORTED = Problem("wiring", "the nodes are not sorted", error="Nodes in a graph must be topologically sorted")
_CYCLE = Problem("damaged", "the graph has a cycle", error="the graph is not acyclic")
_DANGLING = Problem(
    "damaged",
    "a node reads a value that nothing defines",
    error="is not a graph input, initializer, or output of a previous node",
)
_UNPRODUCED = Problem("damaged", "nothing produces an output", error="Graph output does not exist in the graph")
_TOO_MANY_ARGUMENTS = Problem(
    "damaged",
    "a call has more inputs or outputs than its function",
    releases=releases_with(Trait.CHECKS_CALLS),
    error="Number of actual parameters cannot exceed number of formal parameters",
)
_INVALID_UNUSED_FUNCTION = Problem(
    "wrong-opset", "a function that nothing calls is invalid", error="Invalid input count for op"
)
_LONGEST_LISTED_CYCLE = 8


@repairs
def reconnect_subgraph_results(context: Context) -> Iterator[Defect]:
    """Return the value that the subgraph computes for this output.

    A converter that puts a Cast after an If renames the If's output. It also renames a branch's value of the same name,
    but not the entry in the branch's list of outputs, which then names a value that the branch does not define.
    """
    for nested in nested_graphs(context.model):
        body, computed = nested.graph, {value.name: value for node in nested.graph for value in node.outputs}
        # The body's outputs match the node's from the end, since a Loop's body returns its condition first.
        for position, outer in zip(reversed(range(len(body.outputs))), reversed(nested.owner.outputs), strict=False):
            returned, meant = body.outputs[position], computed.get(outer.name) if outer.name else None
            if _is_undefined(returned) and returned.name not in nested.earlier and meant and not is_used(meant):
                yield Defect(_UNPRODUCED, returned.name or "", partial(_set_output, context.editor, meant, position))


@repairs
def copy_returned_values(context: Context) -> Iterator[Defect]:
    """Return the value through an Identity.

    A subgraph may not return a value of an enclosing graph as it is, nor a function one of its inputs.
    """
    editor = context.editor
    for nested in nested_graphs(context.model):
        for position, value in enumerate(nested.graph.outputs):
            if _is_undefined(value) and (outer := nested.anywhere.get(value.name)):
                yield Defect(
                    _OUTER_OUTPUT,
                    value.name or "",
                    partial(_return_through_identity, editor, nested.graph, position, outer),
                )
    for function in context.model.functions.values():
        for position, value in enumerate(function.outputs):
            if value.is_graph_input():
                yield Defect(
                    _PASSED_THROUGH,
                    function.name,
                    partial(_return_through_identity, editor, function.graph, position, value),
                )


@repairs
def sort_nodes(context: Context) -> Iterator[Defect]:
    """Put each node after those that it reads from.

    ONNX Runtime sorts the main graph by itself, but neither subgraphs nor functions. A cycle cannot be repaired.
    """
    for graph in list(model_graphs(context.model)):
        if (early := _first_misplaced(graph)) is None:
            continue
        try:
            order = list(graphlib.TopologicalSorter({node: _sources(node) for node in graph}).static_order())
        except graphlib.CycleError as error:
            cycle = [label(node) for node in error.args[1]]
            path = cycle if len(cycle) <= _LONGEST_LISTED_CYCLE else [*cycle[:_LONGEST_LISTED_CYCLE], "...", cycle[-1]]
            yield Defect(_CYCLE, cycle[0], reason=f"{' -> '.join(path)} has no beginning")
            continue
        graph.extend(order)  # for every target, since all later passes need sorted nodes
        refusing = releases_without(Trait.FORGIVES_THE_FILE) if graph is context.model.graph else all_releases()
        yield Defect(_UNSORTED.within(refusing), label(early), mend=written_anew)


@repairs
def name_missing_values(context: Context) -> Iterator[Defect]:
    """Name each value that is read or returned but never defined. Only the model's author knows what it was.

    This is what an edit leaves when it deletes or renames a node and forgets its readers. The runtime stops at the
    first such value; the report lists them all.
    """
    functions = context.model.functions
    for graph in model_graphs(context.model):
        for node in graph:
            for value in dict.fromkeys(node.inputs):
                if value is not None and _is_undefined(value):
                    reason = f"{value.name!r} is no input, initializer or node output; export the model again"
                    yield Defect(_DANGLING, label(node), reason=reason)
            callee = functions.get(node.op_identifier()) if functions else None
            if callee and (len(node.inputs) > len(callee.inputs) or len(node.outputs) > len(callee.outputs)):
                reason = f"{callee.name} has {len(callee.inputs)} inputs and {len(callee.outputs)} outputs"
                yield Defect(_TOO_MANY_ARGUMENTS, label(node), reason=reason)
        for value in filter(_is_undefined, graph.outputs):
            yield Defect(_UNPRODUCED, value.name or "", reason="no node has an output of that name")


@repairs
def drop_broken_unused_functions(context: Context) -> Iterator[Defect]:
    """Remove a function that nothing calls and that holds an invalid node. It can keep the model from loading.

    A local function is part of the model even if nothing calls it, so removing it changes no result.
    """
    model = context.model
    called = {node.op_identifier() for graph in model_graphs(model) for node in graph} if model.functions else set()
    for identifier, function in list(model.functions.items()):
        nodes = () if identifier in called else all_nodes(function)
        if any(_is_malformed(node, function.opset_imports.get(node.domain, 1)) for node in nodes):
            yield Defect(_INVALID_UNUSED_FUNCTION, function.name, partial(model.functions.pop, identifier))


def _is_malformed(node: ir.Node, version: int) -> bool:
    node.version = version
    return validity.malformation(node) is not None


def _is_undefined(value: ir.Value) -> bool:
    return value.producer() is None and not value.is_graph_input() and not value.is_initializer()


def _set_output(editor: Editor, value: ir.Value, position: int) -> None:
    assert isinstance(value.graph, ir.Graph)
    stated = value.graph.outputs[position]
    value.name, value.type, value.shape = editor.fresh_name(value.name or ""), stated.type, stated.shape
    value.graph.outputs[position] = value


def _return_through_identity(editor: Editor, graph: ir.Graph, position: int, source: ir.Value) -> None:
    returned = graph.outputs[position]
    copy = ir.Value(name=editor.fresh_name(source.name or ""), type=returned.type, shape=returned.shape)
    graph.append(ir.Node("", "Identity", [source], outputs=[copy], name=editor.fresh_name(f"{source.name}/Identity")))
    graph.outputs[position] = copy


def _sources(node: ir.Node) -> list[ir.Node]:
    """The nodes in the same graph as `node` that it or its subgraphs read from."""
    producers = [value.producer() for inner in all_nodes([node]) for value in inner.inputs if value is not None]
    return [producer for producer in producers if producer is not None and producer.graph is node.graph]


def _first_misplaced(graph: ir.Graph) -> ir.Node | None:
    seen: set[ir.Node] = set()
    for node in graph:
        if not seen.issuperset(_sources(node)):
            return node
        seen.add(node)
    return None
