"""TensorRT's quirks in pooling, and the limits on windows that pooling and convolutions share."""

import math

import onnx_ir as ir

from onnxfix.graph import attribute, rank
from onnxfix.graph.windows import window_axes
from onnxfix.legality.example import Example
from onnxfix.runtimes.tensorrt.quirks import IMAGE, has_rank, miscomputed, refused

_POOLS = "AveragePool LpPool MaxPool"
_MOST_TAPS = 100_000


def _pads_a_whole_window(node: ir.Node) -> bool:
    return any(max(axis.pads[0], axis.pads[1] + axis.overhang) >= axis.kernel for axis in window_axes(node))


QUIRKS = [
    refused(
        "GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization",
        "needs a spatial axis for a global pool or a normalization of groups",
        has_rank(2),
        Example(21, "(float[2, 4] x) => (y) <float[4] k> { y = GroupNormalization<num_groups = 2>(x, k, k) }"),
    ),
    refused(
        _POOLS,
        "has no dilated pools",
        lambda node: any(dilation != 1 for dilation in attribute(node, "dilations", ())),
        Example(13, f"({IMAGE}) => (y) {{ y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x) }}"),
    ),
    miscomputed(
        _POOLS,
        "keeps a window that ceil_mode starts in the padding",
        lambda node: any(axis.may_start_in_padding for axis in window_axes(node)),
        Example(
            22,
            f"({IMAGE}) => (y) "
            "{ y = MaxPool<kernel_shape = [2, 2], strides = [3, 3], pads = [1, 1, 1, 1], ceil_mode = 1>(x) }",
        ),
    ),
    refused(
        f"{_POOLS} Conv ConvTranspose",
        "slides a window along at most three axes",
        lambda node: (rank(node.inputs[0]) or 0) > 5,
        Example(13, "(float[1, 1, 2, 2, 2, 2] x) => (y) { y = MaxPool<kernel_shape = [2, 2, 2, 2]>(x) }"),
    ),
    refused(
        f"{_POOLS} Conv ConvTranspose",
        f"takes fewer than {_MOST_TAPS:,} taps in a window of an image",
        lambda node: len(axes := window_axes(node)) < 3 and math.prod(axis.kernel for axis in axes) >= _MOST_TAPS,
        Example(13, "(float[1, 1, 400, 400] x) => (y) { y = AveragePool<kernel_shape = [400, 400]>(x) }"),
    ),
    refused(
        "AveragePool",
        "refuses an AveragePool whose padding is as wide as its window",
        lambda node: not attribute(node, "count_include_pad") and _pads_a_whole_window(node),
        Example(13, f"({IMAGE}) => (y) {{ y = AveragePool<kernel_shape = [2, 2], pads = [2, 2, 2, 2]>(x) }}"),
    ),
]
