"""Finds the faults of a ModelProto that the conversion to the IR hides, so that passes can still report them."""

from collections.abc import Iterator
from typing import Any

import onnx

from onnxfix.files.protos import Scope


def misspellings(model: onnx.ModelProto, scopes: list[Scope]) -> Iterator[str]:
    if any(node.domain == "ai.onnx" for scope in scopes for node in scope.node):
        yield 'a node spells the default domain as "ai.onnx"'
    if len({entry.key for entry in model.metadata_props}) < len(model.metadata_props):
        yield "the metadata has one key twice"


def repetitions(model: onnx.ModelProto, scopes: list[Scope]) -> Iterator[tuple[str, bool]]:
    """What is defined twice, and whether the two differ. The IR keeps the last."""
    groups: list[tuple[str, list[Any]]] = [("function", list(model.functions))]
    groups += [
        ("attribute", list(node.attribute)) for scope in scopes for node in scope.node if len(node.attribute) > 1
    ]
    for noun, definitions in groups:
        seen: dict[object, Any] = {}
        for definition in definitions:
            key = (definition.domain, definition.name, definition.overload) if noun == "function" else definition.name
            if key in seen:
                yield f"the {noun} {definition.name}", seen[key] != definition
            seen[key] = definition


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
