"""Rewrites for ArgMax, ArgMin, Hardmax, OneHot, Trilu and ReverseSequence, which all select by position."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, options
from onnxfix.graph.terms import TO_THE_END, Term, at_least, check_axis, count_to, front_axis, operands
from onnxfix.rewrite import Unsupported, rewrites

_INT64 = ir.DataType.INT64


def note_nan_order(op: Builder, x: ir.Value) -> None:
    """Add a caveat for floats: ONNX does not say how NaN is ordered, and kernels differ."""
    if x.dtype is None or x.dtype.is_floating_point():
        op.caveat("among values that include NaN, it may pick another position than before")


@rewrites("ArgMax", "ArgMin", opset=18)
def find_extreme(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Find the last of equal extremes along the reversed axis, and use TopK where ArgMax or ArgMin has no kernel.

    CUDA leaves a node with `select_last_index` to the CPU, as it does one of a type or an opset that it has no kernel
    for.
    """
    (x,) = operands(op, node, 1)
    given = options(node, axis=0, keepdims=1, select_last_index=0)

    def by_arg(y: Term) -> Term:
        return y.emit(node.op_type, y, axis=front_axis(x.value, given.axis), keepdims=given.keepdims)

    def by_top_k(y: Term) -> Term:
        order = {"axis": given.axis, "largest": node.op_type == "ArgMax"}
        # With no rows, the CPU's TopK divides by zero and crashes the process.
        found = y.never_empty(lambda full: Term(op, op.emit("TopK", [full, [1]], order, outputs=2)[1]))
        return found if given.keepdims else found.Squeeze([given.axis])

    if not given.select_last_index:
        note_nan_order(op, x.value)
        yield by_top_k(x).value
        return
    for search in (by_arg, by_top_k):
        note_nan_order(op, x.value)
        backwards = x.Slice([-1], [-TO_THE_END], [given.axis], [-1])
        yield (x.size(given.axis) - 1 - search(backwards)).value


@rewrites("Hardmax", opset=18)
def hardmax_by_arg_max(op: Builder, node: ir.Node) -> ir.Value:
    """Write Hardmax as a comparison of each position with ArgMax.

    CUDA has no Hardmax, so it would run on the CPU. ArgMax picks the first of equal values, as Hardmax does.
    """
    (x,) = operands(op, node, 1)
    axis = options(node, axis=-1).axis
    length = x.size(axis)
    positions = count_to(op, length)
    if axis != -1:
        positions = positions.along(check_axis(axis, x.rank), x.rank)
    note_nan_order(op, x.value)
    has_elements = isinstance(length, int) and length > 0
    largest = x.ArgMax(axis=axis) if has_elements else x.never_empty(lambda full: full.ArgMax(axis=axis))
    return positions.Equal(largest).to(x.dtype).value


@rewrites("OneHot", opset=28)
def one_hot_by_comparison(op: Builder, node: ir.Node) -> ir.Value:
    """Write OneHot as a comparison of each position with the index.

    ONNX Runtime has OneHot only for a few combinations of the types of indices, depth and values. A comparison serves
    them all.
    """
    indices, depth, values = operands(op, node, 3)
    rank, classes = indices.rank + 1, depth.element(0)
    axis = check_axis(options(node, axis=-1).axis, rank)
    index: Term = indices.to(_INT64).Unsqueeze([axis])
    is_on = (index < 0).Where(index + classes, index).Equal(count_to(op, classes).along(axis, rank))
    return is_on.Where(values.Gather(np.int64(1)), values.Gather(np.int64(0))).value


@rewrites("Trilu", opset=18)
def trilu_by_mask(op: Builder, node: ir.Node) -> ir.Value:
    """Write Trilu as a Where on the distance from the diagonal.

    It fires where the target has no Trilu for the type, or its opset is older than the operator. Exporters write it for
    causal masks.
    """
    x, diagonal = operands(op, node, 2)
    if x.dtype == ir.DataType.STRING:
        raise Unsupported("strings have no zero to fill in")
    distance = count_to(op, x.size(-1)) - count_to(op, x.size(-2)).Unsqueeze([1])
    k = 0 if diagonal is None else diagonal.element(0)
    dropped = distance < k if options(node, upper=1).upper else distance > k
    return (dropped.Not() & x if x.dtype == ir.DataType.BOOL else dropped.Where(0, x)).value


@rewrites("ReverseSequence", opset=18)
def reverse_at_least_one(op: Builder, node: ir.Node) -> ir.Value:
    """Give ReverseSequence a length of 1 in place of 0. Both mean that nothing moves.

    The CPU kernel of some releases loses a sequence whose length is 0. It fires if such a length is a constant, or if
    the caller passes the lengths.
    """
    x, lengths = operands(op, node, 2)
    return op.like(node, [x.value, at_least(lengths, 1).value])[0]


@rewrites("ReverseSequence", opset=18)
def reverse_by_gather(op: Builder, node: ir.Node) -> ir.Value:
    """Write ReverseSequence as a GatherElements along the time axis.

    WebGPU has no ReverseSequence, so it would run on the CPU.
    """
    x, lengths = operands(op, node, 2)
    given = options(node, batch_axis=1, time_axis=0)
    time, length = count_to(op, x.size(given.time_axis)).along(given.time_axis, 2), lengths.along(given.batch_axis, 2)
    source = (time < length).Where(length - np.int64(1) - time, time).along(0, x.rank)
    return op.GatherElements(x, source.Expand(x.shape), axis=given.time_axis)
