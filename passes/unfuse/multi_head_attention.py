"""Unfuses ONNX Runtime's Attention, which includes the input projection, and MultiHeadAttention, which does not."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, dim, inputs, need_dtype, need_rank, options, same_size
from onnxfix.graph.terms import TO_THE_END, Size, Term, size
from onnxfix.passes.unfuse import attention_heads
from onnxfix.passes.unfuse.activations import plus
from onnxfix.rewrite import Unsupported, rewrites

_SHARED_OPTIONS = {"num_heads": 0, "unidirectional": 0, "scale": 0.0, "mask_filter_value": -10000.0}
_SHARED_BUFFER = "it writes its cache in place, into a buffer that the caller shares between past and present"


@rewrites("com.microsoft::Attention", opset=16)
def unfuse_attention(op: Builder, node: ir.Node) -> Outputs:
    """Write it as the projection, then MatMul, Softmax and MatMul, with its masks built in the graph.

    It fires for a target that reads only standard ONNX, and on the forms that a release's kernel refuses or computes
    wrongly. The fused kernel is faster, so it stays wherever it is right.
    """
    x, weights, bias, mask, past, attention_bias, _ = inputs(node, 7)
    given = options(
        node,
        qkv_hidden_sizes=None,
        past_present_share_buffer=0,
        do_rotary=0,
        rotary_embedding_dim=0,
        **_SHARED_OPTIONS,
    )
    if given.past_present_share_buffer:
        raise Unsupported(_SHARED_BUFFER)
    if given.do_rotary:
        raise Unsupported("only its CUDA kernel defines the angles of do_rotary")
    projected = plus(op, op.MatMul(x, weights), bias)
    parts = op.emit("Split", [projected, given.qkv_hidden_sizes or None], {"axis": -1}, outputs=3)
    tokens = [attention_heads.split_heads(op, flat, given.num_heads) for flat in parts]
    pasts = [None if past is None else op.Gather(past, op.const(index)) for index in (0, 1)]
    y, key, value, _ = _attend(op, given, tokens, pasts, mask, attention_bias)
    return y, op.Concat(op.Unsqueeze(key, [0]), op.Unsqueeze(value, [0]), axis=0)


@rewrites("com.microsoft::MultiHeadAttention", opset=16)
def unfuse_multi_head_attention(op: Builder, node: ir.Node) -> Outputs:
    """Write it as MatMul, Softmax and MatMul, with its masks built in the graph.

    It fires on the forms that a kernel refuses or computes wrongly, such as packed inputs on the CPU, and for a target
    that reads only standard ONNX. The fused kernel is faster, so it stays wherever it is right.
    """
    query, key, value, bias, mask, attention_bias, past_key, past_value, past_length, beams = inputs(node, 10)
    given = options(node, **_SHARED_OPTIONS)
    if past_length is not None or beams is not None:
        raise Unsupported(_SHARED_BUFFER)
    if (past_key is None) != (past_value is None):
        raise Unsupported("it has only one of past_key and past_value")
    tokens = _as_heads(op, query, key, value, bias, given.num_heads)
    return _attend(op, given, tokens, (past_key, past_value), mask, attention_bias)


def _as_heads(
    op: Builder, query: ir.Value, key: ir.Value | None, value: ir.Value | None, bias: ir.Value | None, count: int
) -> list[ir.Value]:
    """Query, key and value with their biases, from any of the layouts that the operator takes."""
    if key is None:
        packed = query if bias is None else op.Add(query, _packed_bias(op, bias, count))
        return _unpacked(op, packed, 3)
    if value is None:
        if bias is not None:
            raise Unsupported("no kernel takes a bias together with packed keys and values")
        return [attention_heads.split_heads(op, query, count), *_unpacked(op, key, 2)]
    biases: list[ir.Value | None] = [None] * 3
    if bias is not None:
        hidden = size(op, query, 2)
        bounds: list[Size] = [0, hidden, 2 * hidden, TO_THE_END]
        biases = [Term(op, bias).part(start, end).value for start, end in itertools.pairwise(bounds)]
    # 4-D keys and values are a cross-attention cache, and already include their biases.
    return [
        x if need_rank(x) == 4 else attention_heads.split_heads(op, plus(op, x, own), count)
        for x, own in zip((query, key, value), biases, strict=True)
    ]


def _packed_bias(op: Builder, bias: ir.Value, count: int) -> ir.Value:
    return op.Transpose(op.Reshape(bias, [3, count, -1]), perm=[1, 0, 2])


def _unpacked(op: Builder, packed: ir.Value, count: int) -> list[ir.Value]:
    """Split a (batch, sequence, heads, count, head size) tensor into `count` tensors of heads."""
    if need_rank(packed) != 5:
        raise Unsupported("it lacks a key or a value, and its other inputs are not packed")
    stacked = op.Transpose(packed, perm=[3, 0, 2, 1, 4])
    return [op.Gather(stacked, op.const(index)) for index in range(count)]


def _attend(
    op: Builder,
    given: SimpleNamespace,
    tokens: Sequence[ir.Value],
    pasts: Sequence[ir.Value | None],
    mask: ir.Value | None,
    attention_bias: ir.Value | None,
) -> list[ir.Value]:
    """Compute attention. Returns the output, the key cache, the value cache and the input of Softmax."""
    (query, key, value), (past, past_value) = tokens, pasts
    is_self_attention = same_size(dim(query, 2), dim(key, 2))
    key, value = attention_heads.append_to_cache(op, past, key), attention_heads.append_to_cache(op, past_value, value)
    logits = plus(op, attention_heads.scores(op, query, key, given.scale or None), attention_bias)
    keys = attention_heads.indices(op, key, 2)
    if mask is not None:
        logits = op.Add(
            logits, attention_heads.additive_mask(op, _padding(op, mask, query, keys), given.mask_filter_value, query)
        )
    if given.unidirectional:
        future = op.Greater(
            keys, attention_heads.query_positions(op, query, None if past is None else size(op, past, 2))
        )
        if not is_self_attention:  # the kernel masks nothing for the last query
            future = op.And(future, op.Less(attention_heads.query_positions(op, query, 1), size(op, query, 2)))
        logits = op.Where(future, float(need_dtype(query).min), logits)
    return [attention_heads.merge_heads(op, op.MatMul(op.Softmax(logits, axis=-1), value)), key, value, logits]


def _padding(op: Builder, mask: ir.Value, query: ir.Value, keys: ir.Value) -> ir.Value:
    """True where a key is padding. A 1-D mask holds lengths; others hold a flag for each key or query-key pair."""
    match need_rank(mask, "mask"):
        case 1:
            return _outside_lengths(op, mask, query, keys)
        case 2:
            return op.Less(op.Unsqueeze(mask, [1, 2]), 1)
        case 3:
            return op.Less(op.Unsqueeze(mask, [1]), 1)
    raise Unsupported("its mask has the 4-D form of Megatron, which only its CUDA kernel defines")


def _outside_lengths(op: Builder, mask: ir.Value, query: ir.Value, keys: ir.Value) -> ir.Value:
    """True where a key is outside its sequence. The mask holds each batch entry's end, then optionally each start."""
    if same_size(dim(mask, 0), dim(query, 0)):
        return op.GreaterOrEqual(keys, attention_heads.per_batch(op, mask))
    batch = size(op, query, 0)
    twice = 2 * batch
    ends, starts = Term(op, mask).part(0, batch).value, Term(op, mask).Concat(mask, axis=0).part(batch, twice).value
    before = op.And(op.Equal(size(op, mask, 0), twice), op.Less(keys, attention_heads.per_batch(op, starts)))
    return op.Or(before, op.GreaterOrEqual(keys, attention_heads.per_batch(op, ends)))
