"""Replaces the experimental operators that ONNX dropped in 2019, and that ONNX Runtime still runs below opset 10."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, inputs, need_dtype, options
from onnxfix.graph.terms import TO_THE_END
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh", opset=11)
def replace_experimental(op: Builder, node: ir.Node) -> ir.Value:
    """Write an operator that ONNX has dropped as the arithmetic or the Slice that it stands for.

    Early exporters wrote these operators. ONNX Runtime still knows them below opset 10, but no other runtime has to,
    and they keep a model from moving to a newer opset.
    """
    if node.op_type == "DynamicSlice":
        return op.Slice(*inputs(node, 4))
    (x,) = inputs(node, 1)
    match node.op_type:
        case "Crop":
            given = options(node, border=None, scale=None)
            left, top, right, bottom = given.border
            ends = (
                [top + given.scale[0], left + given.scale[1]]
                if given.scale
                else [-bottom or TO_THE_END, -right or TO_THE_END]
            )
            return op.Slice(x, op.const([top, left]), op.const(ends), op.const([2, 3]))
        case "ImageScaler":
            given = options(node, scale=1.0, bias=[0.0])
            return op.Add(op.Mul(x, given.scale), op.const(np.reshape(given.bias, (-1, 1, 1)), need_dtype(x)))
        case "Scale":
            return op.Mul(x, options(node, scale=1.0).scale)
        case "Affine":
            given = options(node, alpha=1.0, beta=0.0)
            return op.Add(op.Mul(x, given.alpha), given.beta)
    given = options(node, alpha=None, beta=None)
    return scaled_activation(op, node.op_type, x, given.alpha, given.beta)


def scaled_activation(op: Builder, name: str, x: ir.Value, alpha: float | None, beta: float | None) -> ir.Value:
    """ScaledTanh or ParametricSoftplus: `alpha * f(beta * x)`."""
    if alpha is None or beta is None:
        raise Unsupported(f"{name} has no default for alpha or beta")
    return op.Mul(op.emit("Tanh" if name == "ScaledTanh" else "Softplus", [op.Mul(x, beta)])[0], alpha)
