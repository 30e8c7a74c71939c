"""Quirks of ONNX Runtime's own attention operators. Where releases disagree, the newest one defines the operator."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, rank
from onnxfix.legality.conditions.dynamic_sizes import length, unequal_lengths
from onnxfix.legality.conditions.operands import fixed, has_input, is_broadcast, operand
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Quirk
from onnxfix.runtimes.ort.releases import ORT, releases

ATTENTION, MULTI_HEAD = "com.microsoft::Attention", "com.microsoft::MultiHeadAttention"
GROUP_QUERY, ROTARY = "com.microsoft::GroupQueryAttention", "com.microsoft::RotaryEmbedding"
ATTENTION_BIAS = 5


def is_causal_across_lengths(attention: ir.Node) -> bool | Avoid:
    query, key = attention.inputs[0], operand(attention, 1)
    if not attribute(attention, "unidirectional") or key is None or key is query:
        return False
    return unequal_lengths(length(query, 1), length(key, 2 if rank(key) == 4 else 1))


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
]
