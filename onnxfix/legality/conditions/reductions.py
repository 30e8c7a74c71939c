"""Conditions on how many elements a reduction or a normalization sums."""

import math

import onnx_ir as ir

from onnxfix.graph import attribute, dims, type_name
from onnxfix.legality.conditions.operands import fixed, reduced_axes

_LONGEST_ROW = 2**18


def has_long_rows(norm: ir.Node) -> bool:
    row = (dims(norm.inputs[0]) or ())[attribute(norm, "axis", -1) :]
    is_float32 = type_name(norm.inputs[0]) == "float"
    return is_float32 and math.prod(size for size in row if isinstance(size, int)) > _LONGEST_ROW


def reduces_single_elements(node: ir.Node) -> bool:
    axes = reduced_axes(node)
    return axes is not None and all(fixed(node, 0, axis) == 1 for axis in axes)
