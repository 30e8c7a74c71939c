"""The CPU provider's quirks in convolutions."""

import onnx_ir as ir

from onnxfix.graph import attribute
from onnxfix.legality.conditions.operands import fixed, has_input
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

_CONV_ACTIVATIONS = (None, "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid")


def _has_strides_or_pads_and_is_not_2d(col2im: ir.Node) -> bool:
    is_plain = set(attribute(col2im, "strides", [])) <= {1} and not any(attribute(col2im, "pads", []))
    return fixed(col2im, 1, 0) not in (None, 2) and not is_plain


QUIRKS = [
    Quirk(
        "Col2Im",
        "Col2Im miscounts the blocks under strides or pads, unless it has two spatial axes",
        Effect.WRONG,
        releases("cpu", last="1.27"),
        _has_strides_or_pads_and_is_not_2d,
        example=Example(
            18, "(float[2, 3, 2] x) => (y) { y = Col2Im<strides = [3]>(x, image, block) }", image=[6], block=[3]
        ),
    ),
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
]
