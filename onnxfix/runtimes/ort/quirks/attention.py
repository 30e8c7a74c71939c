"""Quirks that several providers have in the standard Attention and RotaryEmbedding.

ONNX corrected Attention without a new opset, and the kernels followed in 1.27 and 1.28. The ranges are measured on the
CPU, and CUDA is assumed to have changed in the same releases.
"""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, rank, wants
from onnxfix.graph.folded import folded_constant
from onnxfix.legality.conditions.dynamic_sizes import length, may_be_one, unequal_lengths
from onnxfix.legality.conditions.operands import differ, fixed, has_input, is_broadcast
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Quirk
from onnxfix.runtimes.ort.releases import ORT, releases

QUERY, KEY, MASK, PAST_KEY, LENGTHS = 0, 1, 3, 4, 6  # the positions of the inputs
_POSITION_IDS = 3
_SEQUENCE = -2  # in the 3-D layout as in the 4-D one


def _heads(node: ir.Node, position: int) -> int | None:
    return attribute(node, "kv_num_heads" if position else "q_num_heads") or fixed(node, position, -3)


def shares_heads(node: ir.Node) -> bool:
    return differ(_heads(node, QUERY), _heads(node, KEY))


def _broadcasts_mask(node: ir.Node) -> bool:
    """Whether the mask lacks a row for each query or a column for each key."""
    if not has_input(node, MASK):
        return False
    new = fixed(node, KEY, _SEQUENCE)
    past = fixed(node, PAST_KEY, _SEQUENCE) if has_input(node, PAST_KEY) else 0
    keys, columns = None if new is None or past is None else past + new, fixed(node, MASK, -1)
    lacks_rows = is_broadcast(fixed(node, MASK, -2), fixed(node, QUERY, _SEQUENCE))
    return rank(node.inputs[MASK]) in (0, 1) or lacks_rows or is_broadcast(columns, keys) or differ(columns, keys)


def _may_hide_every_key(node: ir.Node) -> bool:
    if has_input(node, LENGTHS) or not has_input(node, MASK):
        return has_input(node, LENGTHS)
    if (mask := folded_constant(node.inputs[MASK])) is None:
        return True
    visible = np.atleast_1d(mask if mask.dtype == bool else mask > -np.inf)
    return not (visible[..., :1] if attribute(node, "is_causal") else visible).any(axis=-1).all()


def is_causal_across(node: ir.Node) -> bool | Avoid:
    """Whether the Attention is causal although there can be more or fewer new keys than queries."""
    query, key = node.inputs[QUERY], node.inputs[KEY]
    if not attribute(node, "is_causal") or key is query:
        return False
    return unequal_lengths(length(query, _SEQUENCE), length(key, _SEQUENCE))


def _is_causal_for_one_query(node: ir.Node) -> bool | Avoid:
    verdict = may_be_one(length(node.inputs[QUERY], _SEQUENCE)) and is_causal_across(node)
    return Avoid("a single query with several new keys") if isinstance(verdict, Avoid) else verdict


def scores_mode(node: ir.Node) -> int | None:
    return int(attribute(node, "qk_matmul_output_mode", 0)) if wants(node, 3) else None


def _has_more_tokens_than_rows(node: ir.Node) -> bool:
    rows = fixed(node, 1, 0) if has_input(node, _POSITION_IDS) else None
    return rows is not None and rows < (fixed(node, 0, _SEQUENCE) or 0)


