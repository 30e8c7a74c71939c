"""Unfuses normalizations that include a residual connection, an embedding or an activation."""

from typing import Any

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, inputs, need_dtype, need_rank, options, wants
from onnxfix.graph.terms import Term, size
from onnxfix.passes.unfuse.activations import plus, swish
from onnxfix.rewrite import Unsupported, rewrites

_BERT_EPSILON = 1e-12


@rewrites("com.microsoft::SkipLayerNormalization", opset=17)
def unfuse_skip_layer_norm(op: Builder, node: ir.Node) -> Outputs:
    """Write it as Add, then LayerNormalization.

    The transformer optimizer writes SkipLayerNormalization. It is undone for a target that reads only standard ONNX, or
    that has no kernel for its type.
    """
    x, skip, gamma, beta, bias = _without_float16(op, node, 5)
    _refuse_statistics(node, 1, 2)
    total = op.Add(plus(op, x, bias), skip)
    epsilon = options(node, epsilon=_BERT_EPSILON).epsilon
    y, dtype = op.LayerNormalization(total, gamma, beta, axis=-1, epsilon=epsilon), need_dtype(node.inputs[0])
    return op.cast(y, dtype), None, None, op.cast(total, dtype)


@rewrites("com.microsoft::SkipSimplifiedLayerNormalization", opset=23)
def unfuse_skip_rms_norm(op: Builder, node: ir.Node) -> Outputs:
    """Write it as Add, then RMSNormalization.

    It fires where the CPU of an old release mishandles the bias, and for a target that lacks the operator or its type.
    """
    x, skip, gamma, bias = _without_float16(op, node, 4)
    _refuse_statistics(node, 1, 2)
    total = op.Add(plus(op, x, bias), skip)
    epsilon = options(node, epsilon=_BERT_EPSILON).epsilon
    y, dtype = op.RMSNormalization(total, gamma, axis=-1, epsilon=epsilon), need_dtype(node.inputs[0])
    return op.cast(y, dtype), None, None, op.cast(total, dtype)


@rewrites("SimplifiedLayerNormalization", opset=23)
def standard_rms_norm(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as RMSNormalization.

    ONNX Runtime puts SimplifiedLayerNormalization in the default domain, although ONNX has no such operator.
    """
    _refuse_statistics(node, 1)
    return op.RMSNormalization(*inputs(node, 2), **vars(options(node, axis=None, epsilon=None, stash_type=None)))


@rewrites("com.microsoft::EmbedLayerNormalization", opset=17)
def unfuse_embed_layer_norm(op: Builder, node: ir.Node) -> Outputs:
    """Write it as a Gather for each embedding, Add and LayerNormalization.

    Its `mask_index` output counts the ones in each row of the mask, as on the CPU. For a mask that is padded on the
    right, which is what the operator is for, that is also the position of the first zero, which CUDA returns.
    """
    ids, segment_ids, words, positions, segments, gamma, beta, mask, position_ids = inputs(node, 9)
    given = options(node, epsilon=_BERT_EPSILON, mask_index_type=None)
    if (segment_ids is None) != (segments is None):
        raise Unsupported("it has only one of segment_ids and segment_embedding")
    table = Term(op, positions)
    placed = table.part(0, size(op, ids, 1), 0) if position_ids is None else table.Gather(position_ids)
    total = op.Add(op.Gather(words, ids), placed)
    if segments is not None:
        total = op.Add(total, op.Gather(segments, segment_ids))
    if mask is None:
        lengths = op.Expand(op.const(0, ir.DataType.INT32), [size(op, ids, 0)])
    else:
        lengths = op.ReduceSum(op.cast(op.Equal(mask, 1), ir.DataType.INT32), [1], keepdims=0)
    return op.LayerNormalization(total, gamma, beta, axis=-1, epsilon=given.epsilon), lengths, total


@rewrites("com.microsoft::GroupNorm", "com.microsoft::SkipGroupNorm", opset=21)
def unfuse_group_norm(op: Builder, node: ir.Node) -> Outputs:
    """Write it as Add for the skip and the bias, GroupNormalization between Transposes, then the activation.

    Only CUDA has these kernels, and it takes only channels-last input with float32 weights. Everything else fails.
    """
    x, gamma, beta, skip, bias = inputs(node, 5)
    given = options(node, groups=None, activation=0, epsilon=None, channels_last=1)
    if given.activation not in (0, 1):
        raise Unsupported(f"its activation {given.activation} is unknown")
    if skip is not None:
        if not given.channels_last:
            raise Unsupported("no kernel defines how its skip is broadcast when the channels come first")
        x = plus(op, op.Add(x, op.Unsqueeze(skip, [1, 2]) if need_rank(skip, "skip") == 2 else skip), bias)
    y = op.Transpose(x, perm=[0, 3, 1, 2]) if given.channels_last else x
    gamma, beta = op.cast(gamma, need_dtype(x)), op.cast(beta, need_dtype(x))
    y = op.GroupNormalization(y, gamma, beta, num_groups=given.groups, epsilon=given.epsilon)
    if given.activation:
        y = swish(op, y)
    return op.Transpose(y, perm=[0, 2, 3, 1]) if given.channels_last else y, x


def _without_float16(op: Builder, node: ir.Node, count: int) -> list[Any]:
    """The inputs, in float32 if they are float16: a residual sum can overflow although its norm is small."""
    return [op.cast(x, ir.DataType.FLOAT) if x and x.dtype == ir.DataType.FLOAT16 else x for x in inputs(node, count)]


def _refuse_statistics(node: ir.Node, *positions: int) -> None:
    if any(wants(node, position) for position in positions):
        raise Unsupported("the model reads the statistics that it saves for training")
