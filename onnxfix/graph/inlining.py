"""Inlines a model's local functions for the repair, since their types and constants are known only at a call."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.errors import DamagedFunction
from onnxfix.graph.builder import Builder
from onnxfix.graph.editor import Editor
from onnxfix.graph.functions import instantiate
from onnxfix.graph.inference import declared, set_declarations_aside
from onnxfix.graph.meta_keys import STAYS_INLINED
from onnxfix.graph.nodes import (
    ORIGIN,
    all_nodes,
    all_values,
    attribute_key,
    consumers,
    detach,
    is_used,
    op_name,
    subgraphs,
)

FUNCTION_OPSET = "onnxfix.function_opset"  # on an inlined node whose function imports another version of its operator


@dataclass
class _Call:
    node: ir.Node  # removed from the graph, but it keeps its inputs, so that it sees them being replaced
    body: list[ir.Node]
    outputs: list[ir.Value | None]
    wiring: object = None


class InlinedFunctions:
    """Inlines a model's functions, as ONNX Runtime does, and later restores each call whose body needed no repair."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._calls: list[_Call] = []
        self._opset = editor.opset
        if editor.model.functions:
            changed = editor.changed
            for node in list(self._outermost_calls(editor.model.graph)):
                self._calls.append(self._inline(node))
            for call in self._calls:
                call.wiring = _wiring(call)
            editor.changed = changed

    def _is_call(self, node: ir.Node) -> bool:
        return node.op_identifier() in self._editor.model.functions

    def _outermost_calls(self, nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
        for node in nodes:
            if self._is_call(node):
                yield node
            else:
                for graph in subgraphs(node):
                    yield from self._outermost_calls(graph)

    def _inline(self, call: ir.Node) -> _Call:
        editor, model = self._editor, self._editor.model
        function = model.functions[call.op_identifier()]
        nodes, results = instantiate(function, call.inputs, call.attributes)
        for node in all_nodes(nodes):
            # ONNX Runtime reads a body at the model's opset, whatever the function imports.
            own = function.opset_imports.get(node.domain, 1)
            node.version = model.opset_imports.get(node.domain) or own
            if not node.domain and schemas.since(node.op_type, own) != schemas.since(node.op_type, node.version):
                node.meta[FUNCTION_OPSET] = own
            for body in subgraphs(node):
                set_declarations_aside(body)
        # Keep the nodes that this call does not need, since ONNX Runtime inlines those too.
        op = Builder(editor.opset)
        op.adopt(nodes)
        outputs = _own_outputs(op, call, results)
        nodes = op.take()
        graph = call.graph
        assert graph is not None
        editor.insert(nodes, before=call)
        for node in all_nodes(nodes):
            del node.meta[ORIGIN]  # the model's own nodes, not rewrites
        for old, new in zip(call.outputs, outputs, strict=True):
            if new is not None:
                editor.redirect(old, new)
        graph.remove(call)
        record = _Call(call, list(nodes), outputs)
        for node in list(self._outermost_calls(nodes)):
            inner = self._inline(node)
            detach([node])
            if node in record.body:
                at = record.body.index(node)
                record.body[at : at + 1] = inner.body
            renamed = dict(zip(node.outputs, inner.outputs, strict=True))
            record.outputs = [value and renamed.get(value, value) for value in record.outputs]
        return record

    def restore(self) -> None:
        model, changed = self._editor.model, self._editor.changed
        stays_inlined = model.meta.get(STAYS_INLINED)
        for call in self._calls:
            if self._is_intact(call) and not stays_inlined:
                self._outline(call)
            else:
                detach([call.node])
        self._editor.changed = changed
        called = self._reachable(model.graph)
        inlined = {identifier for call in self._calls for identifier in self._reachable([call.node])}
        for identifier, function in list(model.functions.items()):
            if identifier in called and "" in function.opset_imports:
                function.opset_imports[""] = self._editor.opset
            elif identifier not in called and (
                stays_inlined or identifier in inlined or self._opset != self._editor.opset
            ):
                del model.functions[identifier]

    def _reachable(self, nodes: Iterable[ir.Node]) -> set[ir.OperatorIdentifier]:
        functions, found = self._editor.model.functions, set()
        pending = [node.op_identifier() for node in all_nodes(nodes)] if functions else []
        while pending:
            if (identifier := pending.pop()) in functions and identifier not in found:
                found.add(identifier)
                pending += [node.op_identifier() for node in all_nodes(functions[identifier])]
        return found

    def _is_intact(self, call: _Call) -> bool:
        if not call.body or any(node.graph is None for node in call.body) or _wiring(call) != call.wiring:
            return False
        inside = set(all_nodes(call.body))
        internal = (value for node in call.body for value in node.outputs if value not in call.outputs)
        if any(value.is_graph_output() or not inside.issuperset(consumers(value)) for value in internal):
            return False
        if any(value is not None and value.graph is None for value in call.node.inputs):
            return False
        bodies = (self._editor.model.functions[identifier] for identifier in self._reachable([call.node]))
        return not any(self._refers_to_a_lost_attribute(node) for body in bodies for node in all_nodes(body))

    def _refers_to_a_lost_attribute(self, node: ir.Node) -> bool:
        """Whether the node refers to an attribute that the new opset lacks.

        An attribute that the call leaves unset is not in the inlined node, so no opset step has converted it.
        """
        schema = None if node.domain else schemas.onnx_schema(node.op_type, self._editor.opset)
        return schema is not None and any(
            a.is_ref() and a.name not in schema.attributes for a in node.attributes.values()
        )

    def _outline(self, call: _Call) -> None:
        old = call.node
        node = ir.Node(old.domain, old.op_type, old.inputs, old.attributes.values(), overload=old.overload,
                       num_outputs=len(old.outputs), name=old.name, doc_string=old.doc_string,
                       metadata_props=old.metadata_props)  # fmt: skip
        graph = call.body[-1].graph
        assert graph is not None
        graph.insert_after(call.body[-1], node)
        for inlined, output in zip(call.outputs, node.outputs, strict=True):
            if inlined is None:
                output.name = ""
            else:
                self._editor.redirect(inlined, output)
        graph.remove(call.body)
        detach(call.body)
        old.resize_inputs(0)


def _own_outputs(op: Builder, call: ir.Node, results: list[ir.Value | None]) -> list[ir.Value | None]:
    """A value of the body for each output of the call, even where the function returns an input, or one value twice."""
    outputs: list[ir.Value | None] = []
    for position, old in enumerate(call.outputs):
        new = results[position] if position < len(results) and old.name != "" else None
        if new is None and is_used(old):
            raise DamagedFunction(f"the function {call.op_type} does not compute its output {position}")
        outputs.append(op.Identity(new) if new is not None and (new in call.inputs or new in outputs) else new)
    return outputs


def _wiring(call: _Call) -> object:
    """The body's operators, attributes, declarations and connections, with values numbered by their place."""
    nodes = list(all_nodes(call.body))
    scopes = [graph for node in nodes for graph in subgraphs(node)]
    defined = [
        *call.node.inputs,
        *(value for graph in scopes for value in (*graph.inputs, *graph.initializers.values())),
        *(value for node in nodes for value in node.outputs),
    ]
    places = {value: place for place, value in enumerate(defined)}
    inner = [value for graph in scopes for value in all_values(graph)]
    connections = [(node, op_name(node), attribute_key(node), tuple(map(places.get, node.inputs))) for node in nodes]
    return connections, list(map(declared, inner))
