"""Helpers for shape rules. A shape rule returns one shape for each of a node's leading outputs."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfix.graph.nodes import attribute
from onnxfix.graph.values import Dim, dims

Dims = tuple[Dim, ...] | None
ShapeRule = Callable[[ir.Node], Sequence[Dims]]


def like_input(node: ir.Node) -> list[Dims]:
    return [dims(node.inputs[0])]


def same_rank(node: ir.Node) -> list[Dims]:
    shape = dims(node.inputs[0])
    return [None if shape is None else (None,) * len(shape)]


def input_dims(node: ir.Node, position: int, rank: int = 0) -> tuple[Dim, ...]:
    """An input's shape or, if that is unknown, `rank` unknown sizes."""
    shape = dims(node.inputs[position])
    return (None,) * rank if shape is None else shape


def convolved(node: ir.Node, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> list[Dim]:
    """The spatial sizes after a convolution with the node's strides, dilations and padding."""
    count, auto_pad = len(sizes), attribute(node, "auto_pad", "NOTSET")
    strides, dilations = (attribute(node, name) or [1] * count for name in ("strides", "dilations"))
    pads = (auto_pad != "VALID" and attribute(node, "pads")) or [0] * 2 * count

    def along(axis: int) -> Dim:
        size, taps = sizes[axis], kernel[axis]
        if not (isinstance(size, int) and isinstance(taps, int) and strides[axis] > 0):
            return None
        slack = 0 if auto_pad.startswith("SAME") else pads[axis] + pads[axis + count] - dilations[axis] * (taps - 1)
        return int((size + slack - 1) // strides[axis] + 1)

    return [along(axis) for axis in range(count)]


def for_ops(rule: ShapeRule, op_types: str, domain: str = "com.microsoft") -> dict[str, ShapeRule]:
    return {f"{domain}::{op_type}".lstrip(":"): rule for op_type in op_types.split()}
