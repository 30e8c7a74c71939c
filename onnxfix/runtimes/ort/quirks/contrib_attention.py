"""Quirks that several providers have in the attention operators of the com.microsoft domain.

These operators have no standard. Where releases disagree, the newest one is taken to be right.
"""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank
from onnxfix.legality.conditions.dynamic_sizes import length, unequal_lengths
from onnxfix.legality.conditions.operands import fixed, has_input, is_broadcast, operand
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Quirk
from onnxfix.runtimes.ort.releases import ORT, releases

ATTENTION, MULTI_HEAD = "com.microsoft::Attention", "com.microsoft::MultiHeadAttention"
GROUP_QUERY, ROTARY = "com.microsoft::GroupQueryAttention", "com.microsoft::RotaryEmbedding"
ATTENTION_BIAS = 5  # the position of this input


def is_causal_across_lengths(attention: ir.Node) -> bool | Avoid:
    query, key = attention.inputs[0], operand(attention, 1)
    if not attribute(attention, "unidirectional") or key is None or key is query:
        return False
    return unequal_lengths(length(query, 1), length(key, 2 if rank(key) == 4 else 1))


def _masks_other_length(attention: ir.Node) -> bool:
    if not (has_input(attention, 1) and has_input(attention, 4)):
        return False
    queries, keys = (dims(value) or () for value in attention.inputs[:2])
    lengths = {*queries[1:2], *keys[-2:-1]}
    return len(keys) in (3, 4) and len(lengths) == 2 and None not in lengths


QUIRKS = [
    Quirk(
        f"{ATTENTION} {MULTI_HEAD}",
        "the kernel does not broadcast attention_bias over the heads",
        Effect.WRONG,
        releases(last="1.19") | releases("cpu", last="1.20"),
        lambda node: is_broadcast(fixed(node, ATTENTION_BIAS, 1), attribute(node, "num_heads")),
        "dimension 1 should be same as number of heads",
        example=Example(
            13,
            "(float[2, 3, 8] x, float[2, 1, 3, 3] bias) => (y)"
            ' { y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, "", "", bias) }',
        ),
    ),
    Quirk(
        GROUP_QUERY,
        "GroupQueryAttention's local window is one key wider than in later releases",
        Effect.WRONG,
        releases(last="1.23"),
        lambda node: attribute(node, "local_window_size", -1) >= 0,
        example=Example(
            13,
            "(float16[1, 4, 32] q, float16[1, 4, 16] k, float16[1, 1, 4, 16] past) => (y)"
            " { y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1,"
            " local_window_size = 2>"
            "(q, k, k, past, past, last, total) }",
            last=np.array([3], np.int32),
            total=np.int32(4),
        ),
    ),
    Quirk(
        GROUP_QUERY,
        "GroupQueryAttention ignores its cache when it gets several tokens, as in the second turn of a chat",
        Effect.WRONG,
        releases(last="1.19"),
        lambda node: has_input(node, 3) and fixed(node, 3, 2) != 0 and fixed(node, 0, 1) != 1,
        example=Example(
            13,
            "(float[1, 2, 32] q, float[1, 2, 16] k, float[1, 1, 2, 16] past) => (y) { y, keys, values ="
            " com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(q, k, k, past, past, last, total) }",
            last=np.array([3], np.int32),
            total=np.int32(4),
        ),
    ),
    Quirk(
        GROUP_QUERY,
        "GroupQueryAttention needs a new key for each query",
        Effect.FAILS,
        releases(last="1.26"),
        lambda node: fixed(node, 1, 1) == 0,
        "Input 'query' and 'key' shall have same dim 1",
        example=Example(
            13,
            "(float16[1, 4, 32] q, float16[1, 0, 16] k, float16[1, 1, 4, 16] past) => (y)"
            " { y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>"
            "(q, k, k, past, past, last, total) }",
            last=np.array([3], np.int32),
            total=np.int32(4),
        ),
    ),
    Quirk(
        ROTARY,
        "RotaryEmbedding takes only 3-D input",
        Effect.FAILS,
        releases(last="1.16"),
        lambda node: rank(node.inputs[0]) == 4,
        "Input 'x' is expected to have 3 dimensions",
        example=Example(
            13,
            "(float[1, 2, 3, 8] x, int64[1, 3] at) => (y) <float[4, 4] cos, float[4, 4] sin>"
            " { y = com.microsoft.RotaryEmbedding(x, at, cos, sin) }",
        ),
    ),
    Quirk(
        ROTARY,
        "RotaryEmbedding needs num_heads with rotary_embedding_dim",
        Effect.FAILS,
        ORT,
        lambda node: attribute(node, "rotary_embedding_dim") and not attribute(node, "num_heads"),
        "num_heads must be provided if rotary_embedding_dim is specified",
        example=Example(
            13,
            "(float[1, 2, 3, 8] x, int64[1, 3] at) => (y) <float[4, 2] cos, float[4, 2] sin>"
            " { y = com.microsoft.RotaryEmbedding<rotary_embedding_dim = 4>(x, at, cos, sin) }",
        ),
    ),
    Quirk(
        "com.microsoft::MultiHeadAttention",
        "MultiHeadAttention reads its mask as if there were as many keys as queries",
        Effect.WRONG,
        releases(last="1.20"),
        _masks_other_length,
        example=Example(
            17,
            "(float[2, 3, 4] q, float[2, 2, 4] k, float[2, 2, 4] v, int32[2, 2] mask) => (y)"
            ' { y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v, "", mask) }',
            mask=[1, 0],
        ),
    ),
]
