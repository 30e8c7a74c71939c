"""Rewrites QuantizeLinear and DequantizeLinear for a target that accepts only signed types and a zero point of 0."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Editor,
    attribute,
    constant,
    consumers,
    inputs,
    is_used,
    label,
    need_dtype,
    rank,
    stored_tensor,
)
from onnxfix.graph.nodes import detach
from onnxfix.legality import check
from onnxfix.legality.conditions.operands import is_one_number
from onnxfix.legality.conditions.quantized import has_partial_block
from onnxfix.legality.kinds import QUANTIZED_FORM
from onnxfix.passes.precision.type_ranges import KEEPS_EVERY_VALUE
from onnxfix.passes.quantized.quantize_linear import dequantized, quantized
from onnxfix.passes.quantized.scaling import BYTES, FLOAT, derived
from onnxfix.passes.quantized.signed_weights import as_constant, shifted_weight, signed_type, weight_and_offset
from onnxfix.passes.quantized.zero_point_offsets import around_zero, can_centre, move_offset_behind_layers
from onnxfix.rewrite import Context, Defect, repairs

_IN_FLOATS = "Compute it in floats, with the same rounding. Its layer no longer runs in integers."
_WITH_OFFSET = "Quantize to int8 around 0, with the same steps."


class _Rewrite(NamedTuple):
    description: str
    write: Callable[[Builder, ir.Node], ir.Value]
    caveat: str | None = None


@repairs
def symmetric_quantizers(context: Context) -> Iterator[Defect]:
    """Give QuantizeLinear and DequantizeLinear signed codes and a zero point of 0, or else compute them in floats.

    Codes are shifted, which is exact: uint8 around 128 becomes int8, and uint4 around 8 becomes int4. Any other zero
    point of 8-bit codes becomes an offset, which is added behind the layer. An int32 bias becomes a float. What is
    left, such as a zero point that is computed, is rounded by plain arithmetic, so its layer runs in floats.
    """
    # Weights are rewritten first. The order is otherwise reversed, so that each DequantizeLinear is rewritten while
    # the QuantizeLinear that feeds it still exists.
    found = reversed(list(check.of_kind(QUANTIZED_FORM, context.model, context.target)))
    for node, problem in sorted(found, key=lambda pair: stored_tensor(pair[0].inputs[0]) is None):
        if node.graph is None or _has_unrepaired_neighbour(node, context):
            continue
        if is_used(node.outputs[0]):
            rewrite = _choose_rewrite(node)
            mend = partial(_replace, context.editor, node, rewrite)
            yield Defect(problem, label(node), mend, description=rewrite.description, caveat=rewrite.caveat)
        else:
            context.editor.remove([node])


def _has_unrepaired_neighbour(node: ir.Node, context: Context) -> bool:
    """Whether a node on the integer side of this quantizer has a problem, so that the quantizer should wait.

    An integer layer that the target lacks is later rewritten between quantizers, and one of those pairs with `node`.
    """
    others = consumers(node.outputs[0]) if node.op_type == "QuantizeLinear" else [inputs(node, 3)[0].producer()]
    found = (check.problems(other, other.version or 1, context.target) for other in others if other)
    return any(context.target.minds(one) and not one.is_regional for problems in found for one in problems)


def _replace(editor: Editor, node: ir.Node, rewrite: _Rewrite) -> None:
    op = Builder(max(editor.opset, 13))
    try:
        result = rewrite.write(op, node)
        editor.replace(node, op.draft(node, result))
    finally:
        detach(op.take())
    if rewrite.description == _WITH_OFFSET:
        move_offset_behind_layers(editor, result)


def _choose_rewrite(node: ir.Node) -> _Rewrite:
    in_floats = _Rewrite(_IN_FLOATS, _by_arithmetic, caveat="a NaN no longer becomes a number")
    codes, scale, zero_point = inputs(node, 3)
    is_fixed = zero_point is None or stored_tensor(zero_point) is not None
    if (
        node.op_type == "QuantizeLinear"
        or not is_fixed
        or has_partial_block(node)
        or not need_dtype(codes).is_integer()
    ):
        return in_floats
    if stored_tensor(codes) is None:
        return _Rewrite(_WITH_OFFSET, around_zero) if can_centre(node) else in_floats
    if rank(codes) == 0 or codes.dtype.bitwidth > 8:
        return _Rewrite("Store it as a float.", as_constant if stored_tensor(scale) else _by_arithmetic)
    if signed_type(node):
        return _Rewrite("Shift its codes so that they are signed, with a zero point of 0.", shifted_weight)
    steps = constant(scale) if stored_tensor(scale) and not attribute(node, "block_size") else None
    if (
        steps is not None
        and (steps > 0).all()
        and scale.dtype == FLOAT == node.outputs[0].dtype
        and codes.dtype in BYTES
    ):
        return _Rewrite(_WITH_OFFSET, weight_and_offset)
    return in_floats


def _by_arithmetic(op: Builder, node: ir.Node) -> ir.Value:
    if node.op_type == "QuantizeLinear":
        codes = quantized(op, node)
        if cast := codes.producer():
            cast.meta[KEEPS_EVERY_VALUE] = need_dtype(codes).is_integer()
        return codes
    codes, scale, zero_point = inputs(node, 3)
    if (tensor := stored_tensor(codes)) is not None and codes.dtype == ir.DataType.UINT8:  # keep 8-bit storage
        codes = derived(op, tensor, ir.DataType.INT8, tensor.shape.numpy(), lambda array: array.astype(np.int16) - 128)
        zero_point = op.const(-128, FLOAT) if zero_point is None else op.Sub(op.cast(zero_point, FLOAT), 128)
        zero_point = zero_point if is_one_number(scale) else op.Expand(zero_point, op.Shape(scale))
    y = dequantized(op, codes, scale, zero_point, attribute(node, "axis", 1), attribute(node, "block_size", 0))
    return op.cast(y, need_dtype(node.outputs[0]))
