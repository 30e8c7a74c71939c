"""Faults of a file that vanish on the way into the IR, where no pass could find them."""

from collections.abc import Iterator

import onnx

from onnxfix.files.protos import Scope


def misspellings(model: onnx.ModelProto, scopes: list[Scope]) -> Iterator[str]:
    if any(node.domain == "ai.onnx" for scope in scopes for node in scope.node):
        yield 'a node spells the default domain as "ai.onnx"'
    if len({entry.key for entry in model.metadata_props}) < len(model.metadata_props):
        yield "the metadata has one key twice"


def outer_types(model: onnx.ModelProto, scopes: list[Scope]) -> Iterator[tuple[str, int]]:
    """The element types that subgraphs declare for values that they read from outside."""
    for graph in scopes[1 + len(model.functions) :]:
        assert isinstance(graph, onnx.GraphProto)
        read = {name for node in graph.node for name in node.input}
        own = {name for node in graph.node for name in node.output}
        own |= {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        for info in graph.value_info:
            if info.name in read and info.name not in own and info.type.tensor_type.elem_type:
                yield info.name, info.type.tensor_type.elem_type
