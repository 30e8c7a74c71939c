"""Conditions on the axes and steps of Slice and Squeeze."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims
from onnxfix.graph.folded import folded_constant
from onnxfix.graph.values import contents
from onnxfix.legality.conditions.operands import fixed, operand


def is_dynamic(value: ir.Value | None, first_axis: int = 0) -> bool:
    return not all(isinstance(size, int) for size in (dims(value) or ())[first_axis:])


def squeezes_unknown_axes(node: ir.Node) -> bool:
    axes = contents(operand(node, 1))
    is_stated = attribute(node, "axes") or (operand(node, 1) is not None and (axes is None or axes.size))
    return not is_stated and is_dynamic(node.inputs[0])


def may_step_back_from_within(node: ir.Node) -> bool:
    """Whether a Slice may run backwards from another element than the last."""
    if (given := operand(node, 4)) is None:
        return False
    starts, axes, steps = folded_constant(node.inputs[1]), folded_constant(operand(node, 3)), folded_constant(given)
    if steps is None or starts is None or starts.shape != steps.shape:
        return steps is None or bool((steps < 0).any())
    named = range(steps.size) if operand(node, 3) is None else [None] * steps.size if axes is None else axes.flat
    sizes = [None if axis is None else fixed(node, 0, int(axis)) for axis in named]
    pairs = zip(starts.flat, steps.flat, sizes, strict=False)
    return any(step < 0 and start != -1 and start < (size or 2**31 - 1) - 1 for start, step, size in pairs)
