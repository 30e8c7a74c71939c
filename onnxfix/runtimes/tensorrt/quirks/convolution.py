"""TensorRT's quirks in ConvTranspose."""

import onnx_ir as ir

from onnxfix.graph import attribute
from onnxfix.graph.windows import window_axes
from onnxfix.legality.example import Example
from onnxfix.runtimes.tensorrt.quirks import IMAGE, refused


def _has_unsupported_output_shape(node: ir.Node) -> bool:
    """TensorRT pads the end to reach output_shape, unless so much is missing that the start needs padding too."""
    axes, wanted = window_axes(node), attribute(node, "output_shape", [])
    extra = attribute(node, "output_padding") or [0] * len(axes)
    return any(
        axis.size is None or length - ((axis.size - 1) * axis.stride + axis.extent + more) > 1
        for axis, length, more in zip(axes, wanted[-len(axes) :], extra, strict=False)
    )


QUIRKS = [
    refused(
        "ConvTranspose",
        "builds no ConvTranspose that has both strides and dilations",
        lambda node: all(max(attribute(node, name) or [1]) > 1 for name in ("strides", "dilations")),
        Example(
            13,
            f"({IMAGE}) => (y) <float[2, 1, 2, 2] w> "
            "{ y = ConvTranspose<strides = [2, 2], dilations = [2, 2]>(x, w) }",
        ),
    ),
    refused(
        "ConvTranspose",
        "takes ConvTranspose's output_shape only for fixed sizes, and no larger than its windows reach",
        _has_unsupported_output_shape,
        Example(
            13,
            "(float[1, 1, h, h] x) => (y) <float[1, 1, 3, 3] w> "
            "{ y = ConvTranspose<strides = [2, 2], output_shape = [6, 6]>(x, w) }",
        ),
    ),
]
