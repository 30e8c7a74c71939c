"""What TensorRT's pools and convolutions lack."""

import math

import onnx_ir as ir

from onnxfix.graph import attribute, rank
from onnxfix.graph.windows import window_axes
from onnxfix.legality.example import Example
from onnxfix.runtimes.tensorrt.quirks.common import misread, refused

_IMAGE = "float[1, 2, 5, 5] x"
_POOLS = "AveragePool LpPool MaxPool"
_MOST_TAPS = 100_000


def _pads_a_whole_window(node: ir.Node) -> bool:
    return any(max(axis.pads[0], axis.pads[1] + axis.overhang) >= axis.kernel for axis in window_axes(node))


def _has_unfit_output_shape(node: ir.Node) -> bool:
    """It pads the end by what is missing, unless that is so much that half of it would fall before the start."""
    axes, wanted = window_axes(node), attribute(node, "output_shape", [])
    extra = attribute(node, "output_padding") or [0] * len(axes)
    return any(
        axis.size is None or length - ((axis.size - 1) * axis.stride + axis.extent + more) > 1
        for axis, length, more in zip(axes, wanted[-len(axes) :], extra, strict=False)
    )


QUIRKS = [
    refused(
        _POOLS,
        "has no dilated pools",
        lambda node: any(dilation != 1 for dilation in attribute(node, "dilations", ())),
        Example(13, f"({_IMAGE}) => (y) {{ y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x) }}"),
    ),
    refused(
        f"{_POOLS} Conv ConvTranspose",
        "slides a window along at most three axes",
        lambda node: (rank(node.inputs[0]) or 0) > 5,
        Example(13, "(float[1, 1, 2, 2, 2, 2] x) => (y) { y = MaxPool<kernel_shape = [2, 2, 2, 2]>(x) }"),
    ),
    misread(
        _POOLS,
        "keeps a window that ceil_mode starts in the padding",
        lambda node: any(axis.may_start_in_padding for axis in window_axes(node)),
        Example(
            22,
            f"({_IMAGE}) => (y) "
            "{ y = MaxPool<kernel_shape = [2, 2], strides = [3, 3], pads = [1, 1, 1, 1], ceil_mode = 1>(x) }",
        ),
    ),
    refused(
        "AveragePool",
        "refuses an AveragePool whose padding is as wide as its window",
        lambda node: not attribute(node, "count_include_pad") and _pads_a_whole_window(node),
        Example(13, f"({_IMAGE}) => (y) {{ y = AveragePool<kernel_shape = [2, 2], pads = [2, 2, 2, 2]>(x) }}"),
    ),
    refused(
        "ConvTranspose",
        "builds no ConvTranspose that has both strides and dilations",
        lambda node: all(max(attribute(node, name) or [1]) > 1 for name in ("strides", "dilations")),
        Example(
            13,
            f"({_IMAGE}) => (y) <float[2, 1, 2, 2] w> "
            "{ y = ConvTranspose<strides = [2, 2], dilations = [2, 2]>(x, w) }",
        ),
    ),
    refused(
        "ConvTranspose",
        "takes ConvTranspose's output_shape only for fixed sizes, and no larger than its windows reach",
        _has_unfit_output_shape,
        Example(
            13,
            "(float[1, 1, h, h] x) => (y) <float[1, 1, 3, 3] w> "
            "{ y = ConvTranspose<strides = [2, 2], output_shape = [6, 6]>(x, w) }",
        ),
    ),
    refused(
        f"{_POOLS} Conv ConvTranspose",
        f"takes fewer than {_MOST_TAPS:,} taps in a window of an image",
        lambda node: len(axes := window_axes(node)) < 3 and math.prod(axis.kernel for axis in axes) >= _MOST_TAPS,
        Example(13, "(float[1, 1, 400, 400] x) => (y) { y = AveragePool<kernel_shape = [400, 400]>(x) }"),
    ),
]
