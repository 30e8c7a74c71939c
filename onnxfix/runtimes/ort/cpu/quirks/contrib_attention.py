"""The CPU provider's quirks in the attention operators of the com.microsoft domain."""

import numpy as np

from onnxfix.graph import attribute, rank
from onnxfix.legality.conditions.operands import fixed, has_input, is_broadcast
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.contrib_attention import (
    ATTENTION,
    ATTENTION_BIAS,
    GROUP_QUERY,
    MULTI_HEAD,
    is_causal_across_lengths,
)
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        ATTENTION,
        "Attention without a bias crashes the process",
        Effect.FAILS,
        releases("cpu", last="1.31"),
        lambda node: not has_input(node, 2),
        example=Example(
            13, "(float[1, 3, 8] x) => (y) <float[8, 24] w> { y = com.microsoft.Attention<num_heads = 2>(x, w) }"
        ),
    ),
    Quirk(
        ATTENTION,
        "the CPU's Attention has no rotary embedding",
        Effect.FAILS,
        releases("cpu"),
        lambda node: attribute(node, "do_rotary"),
        "Rotary embedding is not supported in Attention CPU kernel",
        example=Example(
            13,
            "(float[1, 3, 64] x) => (y) <float[64, 192] w, float[192] b>"
            " { y = com.microsoft.Attention<num_heads = 1, do_rotary = 1>(x, w, b) }",
        ),
    ),
    Quirk(
        ATTENTION,
        "the CPU's Attention takes no 4-D mask",
        Effect.FAILS,
        releases("cpu"),
        lambda node: has_input(node, 3) and rank(node.inputs[3]) == 4,
        "4D mask in attention cpu kernel is not supported",
        example=Example(
            13,
            "(float[1, 3, 8] x, int32[1, 1, 3, 3] mask) => (y) <float[8, 24] w, float[24] b>"
            " { y = com.microsoft.Attention<num_heads = 2>(x, w, b, mask) }",
            mask=[1, 1, 0],
        ),
    ),
    Quirk(
        f"{ATTENTION} {MULTI_HEAD}",
        "the CPU does not broadcast attention_bias over the batch",
        Effect.WRONG,
        releases("cpu", last="1.19"),
        lambda node: is_broadcast(fixed(node, ATTENTION_BIAS, 0), fixed(node, 0, 0)),
        example=Example(
            13,
            "(float[2, 3, 8] x, float[1, 2, 3, 3] bias) => (y)"
            ' { y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, "", "", bias) }',
        ),
    ),
    Quirk(
        MULTI_HEAD,
        "the CPU's MultiHeadAttention takes no packed inputs",
        Effect.FAILS,
        releases("cpu"),
        lambda node: not has_input(node, 2),
        "not implemented for CPU",
        example=Example(
            13, "(float[1, 3, 2, 3, 8] qkv) => (y) { y = com.microsoft.MultiHeadAttention<num_heads = 2>(qkv) }"
        ),
    ),
    Quirk(
        MULTI_HEAD,
        "the causal mask of cross attention differs from later releases'",
        Effect.WRONG,
        releases("cpu", last="1.20"),
        is_causal_across_lengths,
        example=Example(
            13,
            "(float[1, 2, 8] q, float[1, 4, 8] k) => (y)"
            " { y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, k) }",
        ),
    ),
    Quirk(
        GROUP_QUERY,
        "the CPU's GroupQueryAttention does not normalize queries and keys",
        Effect.FAILS,
        releases("cpu"),
        lambda node: has_input(node, 14),
        example=Example(
            13,
            "(float16[1, 4, 32] q, float16[1, 4, 16] k, float16[1, 1, 4, 16] past, float16[16] norm) => (y)"
            " { y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>"
            '(q, k, k, past, past, last, total, "", "", "", "", "", "", "", norm, norm) }',
            last=np.array([3], np.int32),
            total=np.int32(4),
        ),
    ),
]
