"""Faults of the optimizer around QuantizeLinear and DequantizeLinear.

The fused integer kernels are the CPU's. They affect CUDA sessions too, where many quantized nodes fall back to the CPU.
"""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, type_name
from onnxfix.graph.chains import Chain, Match, feeds, home
from onnxfix.graph.folded import folded_constant, is_constant, is_scalar_constant, producer, source
from onnxfix.legality.conditions.operands import has_input, is_one_number, operand
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import FusionQuirk, Quirk
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.quirks.quantized import input_type
from onnxfix.runtimes.ort.releases import ORT, releases

_PROPAGATION = "[DequantizeLinear]! MaxPool|Reshape|Slice|Squeeze|Transpose|Unsqueeze"
_REQUANTIZED = Chain("[Conv] Relu|Clip? QuantizeLinear")
_Q, _DQ = (f"{op}|com.microsoft::{op}" for op in ("QuantizeLinear", "DequantizeLinear"))
_ACTIVATION = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)"
_ZERO = np.uint8(128)


def _propagates(match: Match) -> frozenset[Release]:
    """The releases whose optimizer repeats a per-tensor quantization behind a node that only moves elements."""
    codes, *parameters = filter(None, match[0].inputs)
    # A Transpose is moved by another optimizer, which needs no constants.
    if not all(map(is_one_number if match[1].op_type == "Transpose" else is_scalar_constant, parameters)):
        return frozenset()
    return releases(
        first="1.19" if match[1].op_type == "Slice" else "1.16",
        last="1.26" if is_constant(codes) else "999.0",
    )


def _loses_the_type(match: Match) -> frozenset[Release]:
    node = match[0]
    if has_input(node, 2) or type_name(node.inputs[0]) in (None, "uint8", "int32"):
        return frozenset()
    return _propagates(match) & (releases(first="1.19", last="1.26") if (node.version or 1) >= 21 else ORT)


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    node = producer(value)
    return node if node and node.op_type == "DequantizeLinear" else None


def _is_fused(layer: ir.Node) -> bool:
    """Whether a layer becomes an integer kernel: it reads 8-bit activations and, if it is a Conv, writes them."""
    before = _dequantizer(layer.inputs[0])
    reads_bytes = before is not None and type_name(before.inputs[0]) in ("int8", "uint8")
    return reads_bytes and (layer.op_type != "Conv" or any(_REQUANTIZED.matches(layer)))


def _has_channel_scales(match: Match) -> bool:
    """Whether the DequantizeLinear gives a fused layer its 8-bit weights, with per-axis scales."""
    node, layer = match.nodes
    return len(layer.inputs) > 1 and feeds(node, layer.inputs[1]) and _is_per_axis(node) and _is_fused(layer)


def _is_per_axis(node: ir.Node) -> bool:
    has_vector = rank(node.inputs[1]) == 1 and not is_one_number(node.inputs[1]) and not attribute(node, "block_size")
    return has_vector and type_name(node.inputs[0]) in ("int8", "uint8")


def _scales_operand_by_axis(match: Match) -> bool:
    node, reader = match[0], match[1]
    is_operand = reader.op_type != "MatMul" or feeds(node, reader.inputs[0])
    return is_operand and _is_per_axis(node) and all(map(_dequantizer, reader.inputs))


def _scales_another_axis(match: Match) -> bool:
    node, layer = match.nodes
    if not (count := rank(node.inputs[0])) or not _has_channel_scales(match):
        return False
    outputs = 0 if layer.op_type == "Conv" or attribute(layer, "transB") else count - 1
    return bool(attribute(node, "axis", 1) % count != outputs)


def _has_own_bias_scale(layer: ir.Node) -> frozenset[Release]:
    sources = list(filter(None, map(_dequantizer, layer.inputs)))
    if len(sources) != 3 or type_name(sources[2].inputs[0]) != "int32" or not _is_fused(layer):
        return frozenset()
    alpha = attribute(layer, "alpha", 1)  # QGemm applies it to the bias too
    if not _may_differ_from_product([node.inputs[1] for node in sources], alpha):
        return frozenset()
    if alpha != 1:
        return releases(last="1.27")
    return releases(last="1.26") if layer.op_type == "Conv" else ORT


def _may_differ_from_product(scales: list[ir.Value | None], alpha: float) -> bool:
    """Whether the bias's scale may be another than the product of the input's, the weight's and `alpha`."""
    x, weight, bias = map(folded_constant, scales)
    if x is None or weight is None or bias is None:
        product = producer(scales[2])
        factors = set(map(source, product.inputs)) if product and product.op_type == "Mul" else None
        return is_one_number(scales[0]) and (alpha != 1 or factors != set(map(source, scales[:2])))
    if x.size != 1 or len({weight.size, bias.size} - {1}) > 1:
        return False
    return not np.allclose(bias.ravel(), alpha * x.item() * weight.ravel(), rtol=1e-2, atol=0)


