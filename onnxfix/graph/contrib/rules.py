"""A shape rule returns one shape for each of a node's leading outputs."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfix.graph.values import Dim, dims

Dims = tuple[Dim, ...] | None
ShapeRule = Callable[[ir.Node], Sequence[Dims]]


def like_input(node: ir.Node) -> list[Dims]:
    return [dims(node.inputs[0])]


def same_rank(node: ir.Node) -> list[Dims]:
    shape = dims(node.inputs[0])
    return [None if shape is None else (None,) * len(shape)]


def for_ops(rule: ShapeRule, op_types: str, domain: str = "com.microsoft") -> dict[str, ShapeRule]:
    return {f"{domain}::{op_type}".lstrip(":"): rule for op_type in op_types.split()}
