"""The same node in a form that its kernel takes."""

import string
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, attributes, inputs, need_dim, need_dtype, rank, type_name, wants
from onnxfix.graph.terms import operands
from onnxfix.rewrite import rewrites
from onnxfix.rewrite.rules import goes_first


@rewrites("ConvInteger")
def add_input_zero_point(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Give ConvInteger's input a zero point of 0.

    Old releases crash if it is left out while the weight has one.
    """
    x, w, x_zero, w_zero = inputs(node, 4)
    if x_zero is None and w_zero is not None:
        yield op.like(node, [x, w, op.const(0, need_dtype(x)), w_zero])


@rewrites("ScatterElements", "ScatterND")
def scatter_logical_extreme(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Take the minimum of booleans as their product, and the maximum as their sum.

    The CPU's scatter has only these two for bool, and computes them as And and Or. Elsewhere they go through float32.
    """
    data, indices, updates = inputs(node, 3)
    reduction = {"min": "mul", "max": "add"}.get(attribute(node, "reduction"))
    if reduction and type_name(data) == "bool":
        yield op.like(node, reduction=reduction)
        numbers = op.like(node, [op.cast(data, ir.DataType.FLOAT), indices, op.cast(updates, ir.DataType.FLOAT)])
        yield op.cast(numbers[0], ir.DataType.BOOL)


@rewrites("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "MatMul", "Softmax", opset=13)
def vector_as_row(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Treat the vector as a matrix of one row.

    TensorRT's layers for these need two axes at least.
    """
    x, w = inputs(node, 2)
    if rank(x) == 1 and w is None:
        yield op.Squeeze(op.like(node, [op.Unsqueeze(x, [0])], axis=1)[0], [0])
    elif rank(x) == 1 and (count := rank(w) or 0) > 2:
        yield op.Squeeze(op.MatMul(op.Unsqueeze(x, [0]), w), [count - 2])


@rewrites("Slice", opset=13)
def state_sliced_axes(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Name the axes of a Slice, which are the leading ones.

    TensorRT takes a Slice without axes to cut them all.
    """
    x, starts, ends, axes, steps = inputs(node, 5)
    if axes is None:
        leading = op.const(np.arange(need_dim(starts, 0, "starts")), need_dtype(starts))
        yield op.Slice(x, starts, ends, leading, steps)


@goes_first
@rewrites("Einsum")
def lowercase_einsum(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Name Einsum's axes with lowercase letters.

    TensorRT reads no others. The new letters keep the order of the old, which an implicit result goes by.
    """
    equation = attribute(node, "equation")
    letters = "".join(sorted(set(filter(str.isalpha, equation))))
    if letters != letters.lower() and len(letters) <= len(string.ascii_lowercase):
        yield op.like(node, equation=equation.translate(str.maketrans(letters, string.ascii_lowercase[: len(letters)])))


@rewrites("ConvTranspose", opset=22)
def dilate_filters(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Put zeros between the taps of ConvTranspose's filters, in place of `dilations`.

    TensorRT builds no ConvTranspose that has both strides and dilations.
    """
    x, w, bias = operands(op, node, 3)
    if max(dilations := attribute(node, "dilations") or [1]) > 1:
        op.caveat("an infinity or a NaN also reaches the positions between the taps")
        for axis, dilation in enumerate(dilations, start=2):
            taps = need_dim(w.value, axis, "filters")
            tap, is_between = np.divmod(np.arange((taps - 1) * dilation + 1), dilation)
            w = w.Gather(tap.astype(np.int64), axis=axis) * w.like(is_between == 0).along(axis, len(dilations) + 2)
        yield op.like(node, [x, w, bias], dilations=None, kernel_shape=None)


@goes_first
@rewrites("MaxPool")
def drop_unused_indices(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Leave out the indices that nothing reads, and their `storage_order`.

    WebGPU's MaxPool refuses both.
    """
    if not wants(node, 1) and (len(node.outputs) > 1 or attribute(node, "storage_order")):
        op.caveat("a NaN in a window can give another result than before")
        yield op.emit(node.op_type, node.inputs, attributes(node, "storage_order"))


@rewrites("Squeeze")
def sort_squeezed_axes(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """List the axes of a Squeeze in ascending order.

    Before opset 11, shape inference overlooks an axis that is out of order, and the optimizer believes it.
    """
    if (axes := attribute(node, "axes", [])) != sorted(axes):
        yield op.like(node, axes=sorted(axes))
