"""The CUDA provider's quirks in Gelu and its fused variants."""

import math

import onnx_ir as ir

from onnxfix.graph import attribute
from onnxfix.graph.chains import Match
from onnxfix.graph.folded import folded_constant
from onnxfix.legality.conditions.operands import fixed, has_input, is_one_number
from onnxfix.legality.conditions.types import has_odd_count
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Basis, FusionQuirk, Quirk
from onnxfix.runtimes.ort.releases import releases


def _skips_last_element(node: ir.Node) -> bool | Avoid:
    """The kernel processes float16 elements in pairs, unless a bias has an odd length."""
    is_fast = node.op_type == "FastGelu" or attribute(node, "approximate") == "tanh"
    return is_fast and not has_input(node, 1) and has_odd_count(node)


def _is_gelu_of_odd_count(match: Match) -> bool | Avoid:
    factors = (folded_constant(value) for value in match[0].inputs if is_one_number(value))
    is_gelu = any(factor is not None and abs(factor.item() - 0.044715) < 1e-4 for factor in factors)
    return is_gelu and has_odd_count(match["Tanh"])


QUIRKS = [
    Quirk(
        "com.microsoft::BiasSplitGelu",
        "CUDA's BiasSplitGelu takes only the hidden sizes of Stable Diffusion",
        Effect.FAILS,
        releases("cuda"),
        lambda node: fixed(node, 1, 0) not in (None, 2560, 5120, 6144, 10240, 12288),
        "hidden size should be 2560, 5120, 6144, 10240 or 12288",
        example=Example(13, "(float[1, 2, 8] x) => (y) <float[8] bias> { y = com.microsoft.BiasSplitGelu(x, bias) }"),
    ),
    Quirk(
        "Gelu com.microsoft::FastGelu",
        "CUDA's tanh Gelu leaves out the last of an odd number of float16 elements",
        Effect.WRONG,
        releases("cuda"),
        _skips_last_element,
        example=Example(13, "(float16[3] x) => (y) { y = com.microsoft.FastGelu(x) }", x=[-1, 0, 1]),
        basis=Basis.GPU,
    ),
    FusionQuirk(
        "Mul Mul? Add Mul [Tanh] Add Mul",
        "the optimizer fuses a tanh Gelu into FastGelu, which leaves out the last of an odd number of float16 elements",
        Effect.WRONG,
        releases("cuda"),
        _is_gelu_of_odd_count,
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
]
