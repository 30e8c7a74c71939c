"""Gathers and scatters with plainer indices, Range by counting, and Unique by sorting."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, constant, dim, need_dim, options
from onnxfix.graph.terms import TO_THE_END, Term, check_axis, const, count_to, operands
from onnxfix.passes.operators.core import decomposes
from onnxfix.passes.operators.gather_and_slice import gathered_elements
from onnxfix.passes.operators.selection import note_nan_order
from onnxfix.rewrite import Unsupported

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
_MOST_COLUMNS = 32  # each takes a sort


@decomposes("Gather", "GatherElements", "ScatterElements", "GatherND", "ScatterND")
def use_plain_indices(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Count the indices from the front, and give them the other integer type.

    Runtimes crash on negative indices, or take only one of int32 and int64.
    """
    op.opset = max(op.opset, 13)
    x, indices, *updates = operands(op, node, len(node.inputs))
    if node.op_type.endswith("ND"):
        first = attribute(node, "batch_dims", 0)
        lengths = [x.size(first + at) for at in range(need_dim(indices.value, -1, "indices"))]
    else:
        lengths = [x.size(attribute(node, "axis", 0))]
    known, is_fixed = constant(indices.value), all(isinstance(length, int) for length in lengths)
    for dtype in dict.fromkeys([_INT64, _INT64 if node.op_type.endswith("ND") else _INT32]):
        if known is not None and (is_fixed or (known >= 0).all()):
            plain = const(op, np.where(known < 0, known + np.squeeze(lengths), known) if is_fixed else known, dtype)
            if dtype != indices.dtype or (known < 0).any():
                yield op.like(node, [x, plain, *updates])
            continue
        if dtype != indices.dtype:
            yield op.like(node, [x, indices.to(dtype), *updates])
        if is_fixed and dtype == _INT64:
            index = indices.to(dtype)
            yield op.like(node, [x, index + (index < 0).to(dtype) * const(op, np.squeeze(lengths)), *updates])


@decomposes("Gather", opset=13)
def gather_plainly(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write a Gather of one known position as a Slice, and any other with a vector of indices into three axes.

    Some runtimes have no scalars, or get a result of many axes wrong.
    """
    x, indices = operands(op, node, 2)
    axis = check_axis(attribute(node, "axis", 0), x.rank)
    if (known := constant(indices.value)) is not None and known.shape in ((), (1,)):
        at = int(known.item())
        y = x.part(at, at + 1 or TO_THE_END, axis)
        yield (y if known.ndim else y.Squeeze([axis])).value
    if indices.rank != 1 or x.rank > 3:
        before, behind, sizes = x.sizes[:axis], x.sizes[axis + 1 :], indices.sizes
        merged = x.shaped([math.prod(before), x.size(axis), math.prod(behind)]) if x.rank > 3 else x
        y = merged.Gather(indices.shaped([math.prod(sizes)]), axis=1 if x.rank > 3 else axis)
        yield y.shaped([*before, *sizes, *behind]).value


@decomposes("GatherElements", opset=13)
def gather_elements_by_gather(op: Builder, node: ir.Node) -> ir.Value:
    """Write GatherElements as a Gather from the flattened tensor.

    It serves any element type.
    """
    x, indices = operands(op, node, 2)
    return gathered_elements(x, indices.to(_INT64), options(node, axis=0).axis).value


@decomposes("Range", opset=18)
def range_by_counting(op: Builder, node: ir.Node) -> ir.Value:
    """Write Range as `start + delta * [0, 1, ...]`, with the positions stored, or found by a NonZero of ones.

    Runtimes with fixed shapes lack it, and others have it only for some types.
    """
    start, limit, delta = (term.shaped([]) for term in operands(op, node, 3))
    if isinstance(count := dim(node.outputs[0], 0), int):
        positions = const(op, np.arange(count))
    else:
        wide = start.dtype if start.dtype.is_floating_point() else ir.DataType.DOUBLE
        steps = ((limit.to(wide) - start.to(wide)) / delta.to(wide)).Ceil().Relu().to(_INT64)
        positions = const(op, 1, ir.DataType.FLOAT).Expand([steps]).NonZero().Reshape([-1])
    y: Term = start + positions.to(start.dtype) * delta
    return y.value


@decomposes("Unique", opset=18)
def unique_by_sorting(op: Builder, node: ir.Node) -> Outputs:
    """Sort the elements with TopK, and keep each that differs from the one before.

    The sizes must be fixed. Along an axis, it takes a sort for each element of a slice, and so at most 32 of those.
    """
    (x,) = operands(op, node, 1)
    given = options(node, axis=None, sorted=1)
    sizes = [need_dim(x.value, at) for at in range(x.rank)]
    whole, axis = (x.shaped([math.prod(sizes)]), 0) if given.axis is None else (x, check_axis(given.axis, x.rank))
    count = need_dim(whole.value, axis)
    if not count or not 0 < (width := math.prod(sizes) // count) <= _MOST_COLUMNS or x.dtype == ir.DataType.STRING:
        raise Unsupported(f"it is empty, holds strings, or has slices of more than {_MOST_COLUMNS} elements")
    note_nan_order(op, x.value)

    def order_of(keys: Term) -> Term:
        """TopK keeps equal keys in their order."""
        return Term(op, op.emit("TopK", [keys, [keys.size(0)]], {"largest": 0}, outputs=2)[1])

    rows = whole.Transpose(perm=[axis, *(at for at in range(whole.rank) if at != axis)]).shaped([count, width])
    rows, order = rows.to(_INT32) if x.dtype == ir.DataType.BOOL else rows, count_to(op, count)
    for column in reversed(range(width)):
        order = order.Gather(order_of(rows.part(column, column + 1).shaped([count]).Gather(order)))
    ranked = rows.Gather(order)
    differs = ranked.part(1, count, 0).Equal(ranked.part(0, count - 1, 0)).Not().to(_INT32).ReduceMax([1], keepdims=0)
    starts = const(op, [1], _INT32).Concat(differs, axis=0).NonZero().Reshape([-1])
    firsts, counts = order.Gather(starts), starts.part(1, TO_THE_END).Concat([count], axis=0) - starts
    groups = const(op, [0], _INT32).Concat(differs, axis=0).CumSum(const(op, 0)).to(_INT64).Gather(order_of(order))
    if not given.sorted:
        seen = order_of(firsts)
        firsts, counts, groups = firsts.Gather(seen), counts.Gather(seen), order_of(seen).Gather(groups)
    return [term.value for term in (whole.Gather(firsts, axis=axis), firsts, groups, counts)]
