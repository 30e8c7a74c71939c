"""Opset steps for normalizations, Dropout, Attention and LinearAttention."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Outputs,
    attribute,
    attributes,
    dims,
    inputs,
    need_dtype,
    need_rank,
    wants,
)
from onnxfix.graph.terms import Size, count_to, size
from onnxfix.passes.versions.shared_steps import folded, listed, refuse
from onnxfix.rewrite import Step, Unsupported


def _dropout_at_inference(op: Builder, node: ir.Node) -> Outputs:
    x, ratio, training = inputs(node, 3)
    if listed(training) not in ([], [False]) and listed(ratio) != [0]:
        raise Unsupported("Dropout has no training mode before opset 12")
    return x, op.Expand(np.array(True), op.Shape(x))


def _dropout_without_mask(op: Builder, node: ir.Node) -> Outputs:
    if wants(node, 1):
        raise Unsupported("before opset 12, the mask of a Dropout is undefined at inference")
    return node.inputs[:1]


def _batch_norm_at_inference(op: Builder, node: ir.Node) -> Outputs | None:
    """Before opset 14, a BatchNormalization with more than one output is in training mode."""
    if any(value.name != "" for value in node.outputs[1:]):
        raise Unsupported("the statistics that BatchNormalization returns in training change at opset 14")
    return op.BatchNormalization(*node.inputs, **attributes(node)) if len(node.outputs) > 1 else None


def _group_norm_per_channel(op: Builder, node: ir.Node) -> Outputs:
    x, *per_group = inputs(node, 3)
    groups = attribute(node, "num_groups")
    channels = size(op, x, 1)
    group_of_channel = op.Div(count_to(op, channels), channels // groups)
    return op.like(node, [x, *(op.Gather(value, folded(op, group_of_channel)) for value in per_group)])


def _without_unused_states(op: Builder, node: ir.Node) -> Outputs | None:
    if len(node.outputs) < 3 or wants(node, 2):
        return None
    return op.emit("LinearAttention", node.inputs, attributes(node), outputs=2)


def _key_count(op: Builder, node: ir.Node) -> "Size | None":
    """How many keys Attention's mask has to cover; None if there is no mask, or it is known to cover them all."""
    _, key, _, mask, past_key, *_ = inputs(node, 7)
    if mask is None:
        return None
    width, *lengths = ((dims(v) or (None, None))[axis] for v, axis in ((mask, -1), (key, -2), (past_key, -2)) if v)
    known = [length for length in lengths if isinstance(length, int)]
    if width is not None and (lengths == [width] or (known == lengths and sum(known) == width)):
        return None
    count = size(op, key, -2)
    return count if past_key is None else count + size(op, past_key, -2)


def _pad_short_mask(op: Builder, node: ir.Node) -> Outputs | None:
    """Opset 24 masks the keys that a short mask leaves out; opset 23 broadcasts the mask."""
    *operands, lengths = inputs(node, 7)
    if lengths is not None or (count := _key_count(op, node)) is None:
        return None
    mask = operands[3]
    if need_dtype(mask, "mask").is_integer():
        raise Unsupported("before opset 24, Attention cannot pad a mask of integers")
    filler = op.const(False if mask.dtype == ir.DataType.BOOL else -np.inf, mask.dtype)
    operands[3] = op.Pad(mask, [*[0] * (2 * need_rank(mask, "mask") - 1), count - size(op, mask, -1)], filler)
    return op.like(node, operands)


def _broadcast_short_mask(op: Builder, node: ir.Node) -> Outputs | None:
    operands = inputs(node, 6)
    if (count := _key_count(op, node)) is None:
        return None
    operands[3] = op.Expand(operands[3], [count])
    return op.like(node, operands)


STEPS = [
    Step("Dropout", 10, up=_dropout_without_mask, down=_dropout_without_mask),
    Step("Dropout", 12, down=_dropout_at_inference, up=_dropout_without_mask),
    Step("BatchNormalization", 14, up=_batch_norm_at_inference),
    Step(
        "GroupNormalization",
        21,
        down=refuse("GroupNormalization is deprecated before opset 21"),
        up=_group_norm_per_channel,
    ),
    Step("LinearAttention", 29, down=_without_unused_states),
    Step("Attention", 24, down=_pad_short_mask, up=_broadcast_short_mask),
    Step("MeanVarianceNormalization", 29, down=refuse("MeanVarianceNormalization is less accurate before opset 29")),
]
