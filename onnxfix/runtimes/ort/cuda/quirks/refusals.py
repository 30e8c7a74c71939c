"""Uses of a kernel that CUDA's host code refuses or crashes on."""

import math

import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, type_name
from onnxfix.graph.axes import aligned
from onnxfix.graph.chains import Match
from onnxfix.legality.conditions.operands import fixed, has_input
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import FusionQuirk, Quirk
from onnxfix.runtimes.ort.cuda.quirks.libraries import MOST_ROWS
from onnxfix.runtimes.ort.releases import releases

_MOST_THREADS = 1024  # in a block


def _residual_is_larger(match: Match) -> bool:
    conv, add, _ = match.nodes
    before, after = dims(conv.outputs[0]), dims(add.outputs[0])
    if type_name(conv.outputs[0]) != "float" or not before or not after:
        return False
    pairs = zip(*aligned([before, after]), strict=True)
    return len(before) < len(after) or any(size == 1 and other not in (1, None) for size, other in pairs)


def _splits_wide_unequal_heads(node: ir.Node) -> bool:
    """A thread moves up to four elements, if that divides both head sizes."""
    queries, _, values = attribute(node, "qkv_hidden_sizes") or (0, 0, 0)
    heads = attribute(node, "num_heads") or 1
    return bool(queries != values and queries > _MOST_THREADS * math.gcd(4, queries // heads, values // heads))


QUIRKS = [
    FusionQuirk(
        "[Conv] Add Relu",
        "the optimizer fuses a residual into a Conv whose result it would enlarge by broadcasting",
        Effect.WRONG,
        releases("cuda", last="1.19"),
        _residual_is_larger,
        example=Example(
            14,
            "(float[1, 4, 1, 1] x, float[1, 4, 5, 5] z) => (y) <float[4, 4, 1, 1] w, float[4] b>"
            " { c = Conv(x, w, b) s = Add(c, z) y = Relu(s) }",
        ),
    ),
    Quirk(
        "com.microsoft::FusedConv",
        "CUDA's FusedConv crashes the process on a residual without a bias",
        Effect.FAILS,
        releases("cuda", last="1.30"),
        lambda node: has_input(node, 3) and not has_input(node, 2),
        kind="saved-optimized",
        example=Example(
            14,
            "(float[1, 2, 4, 4] x, float[1, 2, 4, 4] z) => (y) <float[2, 2, 1, 1] w>"
            ' { y = com.microsoft.FusedConv<activation = "Relu">(x, w, "", z) }',
        ),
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
    Quirk(
        "GlobalAveragePool GlobalMaxPool",
        "a global pool over one spatial axis crashes the process",
        Effect.FAILS,
        releases("cuda", first="1.17", last="1.17"),
        lambda node: rank(node.inputs[0]) == 3,
        example=Example(13, "(float[2, 3, 4] x) => (y) { y = GlobalMaxPool(x) }"),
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
]
