"""The WebGPU provider's quirks in convolutions."""

import onnx_ir as ir

from onnxfix.graph import attribute, rank, type_name
from onnxfix.graph.windows import window_axes
from onnxfix.legality.conditions.operands import fixed, has_input
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import CONV_CHANNELS
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

_LARGEST_EXACT_FLOAT16 = 2048  # float16 skips integers beyond it


def _reads_channels_in_threes(conv: ir.Node) -> bool:
    """The shader for three channels at a time divides the channel by 4, so it is right only for exactly three.

    A pointwise Conv runs as a MatMul, and is not affected.
    """
    outputs, channels = fixed(conv, 1, 0), fixed(conv, 1, 1)
    if not (outputs and channels) or rank(conv.inputs[1]) not in (3, 4) or attribute(conv, "group", 1) != 1:
        return False
    axes = window_axes(conv)
    is_pointwise = bool(axes) and all(axis.kernel == axis.stride == 1 and not any(axis.pads) for axis in axes)
    return channels > 3 and channels % 3 == 0 and channels % 4 != 0 and outputs % 4 == 0 and not is_pointwise


def _has_positions_beyond_float16(deconv: ir.Node) -> bool:
    axes = window_axes(deconv)
    is_long = (
        axis.size is None or (axis.size - 1) * axis.stride + axis.extent > _LARGEST_EXACT_FLOAT16 for axis in axes
    )
    return type_name(deconv.inputs[0]) == "float16" and (not axes or any(is_long))


QUIRKS = [
    Quirk(
        "com.microsoft::FusedConv",
        "WebGPU's FusedConv does not add its fourth input",
        Effect.WRONG,
        releases("webgpu"),
        lambda node: has_input(node, 3),
        example=Example(
            13,
            "(float[1, 2, 3, 3] x) => (y) <float[2, 2, 1, 1] w, float[2] b>"
            ' { y = com.microsoft.FusedConv<activation = "Relu">(x, w, b, x) }',
        ),
    ),
    Quirk(
        "Conv com.microsoft::FusedConv",
        "WebGPU's Conv reads the wrong channels if their number is a multiple of 3 above 3, and none of 4",
        Effect.WRONG,
        releases("webgpu"),
        _reads_channels_in_threes,
        kind=CONV_CHANNELS,
        example=Example(13, "(float[1, 9, 16] x) => (y) <float[8, 9, 3] w> { y = Conv(x, w) }"),
    ),
    Quirk(
        "Conv com.microsoft::FusedConv",
        "WebGPU convolves a volume only without groups",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: rank(node.inputs[1]) == 5 and attribute(node, "group", 1) > 1,
        "Conv3D does not support grouped convolution",
        example=Example(13, "(float[1, 4, 3, 3, 3] x) => (y) <float[2, 2, 2, 2, 2] w> { y = Conv<group = 2>(x, w) }"),
    ),
    Quirk(
        "Conv com.microsoft::FusedConv",
        "WebGPU convolves along at most three axes",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: (rank(node.inputs[1]) or 0) > 5,
        "Only Conv1d, Conv2d, and Conv3d are supported",
        example=Example(13, "(float[1, 1, 2, 2, 2, 2] x) => (y) <float[1, 1, 2, 2, 2, 2] w> { y = Conv(x, w) }"),
    ),
    Quirk(
        "ConvTranspose",
        "WebGPU's ConvTranspose computes positions in float16, and is wrong beyond the 2,048th",
        Effect.WRONG,
        releases("webgpu"),
        _has_positions_beyond_float16,
        example=Example(
            13, "(float16[1, 2, t] x) => (y) <float16[2, 2, 4] w> { y = ConvTranspose<strides = [2]>(x, w) }", t=1500
        ),
    ),
    Quirk(
        "ConvTranspose",
        "WebGPU's ConvTranspose takes no volume",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: (rank(node.inputs[1]) or 0) > 4,
        "Only Conv2d or Conv1d are supported",
        example=Example(13, "(float[1, 2, 2, 2, 2] x) => (y) <float[2, 1, 2, 2, 2] w> { y = ConvTranspose(x, w) }"),
    ),
]
