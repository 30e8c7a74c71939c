"""Faults of the optimizer on the CPU provider, mostly fusions into a kernel that lacks the element type."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import all_nodes, type_name
from onnxfix.graph.chains import Chain, Match
from onnxfix.graph.folded import is_number
from onnxfix.graph.values import stored_tensor
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import FusionQuirk
from onnxfix.runtimes.ort.quirks.optimizer_elementwise import gates_its_input
from onnxfix.runtimes.ort.releases import releases

_AFTER_GEMM = "Elu|HardSigmoid|LeakyRelu|Relu|Selu|Sigmoid|Softplus|Softsign|Tanh|ThresholdedRelu"
_WHOLE_LAYER_NORM = Chain("Sub! [Pow] ReduceMean Add Sqrt Div Mul Add")


def _is_float64(match: Match) -> bool:
    value = match[-1].outputs[0]
    return isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.DOUBLE


def _is_float16_two(value: ir.Value | None) -> bool:
    return type_name(value) == "float16" and is_number(value, 2)


def _shares_float16_exponent(match: Match) -> bool:
    square = match[0]
    # From opset 17 on, a whole layer normalization is fused before any Cast is inserted.
    if not _is_float16_two(square.inputs[1]) or (
        (square.version or 1) >= 17 and any(_WHOLE_LAYER_NORM.matches(square))
    ):
        return False
    if square.graph is None or stored_tensor(square.inputs[1]) is None:
        return True
    # The optimizer merges equal scalar constants. A Cast of a scalar that has a single reader does no harm.
    others = (node for node in all_nodes(square.graph) if node is not square)
    return any(_is_float16_two(value) for node in others for value in node.inputs)


QUIRKS = [
    FusionQuirk(
        "[Pow] ReduceMean Add Sqrt Div Mul",
        "the optimizer fails on a float16 normalization that is spelled out",
        Effect.FAILS,
        releases("cpu", first="1.23", last="1.27"),
        _shares_float16_exponent,
        "Attempting to get index by a name which does not exist:InsertedPrecisionFreeCast",
        example=Example(
            13,
            "(float16[2, 4] x) => (y, z) <float16 two, float16 epsilon, float16[4] scale>"
            " { square = Pow(x, two) mean = ReduceMean<axes = [-1]>(square) safe = Add(mean, epsilon)"
            " root = Sqrt(safe) unit = Div(x, root) y = Mul(unit, scale) z = Pow(y, two) }",
            two=2,
            epsilon=1e-3,
        ),
    ),
    FusionQuirk(
        "DequantizeLinear! [ReduceMax|ReduceMin] QuantizeLinear",
        "the optimizer moves a reduction onto 8-bit integers, which it does not take before opset 12",
        Effect.FAILS,
        releases("cpu", first="1.20"),
        lambda match: (match[1].version or 1) < 12,
        "of input parameter of operator (ReduceMax) is invalid",
        example=Example(
            11,
            "(uint8[2, 3] x) => (y)"
            " { f = DequantizeLinear(x, scale, zero) m = ReduceMax<axes = [1]>(f)"
            " y = QuantizeLinear(m, scale, zero) }",
            scale=0.5,
            zero=np.uint8(0),
        ),
    ),
    FusionQuirk(
        "Sigmoid Mul",
        "the optimizer fuses float64 nodes into QuickGelu, which takes only float32",
        Effect.FAILS,
        releases("cpu", last="1.30"),
        lambda match: _is_float64(match) and gates_its_input(match),
        "Failed to find kernel for",
        example=Example(13, "(double[3] x) => (y) { gate = Sigmoid(x) y = Mul(x, gate) }"),
    ),
    FusionQuirk(
        "Transpose! MatMul",
        "the optimizer fuses float64 nodes into FusedMatMul, which takes only float32",
        Effect.FAILS,
        releases("cpu", last="1.25"),
        _is_float64,
        "Failed to find kernel for",
        example=Example(13, "(double[3, 2] a, double[3, 4] b) => (y) { t = Transpose(a) y = MatMul(t, b) }"),
    ),
    FusionQuirk(
        f"Gemm {_AFTER_GEMM}",
        "the optimizer fuses float64 nodes into FusedGemm, which takes only float32",
        Effect.FAILS,
        releases("cpu", last="1.17"),
        _is_float64,
        "Failed to find kernel for",
        example=Example(13, "(double[2, 3] a, double[3, 4] b) => (y) { h = Gemm(a, b) y = Tanh(h) }"),
    ),
]
