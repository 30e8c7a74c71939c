"""A model's local functions are repaired inline, where their types and constants are known."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import schemas
from onnxfix.graph.builder import Builder
from onnxfix.graph.editor import Editor
from onnxfix.graph.functions import instantiate
from onnxfix.graph.inference import set_declarations_aside
from onnxfix.graph.nodes import ORIGIN, all_nodes, attribute_key, consumers, op_name, release, subgraphs


@dataclass
class _Call:
    node: ir.Node  # out of the graph, but still reading its inputs, so that it follows their replacement
    body: list[ir.Node]
    outputs: list[ir.Value | None]
    wiring: Hashable = None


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
        op = Builder(editor.opset)
        for node in all_nodes(nodes):
            # ONNX Runtime reads a body at the model's opset, whatever the function imports.
            node.version = model.opset_imports.get(node.domain) or function.opset_imports.get(node.domain, 1)
            for body in subgraphs(node):
                set_declarations_aside(body)
        op.adopt(nodes)
        draft = op.draft(call, results)
        graph = call.graph
        assert graph is not None
        editor.insert(draft.nodes, before=call)
        for node in all_nodes(draft.nodes):
            del node.meta[ORIGIN]  # the model's own nodes, not rewrites
        for old, new in zip(call.outputs, draft.outputs, strict=True):
            if new is not None:
                editor.redirect(old, new)
        graph.remove(call)
        record = _Call(call, list(draft.nodes), list(draft.outputs))
        for node in list(self._outermost_calls(draft.nodes)):
            inner = self._inline(node)
            release([node])
            if node in record.body:
                at = record.body.index(node)
                record.body[at : at + 1] = inner.body
            renamed = dict(zip(node.outputs, inner.outputs, strict=True))
            record.outputs = [value and renamed.get(value, value) for value in record.outputs]
        return record

    def restore(self) -> None:
        model = self._editor.model
        for call in self._calls:
            if self._is_intact(call):
                self._outline(call)
            else:
                release([call.node])
        called = self._reachable(model.graph)
        inlined = {identifier for call in self._calls for identifier in self._reachable([call.node])}
        for identifier, function in list(model.functions.items()):
            if identifier not in called and (identifier in inlined or self._opset != self._editor.opset):
                del model.functions[identifier]
            elif "" in function.opset_imports:
                function.opset_imports[""] = self._editor.opset

    def _reachable(self, nodes: Iterable[ir.Node]) -> set[ir.OperatorIdentifier]:
        functions, found = self._editor.model.functions, set()
        pending = [node.op_identifier() for node in all_nodes(nodes)]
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
        # The function may hold nodes and attributes that this call did not use, and that no opset step has seen.
        bodies = (self._editor.model.functions[identifier] for identifier in self._reachable([call.node]))
        written = [node for body in bodies for node in all_nodes(body) if not self._is_call(node)]
        return self._opset == self._editor.opset or all(self._survives_move(node, inside) for node in written)

    def _survives_move(self, node: ir.Node, inlined: set[ir.Node]) -> bool:
        op = op_name(node)
        if schemas.since(op, self._opset) == schemas.since(op, self._editor.opset):
            return True
        has_references = any(found.is_ref() for found in node.attributes.values())
        return not has_references and any(op_name(other) == op for other in inlined)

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
        release(call.body)
        old.resize_inputs(0)


def _wiring(call: _Call) -> Hashable:
    """The body's operators, attributes and connections, with values numbered by their place."""
    nodes = list(all_nodes(call.body))
    scopes = [graph for node in nodes for graph in subgraphs(node)]
    defined = [
        *call.node.inputs,
        *(value for graph in scopes for value in (*graph.inputs, *graph.initializers.values())),
        *(value for node in nodes for value in node.outputs),
    ]
    places = {value: place for place, value in enumerate(defined)}
    return tuple((node, op_name(node), attribute_key(node), tuple(map(places.get, node.inputs))) for node in nodes)
