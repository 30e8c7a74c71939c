"""Replaces a zero point by a float offset, for a target that accepts only int8 with a zero point of 0.

The result is `DequantizeLinear(QuantizeLinear(x - offset)) + offset`. Conv, Gemm and MatMul are linear, so the Add can
move to their output. The layer then reads directly from DequantizeLinear again, and so can run in integers.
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
    may_be_empty,
    need_constant,
    need_rank,
    op_name,
    rank,
    stored_tensor,
)
from onnxfix.graph.terms import Term, const, operands
from onnxfix.graph.values import Array
from onnxfix.legality.conditions.operands import is_one_number
from onnxfix.passes.quantized.quantize_linear import dequantized
from onnxfix.passes.quantized.scaling import BYTES, FLOAT
from onnxfix.passes.quantized.signed_weights import values_of

_LAYERS = ("Conv", "Gemm", "MatMul")


def can_centre(node: ir.Node) -> bool:
    """Whether `around_zero` can rewrite this DequantizeLinear, whose zero point must be constant.

    An offset other than 0 needs float32, because half precision would lose too much in subtracting and adding it.
    """
    codes, scale, _ = inputs(node, 3)
    step = constant(scale) if is_one_number(scale) else None
    if step is None or not step.item() > 0 or codes.dtype not in BYTES or rank(codes) == 0 or not codes.producer():
        return False
    return node.outputs[0].dtype == scale.dtype and (scale.dtype == FLOAT or _steps_off_centre(node) == 0)


def _steps_off_centre(node: ir.Node) -> int:
    codes, _, zero_point = inputs(node, 3)
    zero = 0 if zero_point is None else int(need_constant(zero_point, "zero point").item())
    return int(codes.dtype.min) + 128 - zero


def around_zero(op: Builder, node: ir.Node) -> ir.Value:
    """Replace a DequantizeLinear by a QuantizeLinear and DequantizeLinear in symmetric int8, plus any offset.

    If its input comes from a QuantizeLinear with the same parameters, the new pair reads that node's float input.
    """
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
    """Rewrite each `layer(centred + offset)` that reads `value` as `layer(centred) + correction`.

    `value` is the sum of a DequantizeLinear's result and a constant offset. It may be the layer's input or its weight.
    """
    add = value.producer()
    if add is None or op_name(add) != "Add":
        return
    centred, offset = inputs(add, 2)
    for layer in consumers(value):
        x, w, bias = inputs(layer, 3) if op_name(layer) in _LAYERS else (None, None, None)
        if x is w or bias is value or min(rank(x) or 0, rank(w) or 0) < 2 or not _is_quantized(w if x is value else x):
            continue
        op = Builder(max(editor.opset, 13))
        offset_term = _input_offset_term if x is value else _weight_offset_term
        if (correction := offset_term(op, layer, centred, need_constant(offset, "offset"))) is None:
            continue
        y = op.like(layer, [centred if given is value else given for given in layer.inputs])[0]
        editor.replace(layer, op.draft(layer, op.Add(y, correction)))


def _is_quantized(value: ir.Value | None) -> bool:
    source = value.producer() if value else None
    return source is not None and op_name(source) == "DequantizeLinear"


def _weight_offset_term(op: Builder, layer: ir.Node, centred: ir.Value, offset: Array) -> Term | None:
    """The layer's output, without bias, for a weight filled with `offset`. None if that is as costly as the layer."""
    x, w = operands(op, layer, 3)[0], Term(op, centred)
    channel_axis = 0 if layer.op_type == "Conv" or attribute(layer, "transB") else w.rank - 1
    if attribute(layer, "group", 1) > 1 or (offset.size > 1 and offset.ndim != w.rank - channel_axis):
        return None
    if layer.op_type == "Conv" and may_be_empty(centred):  # filters of a dynamic size
        return None
    by_channel = const(op, offset.ravel() * attribute(layer, "alpha", 1), FLOAT)
    if layer.op_type == "Conv":
        window = const(op, np.ones([1, 1, *w.sizes[2:]]), FLOAT)
        sums = Term(op, op.like(layer, [x.ReduceSum([1]), window])[0])
        return sums * by_channel.along(1, w.rank)
    rows: Term = x.Transpose() if attribute(layer, "transA") else x
    sums = rows.ReduceSum([rows.rank - 1])
    return sums * by_channel


def _input_offset_term(op: Builder, layer: ir.Node, centred: ir.Value, offset: Array) -> Term | None:
    """The layer's output, without bias, for an input filled with `offset`."""
    if offset.size > 1:  # a per-channel weight as the first operand
        return None
    x, w, factor = Term(op, centred), inputs(layer, 3)[1], offset.item() * attribute(layer, "alpha", 1)

    def summed(axes: Sequence[int], *, keepdims: bool = True) -> Term:
        if not all(value is None or stored_tensor(value) for value in w.producer().inputs):
            return Term(op, op.Mul(op.ReduceSum(w, list(axes), keepdims=keepdims), factor))
        return const(op, values_of(w.producer()).sum(tuple(axes), np.float64, keepdims=keepdims) * factor, FLOAT)

    if layer.op_type == "MatMul":
        return summed([need_rank(w) - 2])
    if layer.op_type == "Gemm":
        return summed([attribute(layer, "transB", 0)], keepdims=False)
    if not (any(attribute(layer, "pads", ())) or attribute(layer, "auto_pad", "").startswith("SAME")):
        return summed(range(1, x.rank), keepdims=False).along(1, x.rank)
    ones = const(op, 1, FLOAT).Expand([1, 1, *x.sizes[2:]])  # the padding has no offset
    return Term(op, op.like(layer, [ones, summed([1])], group=None)[0])
