"""Accessors for a node's optional inputs and their sizes."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims
from onnxfix.graph.folded import folded_constant


def operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def has_input(node: ir.Node, position: int) -> bool:
    return any(node.inputs[position : position + 1])


def fixed(node: ir.Node, position: int, axis: int) -> int | None:
    """The size of an input's axis; None if it is dynamic, or the input or the axis does not exist."""
    shape = (dims(node.inputs[position]) if has_input(node, position) else None) or ()
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None


def differ(left: object, right: object) -> bool:
    """Whether both are known and unequal. None stands for an unknown value."""
    return None not in (left, right) and left != right


def is_broadcast(size: int | str | None, against: int | str | None) -> bool:
    """Whether a size of 1 is broadcast against a size that can be larger."""
    return size == 1 and against != 1


def is_one_number(value: ir.Value | None) -> bool:
    shape = dims(value)
    return shape is not None and all(size == 1 for size in shape)


def has_one_pixel(node: ir.Node) -> bool:
    return set((dims(node.inputs[0]) or ())[2:]) == {1}


def reduced_axes(node: ir.Node) -> list[int] | None:
    """A reduction's axes, counted from the front; None if they or the rank are unknown."""
    shape, given = dims(node.inputs[0]), operand(node, 1)
    axes = attribute(node, "axes", []) if given is None else folded_constant(given)
    if shape is None:
        return None
    if axes is None:
        return list(range(len(shape))) if shape and fixed(node, 1, 0) == len(shape) else None
    if np.size(axes) == 0 or not shape:
        return [] if attribute(node, "noop_with_empty_axes") else list(range(len(shape)))
    return sorted({int(axis) % len(shape) for axis in np.ravel(axes)})
