"""Quirks of the operators that ONNX Runtime's optimizers write."""

from onnxfix.graph import attribute, stored_tensor, type_name, wants
from onnxfix.targets.ort.quirks.operands import fixed, has_input
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Quirk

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
        runtimes("cpu", last="1.29"),
        lambda node: attribute(node, "activation") == "HardSwish",
        "GetFusedActivationAttr(info, activation_).IsOK() was false",
        "saved-optimized",
    ),
    Quirk(
        "com.microsoft::FusedConv",
        "the CPU optimizer mishandles FusedConv's residual input",
        Effect.WRONG,
        runtimes("cpu", last="1.26"),
        lambda node: has_input(node, 2) and has_input(node, 3),  # without a bias, the NCHWc layout leaves it alone
        kind="saved-optimized",
    ),
    Quirk(
        "com.microsoft::SkipSimplifiedLayerNormalization",
        "the CPU mishandles the bias of SkipSimplifiedLayerNormalization",
        Effect.WRONG,
        runtimes("cpu", last="1.19"),
        lambda node: has_input(node, 3),
    ),
    Quirk(
        "com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization",
        "the kernel leaves its mean and inv_std_var outputs unwritten",
        Effect.WRONG,
        runtimes(last="1.29"),
        lambda node: wants(node, 1) or wants(node, 2),
    ),
    Quirk(
        "com.microsoft::GroupNorm com.microsoft::SkipGroupNorm",
        "CUDA's GroupNorm takes only channels-last input",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: not attribute(node, "channels_last", 1),
        "only the channels_last layout is supported",
    ),
    Quirk(
        "com.microsoft::GroupNorm com.microsoft::SkipGroupNorm",
        "CUDA's GroupNorm takes its gamma and beta only in float32",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: type_name(node.inputs[1]) not in (None, "float"),
        "GroupNorm only supports gamma and beta in float type",
    ),
    Quirk(
        "com.microsoft::BiasSplitGelu",
        "CUDA's BiasSplitGelu takes only the hidden sizes of Stable Diffusion",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: fixed(node, 1, 0) not in (None, 2560, 5120, 6144, 10240, 12288),
        "hidden size should be 2560, 5120, 6144, 10240 or 12288",
    ),
    Quirk(
        "com.microsoft::ExpandDims",
        "a constant axis for ExpandDims can crash the process",
        Effect.FAILS,
        runtimes(last="1.27"),
        lambda node: stored_tensor(node.inputs[1]) is not None,
    ),
]
