"""Standard ONNX equivalents of Caffe2's ConstantFill and GivenTensorFill, for `vendor_operators.py`."""

import math

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, inputs, options
from onnxfix.rewrite import Unsupported

_FILLED_TYPES = (ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)


def constant_fill(op: Builder, node: ir.Node) -> ir.Value:
    """The output's shape is the `shape` attribute, the input's shape, or with `input_as_shape` the input's values."""
    (like,) = inputs(node, 1)
    given = options(node, value=0.0, dtype=ir.DataType.FLOAT, shape=[], extra_shape=[], input_as_shape=0)
    if given.dtype not in _FILLED_TYPES:
        raise Unsupported(f"it has no dtype {given.dtype}")
    if like is None:
        shape = op.const(given.shape, ir.DataType.INT64)
    else:
        shape = op.cast(like, ir.DataType.INT64) if given.input_as_shape else op.Shape(like)
        if given.extra_shape:
            shape = op.Concat(shape, given.extra_shape, axis=0)
    return op.ConstantOfShape(shape, value=np.array([given.value]).astype(ir.DataType(given.dtype).numpy()))


def given_tensor_fill(op: Builder, node: ir.Node) -> ir.Value:
    given = options(node, values=[], shape=[])
    if any(node.inputs) or len(given.values) != math.prod(given.shape):
        raise Unsupported("its attributes do not give the shape of its values")
    return op.const(np.reshape(given.values, given.shape), ir.DataType.FLOAT)
