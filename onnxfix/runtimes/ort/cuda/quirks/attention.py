"""The CUDA provider's quirks in the standard Attention."""

import onnx_ir as ir

from onnxfix.graph import attribute, rank, type_name, wants
from onnxfix.legality.conditions.operands import fixed, has_input
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import NO_KERNEL
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.cuda.quirks import MOST_ROWS
from onnxfix.runtimes.ort.quirks.attention import QUERY, is_causal_across, scores_mode, shares_heads
from onnxfix.runtimes.ort.releases import releases

_PAST_KEY, _PAST_VALUE = 4, 5  # the positions of the inputs


def _is_causal_or_windowed(node: ir.Node) -> bool:
    """ONNX's function body then has `Squeeze(zero, zero)`, whose axes the host reads from device memory."""
    is_windowed = max(attribute(node, f"{side}_window_size", -1) for side in ("left", "right")) >= 0
    return is_windowed or bool(attribute(node, "is_causal"))


def _has_unaligned_cache(node: ir.Node) -> bool:
    """The cache is copied 8 bytes at a time."""
    at_a_time = {"float16": 4, "bfloat16": 4, "float": 2}.get(type_name(node.inputs[0]) or "", 1)
    widths = [fixed(node, position, -1) for position in (_PAST_KEY, _PAST_VALUE)]
    if has_input(node, _PAST_KEY) and rank(node.inputs[0]) == 4:  # a cache often declares no width
        widths += [fixed(node, position, -1) for position in (1, 2)]
    return any((width or 0) % at_a_time for width in widths)


QUIRKS = [
    Quirk(
        "Attention",
        "CUDA's Attention aligns the causal mask with the last key, not the first",
        Effect.WRONG,
        releases("cuda", first="1.25", last="1.26"),
        is_causal_across,
        example=Example(
            23, "(float[1, 2, 2, 8] q, float[1, 2, 3, 8] k) => (y) { y = Attention<is_causal = 1>(q, k, k) }"
        ),
        basis=Basis.SOURCE,
    ),
    Quirk(
        "Attention",
        "CUDA's Attention returns its scores only before the mask and the soft cap",
        Effect.FAILS,
        releases("cuda", first="1.25"),
        scores_mode,
        "Only kNone and kQK output modes are supported",
        example=Example(
            23,
            "(float[1, 2, 3, 8] q, float[1, 2, 3, 8] k) => (y, scores)"
            ' { y, "", "", scores = Attention<qk_matmul_output_mode = 3>(q, k, k) }',
        ),
    ),
    Quirk(
        "Attention",
        "CUDA's Attention shares key heads only in its fused 16-bit kernels",
        Effect.FAILS,
        releases("cuda", first="1.25", last="1.25"),
        lambda node: shares_heads(node) and type_name(node.inputs[QUERY]) == "float",
        "ONNX Attention with GQA (q_num_heads != kv_num_heads) is not supported by the unfused runner",
        example=Example(23, "(float[1, 4, 3, 8] q, float[1, 2, 3, 8] k) => (y) { y = Attention(q, k, k) }"),
    ),
    Quirk(
        "Attention",
        "CUDA's Attention does not return its scores when key heads are shared",
        Effect.FAILS,
        releases("cuda", first="1.25", last="1.26"),
        lambda node: shares_heads(node) and wants(node, 3),
        "and output_qk is not supported by the unfused runner",
        example=Example(
            23,
            '(float16[1, 4, 3, 8] q, float16[1, 2, 3, 8] k) => (y, scores) { y, "", "", scores = Attention(q, k, k) }',
        ),
    ),
    Quirk(
        "Attention",
        "CUDA's Attention has no softmax in float64",
        Effect.FAILS,
        releases("cuda", first="1.25"),
        lambda node: attribute(node, "softmax_precision") == ir.DataType.DOUBLE,
        "softmax_precision must be a valid TensorProto data type",
        example=Example(
            23, "(float[1, 2, 3, 8] q, float[1, 2, 3, 8] k) => (y) { y = Attention<softmax_precision = 11>(q, k, k) }"
        ),
    ),
    Quirk(
        "Attention",
        "CUDA's Attention takes a batch of at most 65,535",
        Effect.FAILS,
        releases("cuda", first="1.25"),
        lambda node: (fixed(node, 0, 0) or 0) > MOST_ROWS,
        "invalid configuration argument",
        example=Example(23, "(float[70000, 1, 2, 8] x) => (y) { y = Attention(x, x, x) }"),
    ),
    Quirk(
        "Attention",
        "a causal or windowed Attention that has no kernel is inlined into nodes that crash the process on CUDA",
        Effect.FAILS,
        releases("cuda", first="1.24"),
        _is_causal_or_windowed,
        kind=NO_KERNEL,
        example=Example(23, "(double[1, 2, 4, 8] x) => (y) { y = Attention<is_causal = 1>(x, x, x) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "Attention",
        "CUDA's Attention garbles a cache whose heads are no multiple of 8 bytes wide",
        Effect.WRONG,
        releases("cuda", first="1.25"),
        _has_unaligned_cache,
        example=Example(
            23,
            """(float16[1, 2, 4, 10] x, float16[1, 2, 3, 10] past) => (y, keys, values) {
            y, keys, values = Attention(x, x, x, "", past, past) }""",
        ),
        basis=Basis.GPU,
    ),
]
