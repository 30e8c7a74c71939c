"""The WebGPU provider's quirks in the attention operators of the com.microsoft domain."""

import onnx_ir as ir

from onnxfix.graph import attribute, rank
from onnxfix.legality.conditions.operands import differ, fixed, has_input, is_broadcast, operand
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import FLASH_ATTENTION
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.contrib_attention import (
    ATTENTION,
    GROUP_QUERY,
    MULTI_HEAD,
    ROTARY,
    is_causal_across_lengths,
)
from onnxfix.runtimes.ort.releases import releases

_POSITION_IDS = 9
_FEWEST_FOR_FLASH = 32  # queries


def _head_sizes(node: ir.Node) -> list[int | None]:
    """The head size of the queries and that of the values."""
    heads = attribute(node, "num_heads") or 1
    if node.op_type == "Attention":
        packed = fixed(node, 1, 1)
        widths = (attribute(node, "qkv_hidden_sizes") or [packed and packed // 3] * 3)[::2]
    elif node.op_type == "MultiHeadAttention":
        widths = [fixed(node, 0, 2), fixed(node, 2, 2) if rank(operand(node, 2)) == 3 else None]
    else:
        heads += 0 if has_input(node, 1) else 2 * attribute(node, "kv_num_heads")
        widths = [fixed(node, 0, 2)] * 2
    return [width and width // heads for width in widths]


def _may_take_flash_shader(node: ir.Node) -> bool:
    """Flash attention is not used with a window that is shorter than the sequence, or with a smooth softmax."""
    of_queries, of_values = _head_sizes(node)
    if attribute(node, "smooth_softmax") == 1 or 0 <= attribute(node, "local_window_size", -1) < _FEWEST_FOR_FLASH:
        return False
    is_long = (fixed(node, 0, 1) or _FEWEST_FOR_FLASH) >= _FEWEST_FOR_FLASH
    return is_long and not (of_queries or 0) % 4 and not differ(of_queries, of_values)


def _group_query(setting: str, more: str = "") -> Example:
    return Example(
        13,
        "(float[1, 3, 16] x, int32[1] last, int32 total) => (y) <float[8, 8] angles, int64[1, 3] at>"
        f" {{ y, k, v = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1, {setting}>"
        f'(x, x, x, "", "", last, total{more}) }}',
        last=2,
        total=3,
        at=[5, 6, 7],
    )


QUIRKS = [
    Quirk(
        ATTENTION,
        "WebGPU leaves an Attention with a mask or a cache to the CPU",
        Effect.STRANDED,
        releases("webgpu"),
        lambda node: any(has_input(node, position) for position in (3, 4, 6)) or len(node.outputs) > 1,
        example=Example(
            13,
            "(float[1, 2, 8] x, int32[1, 2] m) => (y) <float[8, 24] w, float[24] b>"
            " { r = Relu(x) y = com.microsoft.Attention<num_heads = 2>(r, w, b, m) }",
            m=1,
        ),
    ),
    Quirk(
        ATTENTION,
        "WebGPU's Attention crashes without a bias",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: not has_input(node, 2),
        example=Example(
            13, "(float[1, 2, 8] x) => (y) <float[8, 24] w> { y = com.microsoft.Attention<num_heads = 2>(x, w) }"
        ),
    ),
    Quirk(
        MULTI_HEAD,
        "WebGPU's MultiHeadAttention takes no padding mask and no packed inputs",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: has_input(node, 4) or 5 in map(rank, node.inputs[:2]),
        "not implemented for webgpu",
        example=Example(
            13,
            "(float[1, 2, 8] x, int32[1, 2] m) => (y)"
            ' { y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, "", m) }',
            m=1,
        ),
    ),
    Quirk(
        MULTI_HEAD,
        "WebGPU's causal mask for more keys than queries differs from the CPU's",
        Effect.WRONG,
        releases("webgpu"),
        is_causal_across_lengths,
        example=Example(
            13,
            "(float[1, 3, 8] q, float[1, 5, 8] k) => (y)"
            " { y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, k) }",
        ),
    ),
    Quirk(
        GROUP_QUERY,
        "WebGPU's GroupQueryAttention ignores softcap",
        Effect.WRONG,
        releases("webgpu"),
        lambda node: attribute(node, "softcap"),
        example=_group_query("softcap = 0.5"),
    ),
    Quirk(
        GROUP_QUERY,
        "WebGPU's GroupQueryAttention ignores position_ids",
        Effect.WRONG,
        releases("webgpu"),
        lambda node: attribute(node, "do_rotary") and has_input(node, _POSITION_IDS),
        example=_group_query("do_rotary = 1", ", angles, angles, at"),
    ),
    Quirk(
        GROUP_QUERY,
        "WebGPU's GroupQueryAttention is always causal",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: not attribute(node, "causal", 1),
        "causal=0 is not implemented",
        example=_group_query("causal = 0"),
    ),
    Quirk(
        ROTARY,
        "WebGPU's RotaryEmbedding goes by the width of its cache, not by rotary_embedding_dim",
        Effect.WRONG,
        releases("webgpu"),
        lambda node: differ(attribute(node, "rotary_embedding_dim", 0) // 2 or None, fixed(node, 2, 1)),
        example=Example(
            13,
            "(float[1, 3, 16] x, int64[1, 3] at) => (y) <float[4, 4] c>"
            " { y = com.microsoft.RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 4>(x, at, c, c) }",
        ),
    ),
    Quirk(
        "com.microsoft::LinearAttention",
        "WebGPU's LinearAttention does not share one beta among its heads",
        Effect.WRONG,
        releases("webgpu"),
        lambda node: is_broadcast(fixed(node, 5, -1), attribute(node, "kv_num_heads")),
        example=Example(
            13,
            "(float[1, 3, 8] x, float[1, 3, 1] beta) => (y) { y, state = com.microsoft.LinearAttention"
            '<q_num_heads = 2, kv_num_heads = 2, update_rule = "delta">(x, x, x, "", "", beta) }',
        ),
    ),
    Quirk(
        f"{ATTENTION} {MULTI_HEAD} {GROUP_QUERY}",
        f"WebGPU's flash attention, which takes over from {_FEWEST_FOR_FLASH} queries on, is wrong on some adapters",
        Effect.WRONG,
        releases("webgpu"),
        _may_take_flash_shader,
        kind=FLASH_ATTENTION,
        example=Example(
            13, "(float[1, n, 32] x) => (y) { y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x) }", n=40
        ),
    ),
]
