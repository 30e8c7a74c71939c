"""Quirks of the CPU's kernels for the operators that ONNX Runtime's optimizers write."""

from onnxfix.graph import attribute
from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

_CONV_ACTIVATIONS = (None, "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid")

QUIRKS = [
    Quirk(
        "com.microsoft::FusedConv",
        "FusedConv has an activation that the CPU does not know",
        Effect.FAILS,
        releases("cpu"),
        lambda node: attribute(node, "activation") not in (*_CONV_ACTIVATIONS, "HardSwish"),
        "GetFusedActivationAttr(info, activation_).IsOK() was false",
        "saved-optimized",
        example=Example(
            13,
            "(float[1, 2, 4, 4] x) => (y) <float[2, 2, 3, 3] w>"
            ' { y = com.microsoft.FusedConv<activation = "Softplus">(x, w) }',
        ),
    ),
    Quirk(
        "com.microsoft::FusedConv",
        "FusedConv with HardSwish is newer than this release",
        Effect.FAILS,
        releases("cpu", last="1.29"),
        lambda node: attribute(node, "activation") == "HardSwish",
        "GetFusedActivationAttr(info, activation_).IsOK() was false",
        "saved-optimized",
        example=Example(
            13,
            "(float[1, 2, 4, 4] x) => (y) <float[2, 2, 3, 3] w>"
            ' { y = com.microsoft.FusedConv<activation = "HardSwish">(x, w) }',
        ),
    ),
    Quirk(
        "com.microsoft::FusedConv",
        "the CPU optimizer mishandles FusedConv's residual input",
        Effect.WRONG,
        releases("cpu", last="1.26"),
        lambda node: has_input(node, 2) and has_input(node, 3),  # without a bias, the NCHWc layout leaves it alone
        kind="saved-optimized",
        example=Example(
            13,
            "(float[1, 16, 4, 4] x, float[1, 16, 4, 4] z) => (y) <float[16, 16, 1, 1] w, float[16] b>"
            ' { y = com.microsoft.FusedConv<activation = "Relu">(x, w, b, z) }',
        ),
    ),
    Quirk(
        "com.microsoft::SkipSimplifiedLayerNormalization",
        "the CPU mishandles the bias of SkipSimplifiedLayerNormalization",
        Effect.WRONG,
        releases("cpu", last="1.19"),
        lambda node: has_input(node, 3),
        example=Example(
            13,
            "(float[1, 2, 4] x, float[1, 2, 4] skip) => (y) <float[4] gamma, float[4] bias>"
            " { y = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gamma, bias) }",
        ),
    ),
]
