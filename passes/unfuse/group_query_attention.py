"""Passes for ONNX Runtime's GroupQueryAttention.

Its key and value caches are buffers that each batch entry fills to its own length.
"""

import math
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, dim, inputs, need_dim, need_dtype, options, rank, same_size
from onnxfix.graph.terms import Size, Term, count_to, size
from onnxfix.legality.kinds import FLASH_ATTENTION
from onnxfix.passes.unfuse import attention_heads
from onnxfix.passes.unfuse.activations import plus
from onnxfix.rewrite import Unsupported, rewrites

_HEAD_SINK = 11
_DEFAULTS = {
    "num_heads": 0,
    "kv_num_heads": 0,
    "scale": 0.0,
    "softcap": 0.0,
    "causal": 1,
    "local_window_size": -1,
    "smooth_softmax": 0,
    "do_rotary": 0,
    "rotary_interleaved": 0,
    "qk_norm_epsilon": 1e-6,
    "q_norm_epsilon": None,
    "k_norm_epsilon": None,
    "qk_output": 0,
    "k_quant_type": "NONE",
    "v_quant_type": "NONE",
    "kv_cache_bit_width": 0,
    "sliding_window_cache": 0,
}


@rewrites("com.microsoft::GroupQueryAttention", only_for=FLASH_ATTENTION)
def add_idle_sink(op: Builder, node: ir.Node) -> Outputs:
    """Ask for the smooth softmax, with a head sink so low that it takes no weight. The operator stays fused.

    WebGPU computes a smooth softmax with its plain shaders, and not with the flash shader, which is wrong on some
    adapters. The plain shaders hold all the scores in memory.
    """
    given: list[ir.Value | None] = inputs(node, max(len(node.inputs), _HEAD_SINK + 1))
    dtype, count = need_dtype(given[0]), options(node, **_DEFAULTS).num_heads
    given[_HEAD_SINK] = given[_HEAD_SINK] or op.const([dtype.min] * count, dtype)
    return op.like(node, given, smooth_softmax=1)


@rewrites("com.microsoft::GroupQueryAttention", opset=23)
def unfuse_group_query_attention(op: Builder, node: ir.Node) -> Outputs:
    """Write it as an update of the cache, then MatMul, Softmax and MatMul, with its masks built in the graph.

    The cache keeps its layout, whether it grows with each step or has a fixed capacity, but each step now copies it.
    """
    query, key, value, past_key, past_value, last, total, cos, sin, position_ids, *rest = inputs(node, 17)
    attention_bias, sink, _, _, query_norm, key_norm, chunk_lengths = rest
    given = options(node, **_DEFAULTS)
    if (given.k_quant_type, given.v_quant_type) != ("NONE", "NONE"):
        raise Unsupported("its cache is quantized")
    if given.sliding_window_cache or chunk_lengths is not None:
        raise Unsupported("onnxfix does not know the cache layout of sliding_window_cache and query_seqlens")

    query, key, value = _as_heads(op, given, query, key, value)
    if query_norm is not None:
        query = op.RMSNormalization(query, query_norm, epsilon=given.q_norm_epsilon or given.qk_norm_epsilon)
        key = op.RMSNormalization(key, key_norm, epsilon=given.k_norm_epsilon or given.qk_norm_epsilon)

    last, new = attention_heads.per_batch(op, last), size(op, query, 2)
    total = _length_on_host(Term(op, total), most=new + (0 if past_key is None else size(op, past_key, 2)))
    # The first prompt starts at 0 and may be padded on the right; any later step ends at `last`.
    is_first = op.Equal(total, new)
    start = op.Where(is_first, 0, op.Sub(op.Add(last, 1), new))
    queries = attention_heads.query_positions(op, query, start)
    if given.do_rotary:
        positions = op.Squeeze(queries, [1, 3])
        if position_ids is not None:  # for the first prompt, the kernel reads only the first position
            first = op.Gather(op.Reshape(position_ids, [-1]), op.const(0))
            positions = op.Where(is_first, op.Add(positions, first), position_ids)
        query, key = (_rotated(op, given, x, cos, sin, positions) for x in (query, key))
    present_key, present_value = _updated_caches(op, (past_key, past_value), (key, value), op.Add(start, new), total)

    key, value = (op.Slice(cache, [0], [total], [2]) for cache in (present_key, present_value))
    logits = plus(
        op,
        attention_heads.capped(op, attention_heads.scores(op, query, key, given.scale or None), given.softcap),
        attention_bias,
    )
    masked = _masked_keys(op, given, queries, op.Range(0, total, 1), last)
    weights = _softmax(op, given, op.Add(logits, attention_heads.additive_mask(op, masked, -math.inf, query)), sink)
    if given.local_window_size >= 0:  # a padding token's window can hold no key at all
        weights = op.Where(masked, 0.0, weights)
    attended = Term(op, weights).MatMul(attention_heads.for_each_head(op, value, query))
    width = given.num_heads * size(op, query, 3)  # a cache often declares no head size
    y = attended.Transpose(perm=attention_heads.SWAP_HEADS_AND_SEQUENCE).regrouped(2, [width]).value
    return y, present_key, present_value, {1: op.Where(masked, 0.0, logits), 2: weights}.get(given.qk_output)


