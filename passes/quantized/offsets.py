"""An activation's zero point as an offset: `DequantizeLinear(QuantizeLinear(x - offset)) + offset`, in int8 around 0.

A layer is linear, so the offset can move behind it. The layer then reads straight from the quantizers again.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Editor,
    attribute,
    constant,
    consumers,
    inputs,
    need_constant,
    op_name,
    rank,
    stored_tensor,
)
from onnxfix.graph.terms import Term, const
from onnxfix.passes.quantized.linear import dequantized
from onnxfix.passes.quantized.scaling import BYTES, FLOAT, is_single
from onnxfix.passes.quantized.signed_weights import values_of

LAYERS = ("Conv", "Gemm", "MatMul")


def can_centre(node: ir.Node) -> bool:
    """For a DequantizeLinear with a stored zero point. Half precision would not survive taking the offset off again."""
    codes, scale, _ = inputs(node, 3)
    step = constant(scale) if is_single(scale) else None
    if step is None or not step.item() > 0 or codes.dtype not in BYTES or rank(codes) == 0 or not codes.producer():
        return False
    return node.outputs[0].dtype == scale.dtype and (scale.dtype == FLOAT or _steps_off_centre(node) == 0)


def _steps_off_centre(node: ir.Node) -> int:
    codes, _, zero_point = inputs(node, 3)
    zero = 0 if zero_point is None else int(need_constant(zero_point, "zero point").item())
    return int(codes.dtype.min) + 128 - zero


def around_zero(op: Builder, node: ir.Node) -> ir.Value:
    """A new pair of quantizers, straight on what the old pair quantized if that has equal parameters."""
    codes, scale, zero_point = inputs(node, 3)
    step, source = need_constant(scale, "scale").reshape(()), codes.producer()
    is_pair = op_name(source) == "QuantizeLinear" and _parameters(source) == _parameters(node)
    x = op.cast(source.inputs[0] if is_pair else dequantized(op, codes, scale, zero_point, 0, 0), scale.dtype)
    offset = op.const(step * steps, scale.dtype) if (steps := _steps_off_centre(node)) else None
    new = op.const(step), op.const(0, ir.DataType.INT8)
    centred = op.DequantizeLinear(op.QuantizeLinear(op.Sub(x, offset) if offset else x, *new), *new)
    return op.Add(centred, offset) if offset else centred


def _parameters(node: ir.Node) -> object:
    _, scale, zero_point = inputs(node, 3)
    known = [constant(scale), np.zeros(()) if zero_point is None else constant(zero_point)]
    return [None if array is None else array.ravel().tolist() for array in known], attribute(node, "precision")


def move_offset_behind_layers(editor: Editor, value: ir.Value) -> None:
    """`value` is what `around_zero` returned, now in the model."""
    add = value.producer()
    if add is None or op_name(add) != "Add":
        return
    centred, offset = inputs(add, 2)
    for layer in consumers(value):
        if op_name(layer) in LAYERS and _can_move(layer, value):
            op = Builder(max(editor.opset, 13))
            y = op.Add(op.like(layer, [centred, *layer.inputs[1:]])[0], _response(op, layer, Term(op, centred), offset))
            editor.replace(layer, op.draft(layer, y))


def _can_move(layer: ir.Node, value: ir.Value) -> bool:
    x, w, _ = inputs(layer, 3)
    source = w.producer() if x is value and min(rank(x) or 0, rank(w) or 0) >= 2 else None
    return source is not None and op_name(source) == "DequantizeLinear"


def _response(op: Builder, layer: ir.Node, x: Term, offset: ir.Value) -> Term:
    """What the layer, without its bias, makes of an input that is `offset` throughout."""
    w, factor = inputs(layer, 3)[1], need_constant(offset, "offset").item() * attribute(layer, "alpha", 1)

    def summed(axes: Sequence[int], *, keepdims: bool = True) -> Term:
        if not all(value is None or stored_tensor(value) for value in w.producer().inputs):
            return Term(op, op.Mul(op.ReduceSum(w, list(axes), keepdims=keepdims), factor))
        return const(op, values_of(w.producer()).sum(tuple(axes), np.float64, keepdims=keepdims) * factor, FLOAT)

    if layer.op_type == "MatMul":
        return summed([-2])
    if layer.op_type == "Gemm":
        return summed([attribute(layer, "transB", 0)], keepdims=False)
    if not (any(attribute(layer, "pads", ())) or attribute(layer, "auto_pad", "").startswith("SAME")):
        return summed(range(1, x.rank), keepdims=False).along(1, x.rank)
    ones = const(op, 1, FLOAT).Expand([1, 1, *x.sizes[2:]])  # the padding has no offset
    return Term(op, op.like(layer, [ones, summed([1])], group=None)[0])
