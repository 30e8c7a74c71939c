"""A snapshot of a model's graph, for undoing edits. Nodes and values keep their identity, and no weight is copied."""

from typing import Any

import onnx_ir as ir

from onnxfix.graph.nodes import all_graphs, all_nodes, all_values, detach

_NODE_FIELDS = ("name", "domain", "op_type", "version")
_VALUE_FIELDS = ("name", "type", "shape", "const_value")


class Snapshot:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._imports = model, dict(model.opset_imports)
        self._graphs = {
            graph: (list(graph), list(graph.inputs), list(graph.outputs), list(graph.initializers.values()))
            for graph in all_graphs(model.graph)
        }
        self._nodes = {node: (node.inputs, dict(node.attributes)) for node in all_nodes(model.graph)}
        self._fields = [_fields(node, _NODE_FIELDS) for node in self._nodes]
        self._fields += [_fields(value, _VALUE_FIELDS) for value in all_values(model.graph)]

    def restore(self) -> None:
        detach(self._model.graph)
        for graph in dict.fromkeys([*all_graphs(self._model.graph), *self._graphs]):
            graph.outputs.clear()
            graph.inputs.clear()
            graph.initializers.clear()
            graph.remove(list(graph))
        for item, fields, meta in self._fields:
            for name, content in fields.items():
                setattr(item, name, content)
            item.meta.clear()
            item.meta.update(meta)
        for node, (inputs, attributes) in self._nodes.items():
            node.resize_inputs(len(inputs))
            for position, value in enumerate(inputs):
                node.replace_input_with(position, value)
            node.attributes.clear()
            node.attributes.update(attributes)
        for graph, (nodes, given, returned, initializers) in self._graphs.items():
            graph.inputs.extend(given)
            for initializer in initializers:
                graph.register_initializer(initializer)
            graph.extend(nodes)
            graph.outputs.extend(returned)
        self._model.opset_imports.clear()
        self._model.opset_imports.update(self._imports)


def _fields(item: ir.Node | ir.Value, names: tuple[str, ...]) -> tuple[Any, dict[str, object], dict[str, object]]:
    return item, {name: getattr(item, name) for name in names}, dict(item.meta)
