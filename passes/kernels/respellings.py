"""The same node in a form that its kernel takes."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, inputs, need_dtype, type_name
from onnxfix.rewrite import rewrites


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