def _length_on_host(length: Term, most: Size) -> ir.Value:
    """`length` as an int64 scalar that stays in host memory.

    Arithmetic on a model input would be placed on the device. Range and Slice read their operands on the host, so the
    length is taken from the shape of their result. `most` is an upper bound of the length.
    """
    op, is_input = length.op, length.value.is_graph_input()
    if is_input and rank(length.value) == 0:
        length = length.like(0).Range(length, 1).shape
    elif is_input and rank(length.value) == 1:
        length = count_to(op, most).Slice(length.like([0]), length).shape
    return length.to(ir.DataType.INT64).Reshape(np.zeros(0, np.int64)).value


def _as_heads(
    op: Builder, given: SimpleNamespace, query: ir.Value, key: ir.Value | None, value: ir.Value | None
) -> list[ir.Value]:
    counts = [given.num_heads, given.kv_num_heads, given.kv_num_heads]
    if key is None and value is None:
        return list(
            op.emit("Split", [attention_heads.split_heads(op, query, sum(counts)), counts], {"axis": 1}, outputs=3)
        )
    if key is None or value is None:
        raise Unsupported("it has only one of key and value")
    return [attention_heads.split_heads(op, x, count) for x, count in zip((query, key, value), counts, strict=True)]


def _rotated(
    op: Builder, given: SimpleNamespace, x: ir.Value, cos: ir.Value, sin: ir.Value, positions: ir.Value
) -> ir.Value:
    if not same_size(dim(x, 2), dim(positions, 1)):  # a layer that reads another's cache has no new keys
        positions = Term(op, positions).part(0, size(op, x, 2)).value
    width = 2 * need_dim(cos, 1, "cos_cache")
    return op.RotaryEmbedding(x, cos, sin, positions, interleaved=given.rotary_interleaved, rotary_embedding_dim=width)


def _updated_caches(
    op: Builder,
    pasts: tuple[ir.Value | None, ir.Value | None],
    new_rows: tuple[ir.Value, ir.Value],
    end: ir.Value,
    total: ir.Value,
) -> list[ir.Value]:
    """The present key and value caches.

    Each batch entry holds its past rows, then the new rows up to `end`, then zeros up to the capacity.
    """
    if pasts[0] is None:
        return list(new_rows)
    capacity = size(op, pasts[0], 2)
    slots = op.Unsqueeze(op.Range(0, op.Max(capacity, total), 1), [1])
    kept, is_filled = op.Sub(end, size(op, new_rows[0], 2)), op.Less(slots, end)
    sources = op.Where(op.Less(slots, kept), slots, op.Where(is_filled, op.Add(op.Sub(slots, kept), capacity), 0))
    sources = op.Expand(sources, [1, size(op, new_rows[0], 1), 1, size(op, new_rows[0], 3)])
    rows = [
        op.GatherElements(attention_heads.append_to_cache(op, past, new), sources, axis=2)
        for past, new in zip(pasts, new_rows, strict=True)
    ]
    return [op.Where(is_filled, cache, 0.0) for cache in rows]


def _masked_keys(op: Builder, given: SimpleNamespace, queries: ir.Value, keys: ir.Value, last: ir.Value) -> ir.Value:
    masked = op.Greater(keys, op.Min(queries, last) if given.causal else last)
    if given.local_window_size >= 0:
        masked = op.Or(masked, op.LessOrEqual(keys, op.Sub(queries, given.local_window_size)))
    return masked


def _softmax(op: Builder, given: SimpleNamespace, logits: ir.Value, sink: ir.Value | None) -> ir.Value:
    """A sink is one more score for each head, which takes its share of the weight and has no value."""
    if sink is None and given.smooth_softmax != 1:
        return op.Softmax(logits, axis=-1)
    score = op.const(0, need_dtype(logits)) if sink is None else op.Reshape(sink, [-1, 1, 1])
    column = op.Expand(score, [*(size(op, logits, axis) for axis in range(3)), 1])
    return Term(op, logits).Concat(column, axis=-1).Softmax(axis=-1).part(0, -1).value
