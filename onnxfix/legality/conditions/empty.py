"""Conditions on tensors that are empty, or may be empty at run time."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, unreliable_sizes
from onnxfix.graph.chains import is_returned
from onnxfix.graph.folded import folded_constant
from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.quirk import is_model_input

# The reductions whose result stays the same when a neutral element is appended to the input.
PADDABLE = "ReduceL1 ReduceL2 ReduceLogSum ReduceMax ReduceMin ReduceProd ReduceSum ReduceSumSquare"
REDUCTIONS = f"{PADDABLE} ReduceLogSumExp ReduceMean ArgMax ArgMin"


def is_empty(value: ir.Value | None) -> bool:
    return 0 in (dims(value) or ())


def named_axes(node: ir.Node) -> list[int] | None:
    """A reduction's axes as they are written, negative ones included; None if they are known only at run time."""
    if node.op_type in ("ArgMax", "ArgMin"):
        return [attribute(node, "axis", 0)]
    given = folded_constant(node.inputs[1]) if has_input(node, 1) else np.array(attribute(node, "axes", []))
    return None if given is None else [int(axis) for axis in given.flat]


def vanishing_axes(node: ir.Node) -> list[int]:
    """The reduced axes that may be empty: the data decides their size, or the node maps a model input to an output."""
    x, axes = node.inputs[0], named_axes(node)
    if x is None or axes is None or not (count := rank(x)):
        return []
    if unreliable_sizes.SELECTED not in x.meta and not maps_input_to_output(node):
        return []
    reduced = axes or ([] if attribute(node, "noop_with_empty_axes") else range(count))
    return [axis % count for axis in reduced if may_vanish(x, axis % count)]


def maps_input_to_output(node: ir.Node) -> bool:
    """Whether the node reads a model input and writes a model output, so that no other node rules out a size of 0."""
    return is_model_input(node.inputs[0]) and is_returned(node)


def may_vanish(value: ir.Value | None, axis: int) -> bool:
    shape, producer = dims(value) or (), value.producer() if value else None
    if axis < len(shape) and isinstance(shape[axis], int):
        return False
    if producer is None or producer.op_type != "Concat":
        return True
    return all(may_vanish(part, axis) for part in producer.inputs)


def emptied_axes(expand: ir.Node) -> list[int]:
    """The axes, counted from the back, that an Expand is known to take from size 1 to size 0."""
    shape, asked = dims(expand.inputs[0]) or (), folded_constant(expand.inputs[1])
    pairs = zip(reversed(shape), [] if asked is None else asked.ravel()[::-1].tolist(), strict=False)
    return [-1 - position for position, pair in enumerate(pairs) if pair == (1, 0)]
