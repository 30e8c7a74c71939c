"""Quirks of ONNX Runtime's own attention operators. Where releases disagree, the newest one defines the operator."""

import onnx_ir as ir

from onnxfix.graph import attribute, rank, wants
from onnxfix.targets.ort.quirks.operands import differ, fixed, has_input, is_broadcast
from onnxfix.targets.problems import ORT, Effect, runtimes
from onnxfix.targets.quirk import Quirk

_ATTENTION, _MULTI_HEAD = "com.microsoft::Attention", "com.microsoft::MultiHeadAttention"
_GROUP_QUERY, _ROTARY = "com.microsoft::GroupQueryAttention", "com.microsoft::RotaryEmbedding"
_ATTENTION_BIAS = 5
_POSITION_IDS, _GROUP_QUERY_BIAS, _HEAD_SINK = 9, 10, 11


def _is_smoothed(node: ir.Node) -> bool:
    return has_input(node, _HEAD_SINK) or attribute(node, "smooth_softmax") == 1


QUIRKS = [
    Quirk(
        _ATTENTION,
        "Attention without a bias crashes the process",
        Effect.FAILS,
        runtimes("cpu", last="1.31"),
        lambda node: not has_input(node, 2),
    ),
    Quirk(
        _ATTENTION,
        "the CPU's Attention has no rotary embedding",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: attribute(node, "do_rotary"),
        "Rotary embedding is not supported in Attention CPU kernel",
    ),
    Quirk(
        _ATTENTION,
        "the CPU's Attention takes no 4-D mask",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: has_input(node, 3) and rank(node.inputs[3]) == 4,
        "4D mask in attention cpu kernel is not supported",
    ),
    Quirk(
        f"{_ATTENTION} {_MULTI_HEAD}",
        "the CPU does not broadcast attention_bias over the batch",
        Effect.WRONG,
        runtimes("cpu", last="1.19"),
        lambda node: is_broadcast(fixed(node, _ATTENTION_BIAS, 0), fixed(node, 0, 0)),
    ),
    Quirk(
        f"{_ATTENTION} {_MULTI_HEAD}",
        "the kernel does not broadcast attention_bias over the heads",
        Effect.WRONG,
        runtimes(last="1.19") | runtimes("cpu", last="1.20"),
        lambda node: is_broadcast(fixed(node, _ATTENTION_BIAS, 1), attribute(node, "num_heads")),
        "dimension 1 should be same as number of heads",
    ),
    Quirk(
        _MULTI_HEAD,
        "the CPU's MultiHeadAttention takes no packed inputs",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: not has_input(node, 2),
        "not implemented for CPU",
    ),
    Quirk(
        _MULTI_HEAD,
        "CUDA's MultiHeadAttention has no causal mask",
        Effect.FAILS,
        runtimes("cuda", last="1.18"),
        lambda node: attribute(node, "unidirectional"),
        "Unidirectional MHA does not support CUDA kernel",
    ),
    Quirk(
        _MULTI_HEAD,
        "the causal mask of cross attention differs from later releases'",
        Effect.WRONG,
        runtimes("cpu", last="1.20"),
        lambda node: attribute(node, "unidirectional") and differ(fixed(node, 0, 1), fixed(node, 1, -2)),
    ),
    Quirk(
        _GROUP_QUERY,
        "GroupQueryAttention's local window is one key wider than in later releases",
        Effect.WRONG,
        runtimes(last="1.23"),
        lambda node: attribute(node, "local_window_size", -1) >= 0,
    ),
    Quirk(
        _GROUP_QUERY,
        "GroupQueryAttention needs a new key for each query",
        Effect.FAILS,
        runtimes(last="1.26"),
        lambda node: fixed(node, 1, 1) == 0,
        "Input 'query' and 'key' shall have same dim 1",
    ),
    Quirk(
        _GROUP_QUERY,
        "CUDA's GroupQueryAttention takes no position_ids",
        Effect.FAILS,
        runtimes("cuda", last="1.23"),
        lambda node: has_input(node, _POSITION_IDS),
        "position_ids and attention_bias are not supported in GroupQueryAttention cuda kernel",
    ),
    Quirk(
        _GROUP_QUERY,
        "CUDA's GroupQueryAttention takes no attention_bias",
        Effect.FAILS,
        runtimes("cuda", last="1.28"),
        lambda node: has_input(node, _GROUP_QUERY_BIAS),
        "attention_bias is not supported in GroupQueryAttention cuda kernel",
    ),
    Quirk(
        _GROUP_QUERY,
        "CUDA's GroupQueryAttention takes no attention_bias together with a head sink",
        Effect.FAILS,
        runtimes("cuda", first="1.29"),
        lambda node: has_input(node, _GROUP_QUERY_BIAS) and _is_smoothed(node),
        "attention_bias with smooth softmax or head_sink is not implemented",
    ),
    Quirk(
        _GROUP_QUERY,
        "CUDA's GroupQueryAttention does not return its scores",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: wants(node, 3),
        "output_qk optional output is not supported",
    ),
    Quirk(
        _GROUP_QUERY,
        "the CPU's GroupQueryAttention does not normalize queries and keys",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: has_input(node, 14),
    ),
    Quirk(
        _ROTARY,
        "RotaryEmbedding takes only 3-D input",
        Effect.FAILS,
        runtimes(last="1.16"),
        lambda node: rank(node.inputs[0]) == 4,
        "Input 'x' is expected to have 3 dimensions",
    ),
    Quirk(
        _ROTARY,
        "RotaryEmbedding needs num_heads with rotary_embedding_dim",
        Effect.FAILS,
        ORT,
        lambda node: attribute(node, "rotary_embedding_dim") and not attribute(node, "num_heads"),
        "num_heads must be provided if rotary_embedding_dim is specified",
    ),
]
