"""Sizes and shapes as values: constants where they are fixed, and computed in the graph where they are not."""

import itertools

import onnx_ir as ir

from onnxfix.graph import Builder, constant, dims
from onnxfix.graph.values import Dim

END = 2**63 - 1  # for Slice


def dim(x: ir.Value, axis: int) -> Dim:
    shape = dims(x)
    return None if shape is None else shape[axis]


def same_size(left: Dim, right: Dim) -> bool:
    """Whether two sizes are equal in every run."""
    return left is not None and left == right


def size(op: Builder, x: ir.Value, axis: int) -> ir.Value:
    """The size of one axis, as a scalar."""
    known = dim(x, axis)
    return op.const(known, ir.DataType.INT64) if isinstance(known, int) else op.Gather(op.Shape(x), op.const(axis))


def vector(op: Builder, *elements: int | ir.Value) -> ir.Value:
    """Numbers and scalars as one 1-D tensor."""
    known = [e if isinstance(e, int) or (fixed := constant(e)) is None else fixed.item() for e in elements]
    parts: list[ir.Value] = []
    for is_fixed, group in itertools.groupby(known, lambda element: isinstance(element, int)):
        run = list(group)
        parts += [op.const(run)] if is_fixed else [op.Reshape(element, [1]) for element in run]
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=0)


def part(op: Builder, x: ir.Value, start: int | ir.Value, end: int | ir.Value, axis: int = -1) -> ir.Value:
    """`x[start:end]` along one axis."""
    return op.Slice(x, vector(op, start), vector(op, end), op.const([axis]))


def halves(op: Builder, x: ir.Value) -> list[ir.Value]:
    """The two halves of the last axis."""
    return list(op.emit("Split", [x], {"axis": -1}, outputs=2, version=13))
