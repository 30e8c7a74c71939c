"""Quirks of CUDA's kernels for the operators that ONNX Runtime's optimizers write."""

from onnxfix.graph import attribute, type_name
from onnxfix.legality.conditions.operands import fixed
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "com.microsoft::FusedConv",
        "FusedConv has no activation, which CUDA requires",
        Effect.FAILS,
        releases("cuda"),
        lambda node: attribute(node, "activation") is None,
        "No attribute with name:'activation'is defined",
        "saved-optimized",
        example=Example(13, "(float[1, 2, 4, 4] x) => (y) <float[2, 2, 3, 3] w> { y = com.microsoft.FusedConv(x, w) }"),
    ),
    Quirk(
        "com.microsoft::FusedConv",
        "CUDA's FusedConv takes no activation but Relu",
        Effect.FAILS,
        releases("cuda"),
        lambda node: attribute(node, "activation") not in (None, "Relu"),
        "unsupported conv activation mode",
        "saved-optimized",
        example=Example(
            13,
            "(float[1, 2, 4, 4] x) => (y) <float[2, 2, 3, 3] w>"
            ' { y = com.microsoft.FusedConv<activation = "Tanh">(x, w) }',
        ),
    ),
    Quirk(
        "com.microsoft::GroupNorm com.microsoft::SkipGroupNorm",
        "CUDA's GroupNorm takes only channels-last input",
        Effect.FAILS,
        releases("cuda"),
        lambda node: not attribute(node, "channels_last", 1),
        "only the channels_last layout is supported",
        example=Example(
            13,
            "(float[1, 8, 8, 8] x) => (y) <float[8] gamma, float[8] beta>"
            " { y = com.microsoft.GroupNorm<groups = 2, activation = 0, channels_last = 0>(x, gamma, beta) }",
        ),
    ),
    Quirk(
        "com.microsoft::GroupNorm com.microsoft::SkipGroupNorm",
        "CUDA's GroupNorm takes its gamma and beta only in float32",
        Effect.FAILS,
        releases("cuda"),
        lambda node: type_name(node.inputs[1]) not in (None, "float"),
        "GroupNorm only supports gamma and beta in float type",
        example=Example(
            13,
            "(float16[1, 8, 8, 8] x) => (y) <float16[8] gamma, float16[8] beta>"
            " { y = com.microsoft.GroupNorm<groups = 2, activation = 0>(x, gamma, beta) }",
        ),
    ),
    Quirk(
        "com.microsoft::BiasSplitGelu",
        "CUDA's BiasSplitGelu takes only the hidden sizes of Stable Diffusion",
        Effect.FAILS,
        releases("cuda"),
        lambda node: fixed(node, 1, 0) not in (None, 2560, 5120, 6144, 10240, 12288),
        "hidden size should be 2560, 5120, 6144, 10240 or 12288",
        example=Example(13, "(float[1, 2, 8] x) => (y) <float[8] bias> { y = com.microsoft.BiasSplitGelu(x, bias) }"),
    ),
]
