"""Conditions on element types, and on the size of a tensor in bytes."""

import math

import onnx_ir as ir

from onnxfix.graph import dims, type_name, wants
from onnxfix.legality.conditions.windows import is_dilated
from onnxfix.legality.quirk import Avoid


def compares_doubles_as_floats(node: ir.Node) -> bool:
    """Whether a float64 MaxPool runs in ONNX Runtime's own CUDA kernel, as it does with indices or dilations."""
    return type_name(node.inputs[0]) == "double" and (wants(node, 1) or is_dilated(node))


def least_bytes(value: ir.Value | None) -> float:
    """The size of a tensor in bytes, with each dynamic size at 1."""
    if value is None or not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
        return 0
    return value.type.dtype.itemsize * math.prod(size for size in dims(value) or () if isinstance(size, int))


def is_half(node: ir.Node) -> bool:
    return type_name(node.inputs[0]) == "float16"


def has_odd_count(node: ir.Node) -> bool | Avoid:
    """Whether a float16 input can have an odd number of elements.

    A last axis that shape inference has lost is even in nearly every network, so it only leads to a hint.
    """
    shape = dims(node.inputs[0])
    if not is_half(node) or any(isinstance(size, int) and size % 2 == 0 for size in shape or ()):
        return False
    return Avoid("a tensor whose sizes are all odd") if shape is None or shape[-1:] == (None,) else True


def has_odd_count_of_halves(node: ir.Node) -> bool:
    return has_odd_count(node) is True
