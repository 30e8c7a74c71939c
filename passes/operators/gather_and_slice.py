"""Rewrites for Slice, GatherElements, GatherND and Squeeze, and a copy that stops the optimizer moving a Transpose.

Most of them use Gather, which has kernels for the most types.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dim, inputs, need_constant, need_dim, need_dtype, options
from onnxfix.graph.terms import Size, Term, check_axis, count_to, operands
from onnxfix.legality.conditions.slices import may_step_back_from_within
from onnxfix.legality.kinds import READ_BACK
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("Slice", opset=13)
def slice_by_gather(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Slice the list of positions along each axis, and gather the elements at those positions.

    WebGPU slices only floats, which do not hold every int32, and starts each negative step at the end of the axis.
    """
    x, starts, ends, axes, steps = operands(op, node, 5)
    if x.dtype in (ir.DataType.INT32, ir.DataType.UINT32) or may_step_back_from_within(node):
        yield sliced_by_gather(x, starts, ends, axes, steps).value


def sliced_by_gather(x: Term, starts: Term, ends: Term, axes: Term | None, steps: Term | None) -> Term:
    named = range(need_dim(starts.value, 0, "starts")) if axes is None else need_constant(axes.value, "axes")
    for position, axis in enumerate(map(int, named)):
        start, end, step = (1 if term is None else term.element(position) for term in (starts, ends, steps))
        x = x.Gather(count_to(x.op, x.size(axis)).Slice([start], [end], [0], [step]), axis=axis)
    return x


@rewrites("GatherElements", opset=13)
def gather_elements_by_position(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write GatherElements as a Gather from the flattened tensor.

    WebGPU has GatherElements only for floats, which do not hold every int32.
    """
    x, indices = operands(op, node, 2)
    if x.dtype in (ir.DataType.INT32, ir.DataType.UINT32):
        yield gathered_elements(x, indices.to(ir.DataType.INT32), options(node, axis=0).axis).value


def gathered_elements(x: Term, index: Term, axis: int) -> Term:
    axis, sizes = check_axis(axis, x.rank), x.sizes
    offset: Size = 0
    for other, size in enumerate(sizes):
        offset = offset * size + (0 if other == axis else count_to(x.op, index.size(other)).along(other, x.rank))
    index = (index < 0).Where(index + index.like(sizes[axis]), index)
    return x.Reshape([-1]).Gather(index * index.like(math.prod(sizes[axis + 1 :])) + index.like(offset))


@rewrites("GatherND", opset=13)
def gather_nd_by_position(op: Builder, node: ir.Node) -> ir.Value:
    """Write GatherND as a Gather from the tensor with its indexed axes merged.

    CUDA's GatherND uploads its strides in each run, from memory that has been freed when a CUDA graph is replayed.
    """
    x, indices = operands(op, node, 2)
    batch, sizes = options(node, batch_dims=0).batch_dims, x.sizes
    end = batch + need_dim(indices.value, -1, "indices")
    if not batch < end <= x.rank:
        raise Unsupported("its indices name no axis, or more than the tensor has")
    position: Term | None = None
    for axis, size in enumerate(sizes[:end]):
        if axis < batch:
            index = count_to(op, size).along(axis, indices.rank - 1)
        else:
            index = indices.Gather(np.int64(axis - batch), axis=-1)
            # Gather itself handles a negative index on the first axis.
            index = (index < 0).Where(index + size, index) if axis else index
        position = index if position is None else position * size + index
    rows: Term = x.shaped([math.prod(sizes[:end]), *sizes[end:]])
    return rows.Gather(position).value


@rewrites("ArgMax", "ArgMin", "Cast", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", only_for=READ_BACK)
def stop_transposes(op: Builder, node: ir.Node) -> Outputs:
    """Copy the node's operands with a Gather, which the optimizer cannot move a Transpose across.

    WebGPU convolves with the channels last, and transposes back as late as it can. It has no Transpose for the type of
    a mask or of class indices, so such a result would be read back.
    """

    def copied(x: Term) -> Term:
        if x.value.producer() is None or x.rank < 2:
            return x
        axis = next((axis for axis in range(x.rank) if isinstance(dim(x.value, axis), int)), 0)
        return x.Gather(count_to(op, x.size(axis)), axis=axis)

    return op.like(node, list(map(copied, operands(op, node, len(node.inputs)))))


@rewrites("Slice", opset=13)
def state_sliced_axes(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Name the axes of a Slice, which are the leading ones.

    TensorRT assumes that a Slice without `axes` has bounds for every axis.
    """
    x, starts, ends, axes, steps = inputs(node, 5)
    if axes is None:
        leading = op.const(np.arange(need_dim(starts, 0, "starts")), need_dtype(starts))
        yield op.Slice(x, starts, ends, leading, steps)


@rewrites("Squeeze")
def sort_squeezed_axes(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """List the axes of a Squeeze in ascending order.

    Before opset 11, shape inference overlooks an axis that is out of order, and the optimizer uses the wrong shape.
    """
    if (axes := attribute(node, "axes", [])) != sorted(axes):
        yield op.like(node, axes=sorted(axes))
