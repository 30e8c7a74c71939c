"""Quirks of the CPU's kernels for ONNX Runtime's own attention operators."""

from onnxfix.graph import attribute, rank
from onnxfix.targets.ort.quirks.contrib_attention import ATTENTION, ATTENTION_BIAS, GROUP_QUERY, MULTI_HEAD
from onnxfix.targets.ort.quirks.operands import differ, fixed, has_input, is_broadcast
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Quirk

QUIRKS = [
    Quirk(
        ATTENTION,
        "Attention without a bias crashes the process",
        Effect.FAILS,
        runtimes("cpu", last="1.31"),
        lambda node: not has_input(node, 2),
    ),
    Quirk(
        ATTENTION,
        "the CPU's Attention has no rotary embedding",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: attribute(node, "do_rotary"),
        "Rotary embedding is not supported in Attention CPU kernel",
    ),
    Quirk(
        ATTENTION,
        "the CPU's Attention takes no 4-D mask",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: has_input(node, 3) and rank(node.inputs[3]) == 4,
        "4D mask in attention cpu kernel is not supported",
    ),
    Quirk(
        f"{ATTENTION} {MULTI_HEAD}",
        "the CPU does not broadcast attention_bias over the batch",
        Effect.WRONG,
        runtimes("cpu", last="1.19"),
        lambda node: is_broadcast(fixed(node, ATTENTION_BIAS, 0), fixed(node, 0, 0)),
    ),
    Quirk(
        MULTI_HEAD,
        "the CPU's MultiHeadAttention takes no packed inputs",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: not has_input(node, 2),
        "not implemented for CPU",
    ),
    Quirk(
        MULTI_HEAD,
        "the causal mask of cross attention differs from later releases'",
        Effect.WRONG,
        runtimes("cpu", last="1.20"),
        lambda node: attribute(node, "unidirectional") and differ(fixed(node, 0, 1), fixed(node, 1, -2)),
    ),
    Quirk(
        GROUP_QUERY,
        "the CPU's GroupQueryAttention does not normalize queries and keys",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: has_input(node, 14),
    ),
]