QUIRKS = [
    Quirk(
        "Attention",
        "Attention's kernel does not broadcast or pad its mask along the queries and keys",
        Effect.FAILS,
        ORT,
        _broadcasts_mask,
        "inconsistent q_sequence_length (between attn_mask and Q)",
        example=Example(
            23, "(float[1, 2, 3, 8] q, float[1, 2, 3, 8] k, float[1, 3] mask) => (y) { y = Attention(q, k, k, mask) }"
        ),
    ),
    Quirk(
        "Attention",
        "Attention's kernel expects a mask for each key head, not for each query head",
        Effect.FAILS,
        releases(last="1.24"),
        lambda node: shares_heads(node) and fixed(node, MASK, -3) not in (None, 1),
        "is not compatible with kv_num_heads",
        example=Example(
            23,
            "(float[1, 4, 3, 8] q, float[1, 2, 3, 8] k, float[1, 4, 3, 3] mask) => (y)"
            " { y = Attention(q, k, k, mask) }",
        ),
    ),
    Quirk(
        "Attention",
        "Attention's kernel takes past_key only together with present_key",
        Effect.FAILS,
        ORT,
        lambda node: has_input(node, PAST_KEY) and not any(output.name for output in node.outputs[1:2]),
        "The implementation does not support past_key provided and present_key being null",
        example=Example(
            23,
            "(float16[1, 2, 3, 8] q, float16[1, 2, 3, 8] k, float16[1, 2, 2, 8] past) => (y)"
            ' { y = Attention(q, k, k, "", past, past) }',
        ),
    ),
    Quirk(
        "Attention",
        "Attention's kernel gives present_key only together with past_key",
        Effect.FAILS,
        releases(last="1.23"),
        lambda node: not has_input(node, PAST_KEY) and any(output.name for output in node.outputs[1:3]),
        "The implementation only supports past_key and present_key both null or both not null",
        example=Example(
            23,
            "(float[1, 2, 3, 8] q, float[1, 2, 3, 8] k) => (y, keys, values) { y, keys, values = Attention(q, k, k) }",
        ),
    ),
    Quirk(
        "Attention",
        "Attention does not give zeros for a query whose keys are all masked",
        Effect.WRONG,
        releases(first="1.23", last="1.27"),
        _may_hide_every_key,
        example=Example(
            23,
            "(float[1, 2, 3, 8] q, float[1, 2, 3, 8] k, bool[3, 3] mask) => (y) { y = Attention(q, k, k, mask) }",
            mask=[0, 0, 0, 1, 1],
        ),
    ),
    Quirk(
        "Attention",
        "Attention applies its soft cap after the mask, not before",
        Effect.WRONG,
        releases(first="1.23", last="1.26"),
        lambda node: (
            scores_mode(node) == 1
            or (attribute(node, "softcap") and (has_input(node, MASK) or attribute(node, "is_causal")))
        ),
        example=Example(
            23,
            "(float[1, 2, 3, 8] q, float[1, 2, 3, 8] k) => (y)"
            " { y = Attention<is_causal = 1, softcap = 2.0>(q, k, k) }",
        ),
    ),
    Quirk(
        "Attention",
        "Attention ignores is_causal for a single query",
        Effect.WRONG,
        releases(first="1.23", last="1.27"),
        _is_causal_for_one_query,
        example=Example(
            23, "(float[1, 2, 1, 8] q, float[1, 2, 3, 8] k) => (y) { y = Attention<is_causal = 1>(q, k, k) }"
        ),
    ),
    Quirk(
        "Attention",
        "Attention's causal mask assumes as many new keys as queries after a cache",
        Effect.WRONG,
        releases(first="1.23"),
        lambda node: has_input(node, PAST_KEY) and _is_causal_for_one_query(node),
        example=Example(
            23,
            "(float[1, 2, 1, 8] q, float[1, 2, 3, 8] k, float[1, 2, 2, 8] past) => (y, keys, values)"
            ' { y, keys, values = Attention<is_causal = 1>(q, k, k, "", past, past) }',
        ),
    ),
    Quirk(
        "RotaryEmbedding",
        "RotaryEmbedding needs num_heads with rotary_embedding_dim, even for 4-D input",
        Effect.FAILS,
        releases(last="1.23"),
        lambda node: attribute(node, "rotary_embedding_dim") and not attribute(node, "num_heads"),
        "num_heads must be provided if rotary_embedding_dim is specified",
        example=Example(
            23,
            "(float[1, 2, 3, 8] x, float[1, 3, 2] cos, float[1, 3, 2] sin) => (y)"
            " { y = RotaryEmbedding<rotary_embedding_dim = 4>(x, cos, sin) }",
        ),
    ),
    Quirk(
        "RotaryEmbedding",
        "RotaryEmbedding's kernel does not broadcast its angles over the batch",
        Effect.FAILS,
        ORT,
        lambda node: is_broadcast(fixed(node, 1, -3), fixed(node, 0, 0)),
        "Inputs 'cos_cache' and 'sin_cache' are expected to have the same shape as input 'x'",
        example=Example(
            23,
            "(float[2, 2, 3, 8] x, float[1, 3, 4] cos, float[1, 3, 4] sin) => (y) { y = RotaryEmbedding(x, cos, sin) }",
        ),
    ),
    Quirk(
        "RotaryEmbedding",
        "RotaryEmbedding's kernel takes no more tokens than its table has rows",
        Effect.FAILS,
        ORT,
        _has_more_tokens_than_rows,
        "Updating cos_cache and sin_cache in RotaryEmbedding is not currently supported",
        example=Example(
            23,
            "(float[1, 2, 3, 8] x, int64[1, 3] at) => (y) <float[2, 4] cos, float[2, 4] sin>"
            " { y = RotaryEmbedding(x, cos, sin, at) }",
            at=[0, 1, 1],
        ),
    ),
]
