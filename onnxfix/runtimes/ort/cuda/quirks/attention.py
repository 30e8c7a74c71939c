"""Quirks of CUDA's kernels for the standard Attention."""

import onnx_ir as ir

from onnxfix.graph import attribute, type_name, wants
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.quirks.attention import QUERY, is_causal_across, scores_mode, shares_heads
from onnxfix.runtimes.ort.releases import releases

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
]
