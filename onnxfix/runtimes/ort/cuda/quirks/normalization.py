"""Where CUDA's normalizations and activations give other numbers than the CPU's."""

import math

import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, type_name
from onnxfix.graph.chains import Match
from onnxfix.graph.folded import folded_constant
from onnxfix.graph.size_names import as_declared
from onnxfix.legality.conditions.dynamic_sizes import may_be_one
from onnxfix.legality.conditions.operands import fixed, has_input, has_one_pixel, is_one_number
from onnxfix.legality.conditions.types import has_odd_count, is_half
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Basis, FusionQuirk, Quirk
from onnxfix.runtimes.ort.quirks.standard import broadcasts_beyond_rows
from onnxfix.runtimes.ort.releases import releases

_SUMS_IN_HALVES = releases("cuda", last="1.26")
_OVERFLOW = (
    "CUDA's SkipLayerNormalization sums in float16, and gives zeros once activations reach the hundreds; "
    "the provider option enable_skip_layer_norm_strict_mode=1 avoids that"
)


def _normalizes_single_pixels(node: ir.Node) -> bool | Avoid:
    image = (dims(node.inputs[0]) or ())[2:]
    if fixed(node, 0, 0) == 1 or not image or not all(map(may_be_one, image)):
        return False
    return has_one_pixel(node) or Avoid("images of 1 x 1 in a batch of several")


def _drops_last_half(node: ir.Node) -> bool | Avoid:
    """The kernel takes two at a time, unless a bias has an odd length."""
    is_fast = node.op_type == "FastGelu" or attribute(node, "approximate") == "tanh"
    return is_fast and not has_input(node, 1) and has_odd_count(node)


def _spells_odd_gelu(match: Match) -> bool | Avoid:
    factors = (folded_constant(value) for value in match[0].inputs if is_one_number(value))
    is_gelu = any(factor is not None and abs(factor.item() - 0.044715) < 1e-4 for factor in factors)
    return is_gelu and has_odd_count(match["Tanh"])


def _is_fused_with_its_skip(match: Match) -> bool:
    add, norm = match[0], match[-1]
    is_residual = rank(add.inputs[0]) == 3 and len({as_declared(dims(value)) for value in add.inputs}) == 1
    return is_residual and is_half(norm) and attribute(norm, "axis", -1) in (-1, 2)


QUIRKS = [
    Quirk(
        "LayerNormalization RMSNormalization",
        "CUDA's normalization accepts a scale or bias that broadcasts, and reads past its end",
        Effect.WRONG,
        releases("cuda", first="1.24"),
        broadcasts_beyond_rows,
        example=Example(
            17, "(float[2, 3, 4] x) => (y) <float[4] scale> { y = LayerNormalization<axis = 1>(x, scale) }"
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "RMSNormalization",
        "CUDA's RMSNormalization gives NaN in float64",
        Effect.WRONG,
        releases("cuda", first="1.23", last="1.31"),  # 1.32 is right, and is the first with another kernel for it
        lambda node: type_name(node.inputs[0]) == "double",
        example=Example(23, "(double[3, 4] x) => (y) <double[4] scale> { y = RMSNormalization(x, scale) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "InstanceNormalization",
        "CUDA's InstanceNormalization gives NaN for a batch of single pixels",
        Effect.WRONG,
        releases("cuda"),  # it corrects cuDNN's unbiased variance, which is 0 / 0
        _normalizes_single_pixels,
        example=Example(
            13, "(float[2, 3, 1, 1] x) => (y) <float[3] scale, float[3] b> { y = InstanceNormalization(x, scale, b) }"
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "Gelu com.microsoft::FastGelu",
        "CUDA's tanh Gelu leaves out the last of an odd number of float16 elements",
        Effect.WRONG,
        releases("cuda"),
        _drops_last_half,
        example=Example(13, "(float16[3] x) => (y) { y = com.microsoft.FastGelu(x) }", x=[-1, 0, 1]),
        basis=Basis.GPU,
    ),
    FusionQuirk(
        "Mul Mul? Add Mul [Tanh] Add Mul",
        "the optimizer fuses a tanh Gelu into FastGelu, which leaves out the last of an odd number of float16 elements",
        Effect.WRONG,
        releases("cuda"),
        _spells_odd_gelu,
        example=Example(
            13,
            """(float16[3] x) => (y) <float16 three, float16 a, float16 b, float16 one, float16 half> {
            p = Pow(x, three) m = Mul(p, a) s = Add(x, m) u = Mul(s, b) t = Tanh(u) gate = Add(t, one)
            h = Mul(x, half) g = Mul(h, gate) y = Neg(g) }""",
            x=[-1, 0, 1],
            three=3,
            a=0.044715,
            b=math.sqrt(2 / math.pi),
            one=1,
            half=0.5,
        ),
        basis=Basis.SOURCE,
    ),
    Quirk(
        "com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization",
        _OVERFLOW,
        Effect.HINT,
        _SUMS_IN_HALVES,
        is_half,
        example=Example(
            13,
            """(float16[1, 2, 256] x) => (y) <float16[256] scale> {
            y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-6>(x, x, scale) }""",
            x=[400, -300, 100],
        ),
        basis=Basis.GPU,
    ),
    FusionQuirk(
        "Add LayerNormalization",
        f"the optimizer fuses Add and LayerNormalization: {_OVERFLOW}",
        Effect.HINT,
        _SUMS_IN_HALVES,
        _is_fused_with_its_skip,
        example=Example(
            17,
            """(float16[1, 2, 256] x, float16[1, 2, 256] skip) => (y) <float16[256] scale, float16[256] b> {
            sum = Add(x, skip) y = LayerNormalization(sum, scale, b) }""",
            x=[800, -600, 200],
        ),
        basis=Basis.GPU,
    ),
    FusionQuirk(
        "Pow ReduceSum|ReduceMean Add? Sqrt",
        "CUDA squares and sums this norm in float16, which ends at 65,504; the CPU does so in float32",
        Effect.HINT,
        releases("cuda"),
        # ReduceMean with an epsilon becomes a normalization, which works in float32.
        lambda match: is_half(match[0]) and not (match.all("ReduceMean") and match.all("Add")),
        example=Example(
            13,
            """(float16[2, 64] x) => (y) <float16 two> {
            squares = Pow(x, two) sum = ReduceSum(squares, axes) y = Sqrt(sum) }""",
            x=[100],
            two=2,
            axes=[1],
        ),
        basis=Basis.GPU,
        kind="quirk",
    ),
]
