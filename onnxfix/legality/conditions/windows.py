"""Conditions on the windows of convolutions and pools."""

import onnx_ir as ir

from onnxfix.graph.windows import WindowAxis, window_axes


def is_dilated(node: ir.Node) -> bool:
    return any(axis.dilation > 1 for axis in window_axes(node))


def skips_the_start(axis: WindowAxis) -> bool:
    """Whether SAME padding is so negative that ONNX Runtime crops the start of the axis. The standard crops nothing."""
    return axis.is_same and bool(min(map(axis.same_total, axis.sizes)) < -1 - (axis.auto_pad == "SAME_LOWER"))
