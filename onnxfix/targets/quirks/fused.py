"""Quirks of the operators that ONNX Runtime's optimizers write."""

from onnxfix.graph import attribute
from onnxfix.targets.quirks.quirk import Quirk
from onnxfix.targets.target import Effect, runtimes

_CONV_ACTIVATIONS = (None, "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid")

QUIRKS = [
    Quirk(
        "com.microsoft::FusedConv",
        "FusedConv has no activation, which CUDA requires",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: attribute(node, "activation") is None,
        "No attribute with name:'activation'is defined",
        "saved-optimized",
    ),
    Quirk(
        "com.microsoft::FusedConv",
        "CUDA's FusedConv takes no activation but Relu",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: attribute(node, "activation") not in (None, "Relu"),
        "unsupported conv activation mode",
        "saved-optimized",
    ),
    Quirk(
        "com.microsoft::FusedConv",
        "FusedConv has an activation that the CPU does not know",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: attribute(node, "activation") not in (*_CONV_ACTIVATIONS, "HardSwish"),
        "GetFusedActivationAttr(info, activation_).IsOK() was false",
        "saved-optimized",
    ),
    Quirk(
        "com.microsoft::FusedConv",
        "FusedConv with HardSwish is newer than this release",
        Effect.FAILS,
        runtimes("cpu", last="1.31"),
        lambda node: attribute(node, "activation") == "HardSwish",
        "GetFusedActivationAttr(info, activation_).IsOK() was false",
        "saved-optimized",
    ),
    Quirk(
        "com.microsoft::FusedConv",
        "the CPU optimizer mishandles FusedConv's residual input",
        Effect.WRONG,
        runtimes("cpu", last="1.31"),
        lambda node: any(node.inputs[3:]),
        kind="saved-optimized",
    ),
]