def _keeps_quantization(first: ir.Node, last: ir.Node) -> bool:
    """Whether two nodes have the same scale and zero point."""
    return _quantization(first) == _quantization(last)


def _quantization(node: ir.Node) -> list[object]:
    known = ((value, folded_constant(value)) for value in node.inputs[1:] if value)
    return [source(value) if array is None else (array.dtype, array.tobytes()) for value, array in known]


def _merges_unequal_quantizers(match: Match) -> bool:
    if not all(has_input(node, 2) and all(map(is_scalar_constant, node.inputs[1:])) for node in match.nodes):
        return False
    first, undo_first, second, undo_second = match.nodes
    are_pairs = _keeps_quantization(first, undo_first) and _keeps_quantization(second, undo_second)
    return (
        are_pairs
        and type_name(first.inputs[2]) == type_name(second.inputs[2])
        and not _keeps_quantization(first, second)
    )


def _reads_outer_weights(match: Match) -> bool:
    node, product = match.nodes
    operands = list(filter(None, node.inputs))
    if not feeds(node, product.inputs[1]) or any(not is_constant(value) for value in operands):
        return False
    is_matrix = len(dims(operands[0]) or ()) == 2 and type_name(operands[0]) != "int32"
    return is_matrix and any(value.graph not in (None, home(node)) for value in operands) and home(node) is not None


