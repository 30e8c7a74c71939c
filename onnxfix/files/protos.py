"""Iterators over the graphs, attributes, tensors and types in a ModelProto."""

from collections.abc import Iterable, Iterator

import onnx

Scope = onnx.GraphProto | onnx.FunctionProto


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def scopes(model: onnx.ModelProto) -> list[Scope]:
    """The main graph, the functions, and every subgraph of either."""
    found: list[Scope] = [model.graph, *model.functions]
    for scope in found:
        found.extend(graph for node in scope.node if node.attribute for graph in subgraphs(node))
    return found


def attributes(within: Iterable[Scope]) -> Iterator[onnx.AttributeProto]:
    for scope in within:
        if isinstance(scope, onnx.FunctionProto):
            yield from scope.attribute_proto
        for node in scope.node:
            yield from node.attribute


def tensors(within: list[Scope]) -> Iterator[onnx.TensorProto]:
    for scope in within:
        if isinstance(scope, onnx.GraphProto):
            yield from scope.initializer
    for attribute in attributes(within):
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors


def sparse_parts(within: list[Scope]) -> Iterator[onnx.TensorProto]:
    held = [attribute.sparse_tensor for attribute in attributes(within) if attribute.HasField("sparse_tensor")]
    held += [sparse for scope in within if isinstance(scope, onnx.GraphProto) for sparse in scope.sparse_initializer]
    return (part for sparse in held for part in (sparse.values, sparse.indices))


def types(within: Iterable[Scope]) -> Iterator[onnx.TypeProto]:
    for scope in within:
        interface = [*scope.input, *scope.output] if isinstance(scope, onnx.GraphProto) else []
        yield from (info.type for info in (*interface, *scope.value_info))
