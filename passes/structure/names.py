"""Repairs of duplicate names: of nodes, values, functions and attributes, and of values that shadow an outer one."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import (
    Editor,
    all_graphs,
    all_nodes,
    label,
    meta_keys,
    op_name,
    subgraphs,
)
from onnxfix.graph.nodes import model_graphs
from onnxfix.legality import Effect, Problem, Trait, releases_with, releases_without
from onnxfix.passes.structure.scopes import Nested, nested_graphs, own_values
from onnxfix.rewrite import Context, Defect, repairs, tidies, written_anew

_LAYER = Problem(
    "names",
    "TensorRT needs the names of quantizers, Ifs and Loops to be unique across branches",
    Effect.FAILS,
    releases_with(Trait.NEEDS_UNIQUE_LAYER_NAMES),
)
_NEED_UNIQUE_NAMES = ("DequantizeLinear", "QuantizeLinear", "If", "Loop")
_NODE = Problem(
    "names",
    "two nodes have the same name",
    releases=releases_with(Trait.NEEDS_UNIQUE_NODE_NAMES),
    error="two nodes with same node name",
)
_VALUE = Problem("names", "a value is defined twice", error="Duplicate definition of name")
_REDEFINITIONS = {
    "value": _VALUE,
    "interface": _VALUE,
    "input": Problem("names", "an input is listed twice", error="Duplicate definition-site"),
    "initializer": Problem(
        "names", "two initializers have the same name", releases=releases_without(Trait.FORGIVES_THE_FILE)
    ),
}
_SHADOWING_VALUE = Problem(
    "names", "a subgraph redefines an outer name", error="Graph must be in single static assignment (SSA) form"
)
_SHADOWING_WEIGHT = Problem(
    "names",
    "a subgraph's initializer hides an outer value that a sibling reads",
    Effect.WRONG,
    releases_with(Trait.CONFUSES_SHADOWED_NAMES),
)


@repairs
def rename_duplicate_nodes(context: Context) -> Iterator[Defect]:
    """Give each node a name of its own.

    `onnx.checker` accepts two nodes with one name in a graph, and ONNX Runtime does not. A Constant may share its
    name, since it becomes an initializer first. TensorRT wants some names to be unique across branches too.
    """
    for node in _duplicate_layers(context.model.graph) if context.target.minds(_LAYER) else ():
        yield Defect(_LAYER, label(node), partial(_rename, context.editor, node))
    for graph in model_graphs(context.model):
        seen = set()
        for node in graph:
            if op_name(node) == "Constant":
                continue
            if node.name and node.name in seen:
                yield Defect(_NODE, node.name, partial(_rename, context.editor, node))
            seen.add(node.name)


@repairs
def rename_duplicate_values(context: Context) -> Iterator[Defect]:
    """Give each value a name of its own; a reader gets the nearest definition before it.

    That is a guess, and needs `--allow-lossy`, if one definition is left unused or a node reads the name before any
    definition.
    """
    # The names were made unique when the file was read. If the repair is not applied, the original names are restored.
    unaccepted: dict[str | None, str] = {}
    for name, role, is_ambiguous, aliases in context.model.meta.get(meta_keys.RENAMED, ()):
        accepted: list[str] = []
        if role == "interface":
            yield Defect(_VALUE, name, reason="the model's input and its output cannot both keep that name")
        else:
            loss = "the definitions differ, and the last one before each use is taken" if is_ambiguous else None
            yield Defect(_REDEFINITIONS[role], name, partial(accepted.append, name), loss=loss)
        if not accepted:
            unaccepted |= dict.fromkeys(aliases, name)
    if unaccepted:
        for value in (value for graph in model_graphs(context.model) for node in graph for value in node.outputs):
            value.name = unaccepted.get(value.name, value.name)


@repairs
def drop_repeated_definitions(context: Context) -> Iterator[Defect]:
    """Keep the last of two functions, or of a node's attributes, that have one name.

    Merging models leaves such functions. Where the two differ, the choice is a guess and needs `--allow-lossy`.
    """
    for what, differs in context.model.meta.get(meta_keys.REPETITIONS, ()):
        loss = "the definitions differ, and the last one is taken" if differs else None
        yield Defect(Problem("names", f"{what} is defined twice"), mend=written_anew, loss=loss, is_forced=True)


@repairs
def rename_shadowing_values(context: Context) -> Iterator[Defect]:
    """Rename the value inside the subgraph, so that it no longer hides the outer one.

    ONNX Runtime refuses a node output that repeats an outer name. If an initializer repeats one, ONNX Runtime uses the
    outer value in its place whenever another subgraph of the same node reads that outer value.
    """
    for nested in nested_graphs(context.model):
        for value in own_values(nested.graph):
            if (outer := nested.earlier.get(value.name)) is None:
                continue
            if value.producer():
                yield Defect(_SHADOWING_VALUE, value.name or "", partial(_unshadow, context.editor, value, outer))
            elif not value.is_graph_input() and _is_read_by_subgraphs(nested, outer):
                yield Defect(_SHADOWING_WEIGHT, value.name or "", partial(_rename, context.editor, value))


@tidies
def separate_scopes(context: Context) -> None:
    """Rename each value in a subgraph that has the same name as a value of an enclosing graph.

    ONNX forbids a subgraph to redefine a name that is visible from outside it. A clash that was harmless can become an
    error once a rewrite makes the subgraph read the outer value, or come after it.
    """
    for nested in nested_graphs(context.model):
        for value in own_values(nested.graph):
            if nested.anywhere.get(value.name, value) is not value:
                _rename(context.editor, value)


@tidies
def name_branches_apart(context: Context) -> None:
    """Rename a node in a subgraph if a node in another graph has the same name.

    Such names are valid, and usual in a decoder whose two forms were merged under an If. But ONNX Runtime's logs,
    profiles and `forceCpuNodeNames` identify nodes by name alone, and so could not tell the two apart.
    """
    seen: set[str | None] = set()
    for graph in all_graphs(context.model.graph):
        for node in graph:
            if node.name and node.name in seen:
                _rename(context.editor, node)
        seen.update(node.name for node in graph)


def _rename(editor: Editor, named: ir.Node | ir.Value) -> None:
    named.name = editor.fresh_name(named.name or "")


def _unshadow(editor: Editor, inner: ir.Value, outer: ir.Value) -> None:
    """Rename `inner`, and connect the nodes that read its name before it is defined to `outer`."""
    producer = inner.producer()
    assert producer is not None and producer.graph is not None
    for node in producer.graph:
        for reader in all_nodes([node]):
            for position, value in enumerate(reader.inputs):
                if value is inner:
                    reader.replace_input_with(position, outer)
        if node is producer:
            break
    _rename(editor, inner)


def _is_read_by_subgraphs(nested: Nested, outer: ir.Value) -> bool:
    inside = {node for body in subgraphs(nested.owner) for node in all_nodes(body)}
    return not inside.isdisjoint(outer.consumers())


def _duplicate_layers(graph: ir.Graph) -> Iterator[ir.Node]:
    """The quantizers, Ifs and Loops whose name is already taken in any graph.

    TensorRT's parser makes the names of other layers unique by itself. It names an unnamed node after its output.
    """
    seen = set()
    for node in all_nodes(graph):
        if op_name(node) in _NEED_UNIQUE_NAMES and label(node) in seen:
            yield node
        seen.add(label(node))
