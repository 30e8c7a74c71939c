"""Decomposes the standard Attention operator of opsets 23 to 25."""

import functools
import math
from collections.abc import Iterator
from types import SimpleNamespace

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, dim, inputs, need_dtype, need_rank, options, rank, same_size
from onnxfix.graph.terms import Term, front_axis, size
from onnxfix.passes.unfuse import attention_heads
from onnxfix.passes.unfuse.activations import plus
from onnxfix.rewrite import Unsupported, rewrites

_FIRST_OPSET_WITH_SHORT_MASKS = 24


@rewrites("Attention")
def decompose_attention(op: Builder, node: ir.Node) -> Outputs:
    """Write Attention as MatMul, Softmax and MatMul, with its masks built in the graph.

    It follows the specification as corrected: the causal mask starts after the cache, the soft cap comes before the
    mask, and a query that may see no key gives zeros.
    """
    given = read_attention(op, node)
    query, key, value, mask, bias = given.query, given.key, given.value, given.mask, given.bias
    dtype = need_dtype(query)
    raw = attention_heads.scores(op, query, key, given.scale)
    capped = attention_heads.capped(op, raw, given.softcap)
    # A float16 mask often holds the lowest finite value, which overflows when a negative score is added.
    is_near_overflow = mask is not None and mask.dtype == dtype == ir.DataType.FLOAT16
    wide = ir.DataType.FLOAT if is_near_overflow else dtype
    biased = plus(op, op.cast(capped, wide), bias and op.cast(bias, wide))
    precision = wide if is_near_overflow else ir.DataType(given.softmax_precision or dtype)
    weights = op.cast(op.Softmax(op.cast(biased, precision), axis=-1), dtype)
    y = op.MatMul(weights, attention_heads.for_each_head(op, op.cast(value, dtype), query))
    if given.may_see_nothing:
        # Zero the output directly, since it is far smaller. The zeroed weights are computed only if they are returned.
        sees = _sees_a_key(op, bias)
        y, weights = op.Where(sees, y, 0.0), op.Where(sees, weights, 0.0)
    stages = dict(enumerate([raw, capped, op.cast(biased, dtype), weights]))
    return (
        attention_heads.merge_heads(op, y) if given.is_flat else y,
        key,
        value,
        stages.get(given.qk_matmul_output_mode),
    )


def read_attention(op: Builder, node: ir.Node) -> SimpleNamespace:
    """The attributes and operands of an Attention node, in one layout.

    Query, key and value are split into heads, and key and value include the cache. `bias` is one additive mask that
    combines the node's mask, causality, windows and padding.
    """
    query, key, value, mask, past_key, past_value, lengths = inputs(node, 7)
    given = options(
        node,
        q_num_heads=None,
        kv_num_heads=None,
        scale=None,
        softcap=0.0,
        is_causal=0,
        left_window_size=-1,
        right_window_size=-1,
        softmax_precision=None,
        qk_matmul_output_mode=0,
    )
    if (past_key is None) != (past_value is None) or (past_key is not None and lengths is not None):
        raise Unsupported("it needs both past_key and past_value, or neither, and no nonpad_kv_seqlen with them")
    given.is_flat = (rank(query) or rank(key) or need_rank(value)) == 3
    if given.is_flat:
        query = attention_heads.split_heads(op, query, given.q_num_heads)
        key, value = (attention_heads.split_heads(op, x, given.kv_num_heads) for x in (key, value))
    key, value = (
        attention_heads.append_to_cache(op, past_key, key),
        attention_heads.append_to_cache(op, past_value, value),
    )

    bias = (
        None if mask is None else _additive_mask(op, mask, key, may_be_short=op.opset >= _FIRST_OPSET_WITH_SHORT_MASKS)
    )
    if conditions := list(_masking_conditions(op, given, query, key, past_key, lengths)):
        bias = plus(op, attention_heads.additive_mask(op, functools.reduce(op.Or, conditions), -math.inf, query), bias)
    given.may_see_nothing = mask is not None or lengths is not None or given.left_window_size >= 0
    return SimpleNamespace(query=query, key=key, value=value, mask=mask, bias=bias, **vars(given))


def _additive_mask(op: Builder, mask: ir.Value, key: ir.Value, *, may_be_short: bool) -> ir.Value:
    dtype = need_dtype(key)
    if need_dtype(mask, "mask") == ir.DataType.BOOL:
        mask = op.Where(mask, op.const(0, dtype), op.const(-math.inf, dtype))
    mask = op.cast(mask, dtype)
    if not may_be_short or same_size(dim(mask, -1), dim(key, 2)):
        return mask
    missing = size(op, key, 2) - size(op, mask, -1)
    return op.Pad(mask, [*[0] * (2 * need_rank(mask, "mask") - 1), missing], -math.inf)


def _masking_conditions(
    op: Builder,
    given: SimpleNamespace,
    query: ir.Value,
    key: ir.Value,
    past_key: ir.Value | None,
    lengths: ir.Value | None,
) -> Iterator[ir.Value]:
    """One condition for each reason, other than the mask, that a query may not see a key."""
    keys = attention_heads.indices(op, key, 2)
    offset = None if past_key is None else size(op, past_key, 2)
    if lengths is not None:
        lengths = attention_heads.per_batch(op, lengths)
        offset = Term(op, lengths) - size(op, query, 2)
        yield op.GreaterOrEqual(keys, lengths)
    queries = attention_heads.query_positions(op, query, offset)
    if (ahead := 0 if given.is_causal else given.right_window_size) >= 0:
        yield op.Greater(keys, plus(op, queries, ahead or None))
    if given.left_window_size >= 0:
        yield op.Less(keys, op.Sub(queries, given.left_window_size))


def _sees_a_key(op: Builder, bias: ir.Value) -> ir.Value:
    visible = op.cast(op.Greater(bias, -math.inf), ir.DataType.FLOAT)
    return op.Greater(op.ReduceSum(visible, [front_axis(bias, -1)]), 0.0)
