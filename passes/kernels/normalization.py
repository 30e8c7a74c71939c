"""Normalizations, in the forms that are accurate and that ONNX Runtime fuses again."""

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, inputs, need_dtype, need_rank, options
from onnxfix.rewrite import rewrites


@rewrites("LayerNormalization", opset=17)
def decompose_layer_norm(op: Builder, node: ir.Node) -> Outputs:
    """Write LayerNormalization as the standard operators that ONNX Runtime fuses again.

    It subtracts the mean before squaring, unlike ONNX's own function body, which is off by 0.2 when the mean is 1000.
    """
    x, scale, bias = inputs(node, 3)
    given = options(node, axis=-1, epsilon=1e-5, stash_type=1)
    axes = trailing_axes(x, given.axis)
    wide = op.cast(x, working_type(x))
    mean = op.ReduceMean(wide, axes=axes)
    centred = op.Sub(wide, mean)
    deviation = op.Sqrt(op.Add(op.ReduceMean(op.Pow(centred, op.const(2, wide.dtype)), axes=axes), given.epsilon))
    y = op.Mul(op.Div(centred, deviation), op.cast(scale, working_type(x)))
    if bias is not None:
        y = op.Add(y, op.cast(bias, working_type(x)))
    stash = ir.DataType(given.stash_type)
    return op.cast(y, need_dtype(scale)), op.cast(mean, stash), op.cast(op.Reciprocal(deviation), stash)


def trailing_axes(x: ir.Value, first: int) -> list[int]:
    return list(range(first if first < 0 else first - need_rank(x), 0))


def working_type(x: ir.Value) -> ir.DataType:
    """Statistics need float32 at least: squares overflow float16."""
    return ir.DataType.DOUBLE if need_dtype(x) == ir.DataType.DOUBLE else ir.DataType.FLOAT
