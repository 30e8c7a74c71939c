"""Rewrites for reductions over no axis, over axes of size 1, or of an empty tensor."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, attribute, constant, dims
from onnxfix.graph.terms import Term, const, count_to, operands
from onnxfix.legality.conditions.operands import fixed, reduced_axes
from onnxfix.legality.conditions.reductions import reduces_single_elements
from onnxfix.rewrite import rewrites

# For each reduction: its result for a single element, and its result for no elements.
_REDUCTIONS: dict[str, tuple[Callable[[Term], Term], float]] = {
    "ReduceSum": (lambda x: x, 0),
    "ReduceMean": (lambda x: x, 0),  # undefined for none; ONNX Runtime gives 0
    "ReduceProd": (lambda x: x, 1),
    "ReduceMax": (lambda x: x, -math.inf),
    "ReduceMin": (lambda x: x, math.inf),
    "ReduceL1": (lambda x: x.Abs(), 0),
    "ReduceL2": (lambda x: x.Abs(), 0),
    "ReduceSumSquare": (lambda x: x * x, 0),
    "ReduceLogSum": (lambda x: x.Log(), -math.inf),
    "ReduceLogSumExp": (lambda x: x, -math.inf),
}


@rewrites(*_REDUCTIONS, opset=20)
def reduce_nothing(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Replace a reduction of single elements by what it does to each, and one of an empty tensor by a constant.

    Kernels refuse an empty axis, mishandle `noop_with_empty_axes`, or only copy along an axis of size 1. In each case
    nothing is left to reduce, so no reduction kernel is needed.
    """
    x, axes = operands(op, node, 2)
    of_one, of_none = _REDUCTIONS[node.op_type]
    has_no_axes = axes is None or dims(axes.value) == (0,)
    if has_no_axes and attribute(node, "noop_with_empty_axes"):
        yield of_one(x).value
    elif 0 in (dims(x.value) or ()) and (has_no_axes or isinstance(axes.size(0), int)):
        shape = _reduced_shape(x, None if has_no_axes else axes, attribute(node, "keepdims", 1))
        yield x.like(_representable(of_none, x.dtype)).Expand(shape).value
    elif dims(x.value) == ():
        yield of_one(x).value
    elif reduces_single_elements(node):
        dropped = [] if attribute(node, "keepdims", 1) else reduced_axes(node)
        yield (of_one(x).Squeeze(dropped) if dropped else of_one(x)).value


def _reduced_shape(x: Term, axes: Term | None, keepdims: bool) -> object:
    known = np.arange(x.rank) if axes is None else constant(axes.value)
    if known is not None:
        reduced = set((known % x.rank).tolist())
        return [1 if axis in reduced else size for axis, size in enumerate(x.sizes) if keepdims or axis not in reduced]
    assert axes is not None
    matches = count_to(x.op, x.rank).Equal((axes % x.rank).Unsqueeze([1]))
    is_kept = matches.to(ir.DataType.FLOAT).ReduceSum([0], keepdims=0).Equal(0)
    return is_kept.Where(x.Shape(), const(x.op, 1)) if keepdims else x.Shape().Compress(is_kept)


def neutral_element(reduction: str, dtype: ir.DataType) -> float:
    """The element that leaves a reduction's result as it is."""
    return 0 if reduction == "ReduceLogSum" else _representable(_REDUCTIONS[reduction][1], dtype)


def _representable(number: float, dtype: ir.DataType) -> float:
    if math.isfinite(number) or dtype.is_floating_point():
        return number
    if dtype == ir.DataType.BOOL:
        return number > 0
    return int(dtype.max if number > 0 else dtype.min)


@rewrites("ReduceL1", "ReduceL2")
def norm_of_magnitudes(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Put an Abs before the norm.

    Along an axis of size 1, CUDA's reductions copy the element and keep its sign. A dynamic axis can have that size.
    """
    x, _ = operands(op, node, 2)
    if None in (fixed(node, 0, axis) for axis in reduced_axes(node) or ()):
        yield op.like(node, [x.Abs(), *node.inputs[1:]])[0]
