"""Where CUDA's kernels for attention and quantized embeddings crash, or give other numbers than the CPU's."""

import onnx_ir as ir

from onnxfix.graph import attribute, constant, rank, type_name
from onnxfix.legality.conditions.operands import fixed, has_input
from onnxfix.legality.conditions.quantized import implies_zero_points
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import NO_KERNEL
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Basis, Quirk
from onnxfix.runtimes.ort.quirks.contrib_attention import is_causal_across_lengths
from onnxfix.runtimes.ort.releases import releases

_GATHER = "com.microsoft::GatherBlockQuantized"
_PAST_KEY, _PAST_VALUE = 4, 5


def _counts_positions(node: ir.Node) -> bool:
    """ONNX's function body then has `Squeeze(zero, zero)`, whose axes the host reads from the device's copy."""
    is_windowed = max(attribute(node, f"{side}_window_size", -1) for side in ("left", "right")) >= 0
    return is_windowed or bool(attribute(node, "is_causal"))


def _has_ragged_cache(node: ir.Node) -> bool:
    """The cache is copied 8 bytes at a time."""
    at_a_time = {"float16": 4, "bfloat16": 4, "float": 2}.get(type_name(node.inputs[0]) or "", 1)
    widths = [fixed(node, position, -1) for position in (_PAST_KEY, _PAST_VALUE)]
    if has_input(node, _PAST_KEY) and rank(node.inputs[0]) == 4:  # a cache often declares no width
        widths += [fixed(node, position, -1) for position in (1, 2)]
    return any((width or 0) % at_a_time for width in widths)


def _is_causal_across(node: ir.Node) -> bool | Avoid:
    return has_input(node, 2) and is_causal_across_lengths(node)


def _has_partial_block(node: ir.Node) -> bool:
    codes_a_byte = 8 // max(1, attribute(node, "bits", 4)) if type_name(node.inputs[0]) == "uint8" else 1
    length = (fixed(node, 0, attribute(node, "quantize_axis", 1)) or 0) * codes_a_byte
    return bool(length % (attribute(node, "block_size", 128) or 1))


def _pads_zero_points(node: ir.Node) -> bool:
    """Each row's zero points begin on a byte, and the kernel counts on through the padding."""
    if type_name(node.inputs[0]) != "uint8" or not has_input(node, 3):
        return False
    bits = attribute(node, "bits", 4)
    if not (fixed(node, 2, -1) or 0) * bits % 8:
        return False
    packed = constant(node.inputs[3])
    return packed is None or not (packed == (int(packed.max(initial=0)) % 2**bits) * (255 // (2**bits - 1))).all()


QUIRKS = [
    Quirk(
        "Attention",
        "a causal or windowed Attention that has no kernel is inlined into nodes that crash the process on CUDA",
        Effect.FAILS,
        releases("cuda", first="1.24"),
        _counts_positions,
        kind=NO_KERNEL,
        example=Example(23, "(double[1, 2, 4, 8] x) => (y) { y = Attention<is_causal = 1>(x, x, x) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "Attention",
        "CUDA's Attention garbles a cache whose heads are no multiple of 8 bytes wide",
        Effect.WRONG,
        releases("cuda", first="1.25"),
        _has_ragged_cache,
        example=Example(
            23,
            """(float16[1, 2, 4, 10] x, float16[1, 2, 3, 10] past) => (y, keys, values) {
            y, keys, values = Attention(x, x, x, "", past, past) }""",
        ),
        basis=Basis.GPU,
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
        _GATHER,
        "CUDA's GatherBlockQuantized takes a missing zero point for 0, not for the middle of the range",
        Effect.WRONG,
        releases("cuda", first="1.23", last="1.31"),  # 1.32 is right; no earlier release is known to have the fix
        implies_zero_points,
        example=Example(
            17,
            """(int64[3] at) => (float[3, 64] y) <uint8[4, 32] table, float[4, 2] scales> {
            y = com.microsoft.GatherBlockQuantized<block_size = 32>(table, at, scales) }""",
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        _GATHER,
        "CUDA's GatherBlockQuantized takes the wrong scales if a row ends in a partial block",
        Effect.WRONG,
        releases("cuda", first="1.23"),
        _has_partial_block,
        example=Example(
            17,
            """(int64[3] at) => (float[3, 48] y) <uint8[4, 24] table, float[4, 2] scales, uint8[4, 1] zeros> {
            y = com.microsoft.GatherBlockQuantized<block_size = 32>(table, at, scales, zeros) }""",
            at=[1, 2, 3],
        ),
        basis=Basis.SOURCE,
    ),
    Quirk(
        _GATHER,
        "CUDA's GatherBlockQuantized takes the wrong zero points if a row has an odd number of blocks",
        Effect.WRONG,
        releases("cuda", first="1.23"),
        _pads_zero_points,
        example=Example(
            17,
            """(int64[3] at) => (float[3, 96] y) <uint8[4, 48] table, float[4, 3] scales, uint8[4, 2] zeros> {
            y = com.microsoft.GatherBlockQuantized<block_size = 32>(table, at, scales, zeros) }""",
            at=[1, 2, 3],
            zeros=[0x21, 0x03, 0x54, 0x06],
        ),
        basis=Basis.SOURCE,
    ),
]