QUIRKS = [
    FusionQuirk(
        "DequantizeLinear Transpose",
        "the optimizer moves a Transpose across a blocked DequantizeLinear, and not across its scales",
        Effect.FAILS,
        releases(first="1.19", last="1.19"),
        lambda match: attribute(match[0], "block_size"),
        "x_scale must be ceil(Di/block_size) on the quantize axis i for blocked quantization",
        example=Example(
            21,
            "(int8[3, 4] x) => (y) <float[3, 2] scale, int8[3, 2] zero>"
            " { w = DequantizeLinear<block_size = 2>(x, scale, zero) y = Transpose<perm = [1, 0]>(w) }",
        ),
    ),
    FusionQuirk(
        "DequantizeLinear Transpose",
        "the optimizer requantizes int8 without a zero point to uint8 behind a Transpose",
        Effect.FAILS,
        releases(first="1.18", last="1.18"),
        lambda match: (
            (match[0].version or 1) >= 21 and input_type(match[0], 0) == ir.DataType.INT8 and not operand(match[0], 2)
        ),
        "of node (QuantizeLinear) does not match expected type (tensor(uint8))",
        example=Example(
            21, "(int8[3, 4] x) => (y) { w = DequantizeLinear(x, scale) y = Transpose<perm = [1, 0]>(w) }", scale=0.5
        ),
    ),
    FusionQuirk(
        _PROPAGATION,
        "the optimizer quantizes a tensor again as uint8, because its DequantizeLinear has no zero point",
        Effect.WRONG,
        ORT,
        _loses_the_type,
        example=Example(13, "(int8[2, 4] x) => (y) { d = DequantizeLinear(x, s) y = Transpose(d) }", x=[-9, 5], s=0.1),
    ),
    FusionQuirk(
        _PROPAGATION,
        "the optimizer quantizes a tensor again to int32, which QuantizeLinear cannot give",
        Effect.FAILS,
        ORT,
        lambda match: type_name(match[0].inputs[0]) == "int32" and _propagates(match),
        example=Example(
            13, "(int32[2, 4] x) => (y) { d = DequantizeLinear(x, s, z) y = Transpose(d) }", s=0.1, z=np.int32(0)
        ),
    ),
    FusionQuirk(
        "[DequantizeLinear]! Gemm",
        "the optimizer fuses a Gemm into QGemm, which needs a zero point for each of the weight's scales",
        Effect.FAILS,
        releases(last="1.27"),
        lambda match: not has_input(match[0], 2) and _has_channel_scales(match),
        "zero point and scale of input b should have same shape size",
        example=Example(
            13,
            f"(float[2, 8] x) => (y) <int8[8, 2] w> {{ {_ACTIVATION} e = DequantizeLinear(w, t) y = Gemm(d, e) }}",
            s=0.02,
            z=_ZERO,
            t=[0.1, 0.2],
        ),
    ),
    FusionQuirk(
        "[DequantizeLinear]! Conv|Gemm|MatMul",
        "the optimizer takes a weight's scales for those of its output channels, whatever their axis",
        Effect.WRONG,
        ORT,
        _scales_another_axis,
        example=Example(
            13,
            f"(float[4, 2] x) => (y) <int8[2, 2] w> {{ {_ACTIVATION}"
            " e = DequantizeLinear<axis = 0>(w, t, u) y = MatMul(d, e) }",
            w=[1, 2, 3, 4],
            s=0.02,
            z=_ZERO,
            t=[0.1, 2.0],
            u=np.zeros(2, np.int8),
        ),
    ),
    Quirk(
        "Conv Gemm",
        "the optimizer takes a bias's scale for the product of the input's and the weight's",
        Effect.WRONG,
        ORT,
        _has_own_bias_scale,
        kind=OPTIMIZER_BUG,
        example=Example(
            13,
            f"(float[4, 2] x) => (y) <int8[2, 2] w, int8 u> {{ {_ACTIVATION}"
            " e = DequantizeLinear(w, s, u) f = DequantizeLinear(b, t) y = Gemm(d, e, f) }",
            s=0.02,
            z=_ZERO,
            u=0,
            b=np.array([5, -7], np.int32),
            t=0.5,
        ),
    ),
    FusionQuirk(
        "[DequantizeLinear] MatMul",
        "the optimizer fuses a subgraph's MatMul into MatMulNBits, and misses the weights of the outer graph",
        Effect.FAILS,
        releases(first="1.25"),
        _reads_outer_weights,
        "TransposeDQWeightsForMatMulNBits Missing required",
        example=Example(
            14,
            """(float[2, 64] x, bool flag) => (float[2, 64] y) <int8[64, 64] w, float s> {
                y = If(flag) <
                    then_branch = layer () => (float[2, 64] a) { d = DequantizeLinear(w, s) a = MatMul(x, d) },
                    else_branch = skip () => (float[2, 64] b) { b = Neg(x) }
                >
            }""",
            s=0.1,
        ),
    ),
    FusionQuirk(
        "[DequantizeLinear]! MatMul",
        "the optimizer fuses a MatMul into an integer kernel, which takes only one scale for its first operand",
        Effect.FAILS,
        ORT,
        _scales_operand_by_axis,
        example=Example(
            13,
            "(uint8[2, 2] x) => (y) <uint8[2, 2] w, uint8[2] u>"
            " { a = DequantizeLinear(x, t, u) b = DequantizeLinear(w, s, z) y = MatMul(a, b) }",
            s=0.1,
            z=_ZERO,
            t=[0.1, 0.2],
        ),
    ),
    FusionQuirk(
        "[DequantizeLinear]! Add|Mul QuantizeLinear",
        "the optimizer fuses an Add or Mul into an integer kernel, which takes only one scale for each operand",
        Effect.FAILS,
        releases(last="1.31"),
        _scales_operand_by_axis,
        "Scale and Zero-point must be a scalar",
        example=Example(
            13,
            "(uint8[2, 2] x, uint8[2, 2] v) => (y) <uint8[2] u> { a = DequantizeLinear(x, s, z)"
            " b = DequantizeLinear(v, t, u) c = Add(a, b) y = QuantizeLinear(c, s, z) }",
            s=0.1,
            z=_ZERO,
            t=[0.1, 0.2],
        ),
    ),
    FusionQuirk(
        "DequantizeLinear! [AveragePool] QuantizeLinear",
        "the optimizer passes dilations on to QLinearAveragePool, which has none",
        Effect.FAILS,
        ORT,
        lambda match: "dilations" in match[1].attributes and type_name(match[0].inputs[0]) in ("int8", "uint8"),
        "Unrecognized attribute: dilations for operator QLinearAveragePool",
        example=Example(
            19,
            "(uint8[1, 1, 6] x) => (y) { d = DequantizeLinear(x, s, z)"
            " p = AveragePool<kernel_shape = [2], dilations = [1]>(d) y = QuantizeLinear(p, s, z) }",
            x=40,
            s=0.1,
            z=_ZERO,
        ),
    ),
    FusionQuirk(
        "DequantizeLinear! [Resize] QuantizeLinear",
        "the optimizer moves a cubic Resize onto 8-bit integers, which it does not take",
        Effect.FAILS,
        releases(last="1.26"),
        lambda match: attribute(match[1], "mode") == "cubic" and _keeps_quantization(match[0], match[2]),
        example=Example(
            13,
            "(uint8[1, 1, 2, 2] x) => (y) { d = DequantizeLinear(x, s, z)"
            ' r = Resize<mode = "cubic">(d, "", scales) y = QuantizeLinear(r, s, z) }',
            s=0.1,
            z=_ZERO,
            scales=[1.0, 1, 2, 2],
        ),
    ),
    FusionQuirk(
        f"{_Q} {_DQ} [{_Q}]! {_DQ}",
        "the optimizer replaces two quantizations in a row by one, whose steps are those of neither",
        Effect.WRONG,
        ORT,
        _merges_unequal_quantizers,
        example=Example(
            13,
            f"(float[4, 8] x) => (y) {{ {_ACTIVATION} r = QuantizeLinear(d, t, z) y = DequantizeLinear(r, t, z) }}",
            s=2**-3,
            t=2**-7,
            z=_ZERO,
        ),
    ),
]
