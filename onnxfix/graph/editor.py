"""Edits a model while keeping its names unique and its interface intact, and removes what is no longer used."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property

import onnx_ir as ir

from onnxfix.graph.builder import Draft
from onnxfix.graph.inference import declare, declared
from onnxfix.graph.meta_keys import FROZEN_INPUT, PINNED_NAMES, REPLACES
from onnxfix.graph.nodes import (
    ORIGIN,
    SMALL,
    Origin,
    all_nodes,
    all_values,
    detach,
    is_used,
    label,
    op_name,
    origin,
    subgraphs,
)
from onnxfix.graph.snapshot import Snapshot
from onnxfix.graph.unreliable_sizes import UNCONFIRMED

FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
_QUANTIZATION_ANNOTATION = "quant_parameter_tensor_names"  # where onnx-ir keeps it

_Leaving = dict[ir.Graph, set[ir.Node]]


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.changed = False
        self.author = ""  # the name of the pass that is running
        self._counters: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        self._constants: dict[Hashable, ir.Value] = {}
        self._abandoned: dict[ir.Value | None, None] = {}  # a set that keeps its order
        self._leaving: _Leaving | None = None
        self._output_places: dict[str | None, int] = {}
        self._operators: set[str] | None = None

    @property
    def opset(self) -> int:
        return self.model.opset_imports[""]

    @cached_property
    def _taken(self) -> set[str | None]:
        roots = [self.model.graph, *(function.graph for function in self.model.functions.values())]
        values = {value.name for root in roots for value in all_values(root)}
        return values | {node.name for root in roots for node in all_nodes(root)}

    def nodes(self, *ops: str) -> list[ir.Node]:
        """The nodes of these operators, in every scope. This needs no walk if the model has none of them."""
        if self._operators is None:
            self._operators = set(map(op_name, all_nodes(self.model.graph)))
        if self._operators.isdisjoint(ops):
            return []
        return [node for node in all_nodes(self.model.graph) if op_name(node) in ops]

    def forget_operators(self) -> None:
        """Reset the cached set of operators. Call this after adding nodes in any other way than by `insert`."""
        self._operators = None

    def fresh_name(self, stem: str) -> str:
        """A name that no node or value has, in any scope."""
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._counters[stem])}"
        self._taken.add(name)
        return name

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes the graph back to how it is now."""
        snapshot, changed, abandoned = Snapshot(self.model), self.changed, dict(self._abandoned)

        def restore() -> None:
            snapshot.restore()
            self.forget_operators()
            self.changed, self._abandoned, self._constants = changed, dict(abandoned), {}

        return restore

    def insert(self, nodes: Sequence[ir.Node], *, before: ir.Node) -> None:
        """Put a builder's nodes and constants into the model, named after the node that they stand for."""
        assert before.graph is not None
        source = origin(before) or Origin(label(before), self.author)
        for node in all_nodes(nodes):
            node.meta[ORIGIN] = source
            node.name = self.fresh_name(f"{source.label}/{node.op_type}")
            for graph in subgraphs(node):
                for value in (*graph.inputs, *graph.initializers.values()):
                    value.name = self.fresh_name(f"{node.name}_input")
            for value in node.outputs:
                if value.name != "":
                    value.name = self.fresh_name(f"{node.name}_output")
            for value in filter(None, node.inputs):
                if value.graph is None and value.const_value is not None:
                    self._place_constant(value, before, node.name)
            self.model.opset_imports.setdefault(node.domain, node.version or 1)
        before.graph.insert_before(before, nodes)
        self.forget_operators()
        self.changed = True

    def replace(self, node: ir.Node, draft: Draft) -> None:
        """Swap a node for a draft, whose outputs take over the names, declarations and metadata."""
        self.insert(draft.nodes, before=node)
        for old, new in zip(node.outputs, draft.outputs, strict=True):
            if new is not None:
                self.redirect(old, new)
        if successor := next((value.producer() for value in draft.outputs if value is not None), None):
            successor.name, successor.doc_string = node.name, node.doc_string
            successor.metadata_props.update(node.metadata_props)
        self.remove([node])

    def redirect(self, old: ir.Value, new: ir.Value) -> None:
        """Make `new`, a fresh output of an inserted node, stand for `old` under its name."""
        if old.is_graph_output() and isinstance(graph := old.graph, ir.Graph):
            graph.outputs[self._place_among_outputs(old, graph)] = new
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name, new.name = new.name, old.name
        new.meta.pop(REPLACES, None)
        new.doc_string = old.doc_string
        new.metadata_props.update(old.metadata_props)
        declare(new, declared(old))
        new.meta.update({key: old.meta[key] for key in (_QUANTIZATION_ANNOTATION, UNCONFIRMED) if old.meta.get(key)})
        new.type = new.type or old.type
        if new.shape is None:
            new.shape = old.shape
        self.changed = True

    def set_input(self, node: ir.Node, position: int, value: ir.Value | None) -> None:
        self._abandoned[node.inputs[position]] = None
        node.replace_input_with(position, value)
        if value is not None and value.graph is None and value.const_value is not None:
            self._place_constant(value, node, label(node))
        self.changed = True

    def abandon(self, values: Iterable[ir.Value]) -> None:
        """Have `tidy` remove the nodes that compute these values, if nothing reads them by then."""
        self._abandoned |= dict.fromkeys(values)

    def remove(self, nodes: Iterable[ir.Node]) -> None:
        with self.batch() as leaving:
            for node in list(nodes):
                assert node.graph is not None
                self._abandoned |= dict.fromkeys(value for inner in all_nodes([node]) for value in inner.inputs)
                leaving[node.graph].add(node)
                detach([node])
                self.changed = True

    @contextlib.contextmanager
    def batch(self) -> Iterator[_Leaving]:
        """Defer removals to the end of the block, since onnx-ir walks all of a graph's outputs for each one."""
        if self._leaving is not None:
            yield self._leaving
            return
        leaving: _Leaving = defaultdict(set)
        self._leaving = leaving
        try:
            yield leaving
        finally:
            self._leaving = None
            for graph, nodes in leaving.items():
                graph.remove(nodes)

    def bypass(self, node: ir.Node, source: ir.Value) -> bool:
        """Remove a node whose one output equals `source`.

        Returns False if the node has to stay to name a graph output.
        """
        (output,) = node.outputs
        if not output.is_graph_output():
            output.replace_all_uses_with(source)
        elif (producer := source.producer()) and producer.graph is node.graph and not source.is_graph_output():
            self.redirect(output, source)
        else:
            return False
        self.remove([node])
        return True

    def tidy(self) -> None:
        """Remove the Identity nodes that edits wrote, and whatever only removed nodes were reading."""
        with self.batch():
            self._drop_leftovers()
        self._constants.clear()

    def _drop_leftovers(self) -> None:
        for node in self.nodes("Identity"):
            if origin(node) and node.inputs[0] is not None:
                self.bypass(node, node.inputs[0])
        while self._abandoned:
            if (value := self._abandoned.popitem()[0]) is None:
                continue
            graph, producer = value.graph, value.producer()
            if graph is None or is_used(value) or value.name in self.model.meta.get(PINNED_NAMES, ()):
                continue
            if producer is not None:
                if not any(map(is_used, producer.outputs)):
                    self.remove([producer])
            elif value.is_initializer() and (not value.is_graph_input() or value.meta.get(FROZEN_INPUT)):
                if value.is_graph_input():
                    graph.inputs.remove(value)
                del graph.initializers[value.name or ""]

    def _place_among_outputs(self, value: ir.Value, graph: ir.Graph) -> int:
        """A value's index among the graph's outputs.

        It is cached by name, since onnx-ir would search them each time.
        """
        place = self._output_places.get(value.name, len(graph.outputs))
        if place >= len(graph.outputs) or graph.outputs[place] is not value:
            self._output_places |= {output.name: index for index, output in enumerate(graph.outputs)}
            place = graph.outputs.index(value)
        return place

    def _place_constant(self, value: ir.Value, before: ir.Node, stem: str) -> None:
        graph, tensor = before.graph, value.const_value
        assert isinstance(graph, ir.Graph) and tensor is not None
        if self.model.ir_version < FIRST_IR_WITH_PLAIN_INITIALIZERS:
            node = ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)], version=self.opset)
            node.name, (placed,) = self.fresh_name(f"{stem}_Constant"), node.outputs
            placed.name, placed.type, placed.shape = self.fresh_name(f"{stem}_constant"), value.type, value.shape
            graph.insert_before(graph[0], node)
        else:
            small = tensor.size <= SMALL and tensor.dtype != ir.DataType.STRING
            key = (graph, tensor.dtype, tensor.shape.numpy(), tensor.tobytes()) if small else value
            placed = self._constants.setdefault(key, value)
            if placed is value:
                value.name = self.fresh_name(f"{stem}_constant")
                graph.register_initializer(value)
        if placed is not value:
            value.replace_all_uses_with(placed)
