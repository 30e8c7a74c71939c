"""The CUDA provider's quirks in the attention operators of the com.microsoft domain."""

import math

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, rank, same_size, type_name, wants
from onnxfix.legality.conditions.dynamic_sizes import length
from onnxfix.legality.conditions.operands import fixed, has_input, operand
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Basis, Quirk
from onnxfix.runtimes.ort.cuda.quirks import MOST_ROWS
from onnxfix.runtimes.ort.quirks.contrib_attention import (
    ATTENTION_BIAS,
    GROUP_QUERY,
    MULTI_HEAD,
    is_causal_across_lengths,
)
from onnxfix.runtimes.ort.releases import releases

_POSITION_IDS, _GROUP_QUERY_BIAS, _HEAD_SINK = 9, 10, 11
_PADDING_MASK, _PAST_KEY = 4, 6
_LONG_IN_FLOAT32 = 256  # from this many tokens on, float32 uses the memory-efficient kernel
_MOST_THREADS = 1024  # in a CUDA thread block


def _is_smoothed(node: ir.Node) -> bool:
    return has_input(node, _HEAD_SINK) or attribute(node, "smooth_softmax") == 1


def _misaligns_bias(node: ir.Node) -> bool | Avoid:
    """ONNX Runtime picks the memory-efficient kernel by the number of queries, though it needs aligned bias rows."""
    queries, keys = fixed(node, 0, 1), fixed(node, ATTENTION_BIAS, -1)
    is_float = type_name(node.inputs[0]) == "float"
    row, tile = (4, 16) if is_float else (8, 8)
    if not has_input(node, ATTENTION_BIAS) or has_input(node, _PADDING_MASK) or (queries or 0) % tile:
        return False
    if (fixed(node, 0, 2) or 0) % (8 * attribute(node, "num_heads")):
        return False
    if keys is None:
        return not _has_as_many_keys_as_queries(node) and Avoid(
            f"a multiple of {tile} queries, unless the keys are a multiple of {row}"
        )
    return bool(keys % row) and (not is_float or queries is None or max(queries, keys) >= _LONG_IN_FLOAT32)


def _has_as_many_keys_as_queries(node: ir.Node) -> bool:
    query, key = node.inputs[0], operand(node, 1)
    keys = length(key, 2 if rank(key) == 4 else 1)
    return not has_input(node, _PAST_KEY) and (key in (None, query) or same_size(length(query, 1), keys))


