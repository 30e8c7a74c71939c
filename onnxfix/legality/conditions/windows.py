"""Convolution and pooling windows."""

import onnx_ir as ir

from onnxfix.graph.windows import WindowAxis, window_axes


def is_dilated(node: ir.Node) -> bool:
    return any(axis.dilation > 1 for axis in window_axes(node))


def skips_the_start(axis: WindowAxis) -> bool:
    """ONNX Runtime splits a negative padding between both ends, where the standard has none."""
    return axis.is_same and bool(min(map(axis.same_total, axis.sizes)) < -1 - (axis.auto_pad == "SAME_LOWER"))