def _splits_wide_unequal_heads(node: ir.Node) -> bool:
    """A thread moves up to four elements, if that divides both head sizes."""
    queries, _, values = attribute(node, "qkv_hidden_sizes") or (0, 0, 0)
    heads = attribute(node, "num_heads") or 1
    return bool(queries != values and queries > _MOST_THREADS * math.gcd(4, queries // heads, values // heads))


def _is_causal_across(node: ir.Node) -> bool | Avoid:
    return has_input(node, 2) and is_causal_across_lengths(node)


QUIRKS = [
    Quirk(
        MULTI_HEAD,
        "CUDA's MultiHeadAttention uses no fast kernel for keys that come as heads, unless it has a bias",
        Effect.HINT,
        releases("cuda", last="1.18"),
        lambda node: has_input(node, 1) and rank(node.inputs[1]) == 4 and not has_input(node, 3),
        example=Example(
            13,
            "(float16[1, 8, 16] q, float16[1, 2, 8, 8] k) => (y)"
            " { y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, k) }",
        ),
        basis=Basis.SOURCE,
    ),
    Quirk(
        MULTI_HEAD,
        "CUDA's MultiHeadAttention refuses an attention_bias whose rows are no multiple of 16 bytes",
        Effect.FAILS,
        releases("cuda"),
        _misaligns_bias,
        "Attention::check_supported(p) was false",
        example=Example(
            13,
            "(float16[1, 8, 16] q, float16[1, 5, 16] k, float16[1, 2, 8, 5] bias) => (y) <float16[48] b>"
            ' { y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, k, b, "", bias) }',
        ),
    ),
    Quirk(
        MULTI_HEAD,
        "CUDA's MultiHeadAttention has no causal mask",
        Effect.FAILS,
        releases("cuda", last="1.18"),
        lambda node: attribute(node, "unidirectional"),
        "Unidirectional MHA does not support CUDA kernel",
        example=Example(
            13,
            "(float[1, 4, 8] q, float[1, 4, 8] k) => (y)"
            " { y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, k) }",
        ),
    ),
    Quirk(
        MULTI_HEAD,
        "CUDA's MultiHeadAttention takes packed inputs only in its fused float16 kernels",
        Effect.FAILS,
        releases("cuda", last="1.18"),
        lambda node: not has_input(node, 2) and type_name(node.inputs[0]) == "float",
        "format is not implemented for current GPU",
        example=Example(
            13, "(float[1, 3, 2, 3, 8] qkv) => (y) { y = com.microsoft.MultiHeadAttention<num_heads = 2>(qkv) }"
        ),
    ),
    Quirk(
        "com.microsoft::MultiHeadAttention",
        "CUDA's MultiHeadAttention takes a batch of at most 65,535",
        Effect.FAILS,
        releases("cuda"),
        lambda node: (fixed(node, 0, 0) or 0) > MOST_ROWS,
        "invalid configuration argument",
        example=Example(
            17, "(float[70000, 2, 8] x) => (y) { y = com.microsoft.MultiHeadAttention<num_heads = 1>(x, x, x) }"
        ),
    ),
    Quirk(
        "com.microsoft::MultiHeadAttention",
        "CUDA's MultiHeadAttention aligns the causal mask with the last key, and the CPU's with the first",
        Effect.WRONG,
        releases("cuda", first="1.19"),
        _is_causal_across,
        example=Example(
            17,
            """(float[2, 3, 16] q, float[2, 5, 16] k, float[2, 5, 16] v) => (y) {
            y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v) }""",
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        GROUP_QUERY,
        "CUDA's GroupQueryAttention takes no position_ids",
        Effect.FAILS,
        releases("cuda", first="1.23", last="1.23"),
        lambda node: has_input(node, _POSITION_IDS),
        "position_ids and attention_bias are not supported in GroupQueryAttention cuda kernel",
        example=Example(
            13,
            "(float16[1, 4, 32] q, float16[1, 4, 16] k, float16[1, 1, 4, 16] past, int64[1, 4] positions) => (y)"
            " { y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>"
            '(q, k, k, past, past, last, total, "", "", positions) }',
            last=np.array([3], np.int32),
            total=np.int32(4),
        ),
    ),
    Quirk(
        GROUP_QUERY,
        "CUDA's GroupQueryAttention takes no attention_bias",
        Effect.FAILS,
        releases("cuda", first="1.23", last="1.28"),
        lambda node: has_input(node, _GROUP_QUERY_BIAS),
        "attention_bias is not supported in GroupQueryAttention cuda kernel",
        example=Example(
            13,
            "(float16[1, 4, 32] q, float16[1, 4, 16] k, float16[1, 1, 4, 16] past, float16[1, 2, 4, 4] bias) => (y)"
            " { y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>"
            '(q, k, k, past, past, last, total, "", "", "", bias) }',
            last=np.array([3], np.int32),
            total=np.int32(4),
        ),
    ),
    Quirk(
        GROUP_QUERY,
        "CUDA's GroupQueryAttention takes no attention_bias together with a head sink",
        Effect.FAILS,
        releases("cuda", first="1.29"),
        lambda node: has_input(node, _GROUP_QUERY_BIAS) and _is_smoothed(node),
        "attention_bias with smooth softmax or head_sink is not implemented",
        example=Example(
            13,
            "(float16[1, 4, 32] q, float16[1, 4, 16] k, float16[1, 1, 4, 16] past, float16[1, 2, 4, 4] bias,"
            " float16[2] sink)"
            " => (y)"
            " { y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>"
            '(q, k, k, past, past, last, total, "", "", "", bias, sink) }',
            last=np.array([3], np.int32),
            total=np.int32(4),
        ),
    ),
    Quirk(
        GROUP_QUERY,
        "CUDA's GroupQueryAttention does not return its scores",
        Effect.FAILS,
        releases("cuda"),
        lambda node: wants(node, 3),
        "output_qk optional output is not supported",
        example=Example(
            13,
            "(float16[1, 4, 32] q, float16[1, 4, 16] k, float16[1, 1, 4, 16] past) => (y, scores)"
            " { y, keys, values, scores = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1,"
            " qk_output = 1>"
            "(q, k, k, past, past, last, total) }",
            last=np.array([3], np.int32),
            total=np.int32(4),
        ),
    ),
    Quirk(
        GROUP_QUERY,
        "CUDA's GroupQueryAttention ignores position_ids and attention_bias",
        Effect.WRONG,
        releases("cuda", last="1.22"),
        lambda node: has_input(node, _POSITION_IDS) or has_input(node, _GROUP_QUERY_BIAS),
        example=Example(
            13,
            "(float16[1, 4, 32] q, float16[1, 4, 16] k, float16[1, 1, 4, 16] past, float16[1, 2, 4, 4] bias) => (y)"
            " { y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>"
            '(q, k, k, past, past, last, total, "", "", "", bias) }',
            last=np.array([3], np.int32),
            total=np.int32(4),
        ),
        basis=Basis.SOURCE,
    ),
    Quirk(
        "com.microsoft::Attention",
        "CUDA's Attention takes values of another size than the queries only if those are narrow",
        Effect.FAILS,
        releases("cuda"),
        _splits_wide_unequal_heads,
        "AddBiasTranspose (format 1) not implemented for hidden_size > max_threads_per_block",
        example=Example(
            14,
            "(float[1, 2, 2] x) => (y) <float[2, 2051] w, float[2051] b>"
            " { y = com.microsoft.Attention<num_heads = 1, qkv_hidden_sizes = [1025, 1025, 1]>(x, w, b) }",
        ),
    ),
]
