"""The checks of input sizes that kernels make at run time, and that shape inference does not make."""

import math
from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph import attribute, dims, op_name, rank
from onnxfix.graph.values import contents
from onnxfix.legality.conditions.operands import differ, fixed

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear", "com.microsoft::QuantizeLinear", "com.microsoft::DequantizeLinear")


def error_when_run(node: ir.Node) -> str | None:
    """Why the node must fail at run time, judging by its static sizes. None if they show no error."""
    check = _CHECKS.get(op_name(node))
    return check(node) if check and len(node.inputs) > 1 and node.outputs else None


def _elements(value: ir.Value | None) -> int | None:
    shape = dims(value)
    sizes = [size for size in shape or () if isinstance(size, int)]
    return math.prod(sizes) if shape is not None and len(sizes) == len(shape) else None


def _reshape(node: ir.Node) -> str | None:
    before, after = _elements(node.inputs[0]), _elements(node.outputs[0])
    return f"{before} elements cannot become {after}" if differ(before, after) else None


def _convolution(node: ir.Node) -> str | None:
    groups, whole, per_group = attribute(node, "group", 1), fixed(node, 1, 0), fixed(node, 1, 1)
    grouped = per_group * groups if per_group is not None and isinstance(groups, int) else None
    in_channels, out_channels = (grouped, whole) if node.op_type == "Conv" else (whole, grouped)
    if differ(channels := fixed(node, 0, 1), in_channels):
        return f"it gets {channels} channels, and its weight is for {in_channels}"
    biases = _elements(node.inputs[2]) if len(node.inputs) > 2 else None
    return f"it has {biases} biases for {out_channels} channels" if differ(biases, out_channels) else None


def _channel_norm(node: ir.Node) -> str | None:
    channels = fixed(node, 0, 1)
    counts = (fixed(node, position, 0) for position in range(1, len(node.inputs)))
    misfit = next((count for count in counts if differ(count, channels)), None)
    return None if misfit is None else f"it gets {channels} channels, and its parameters are for {misfit}"


def _prelu(node: ir.Node) -> str | None:
    if (node.version or 1) < 7:  # before opset 7, the slope applies to the channel axis
        return None
    pairs = [(fixed(node, 0, -back), fixed(node, 1, -back)) for back in range(1, (rank(node.inputs[1]) or 0) + 1)]
    is_broken = any(differ(*pair) and 1 not in pair for pair in pairs)
    return "its slope cannot be broadcast to its input" if is_broken else None


def _gemm(node: ir.Node) -> str | None:
    axes = rank(node.inputs[2]) if len(node.inputs) > 2 else None
    pairs = zip(reversed(dims(node.outputs[0]) or ()), (fixed(node, 2, -1), fixed(node, 2, -2)), strict=False)
    misfits = any(isinstance(size, int) and bias not in (None, 1, size) for size, bias in pairs)
    has_too_many = (axes or 0) > (rank(node.outputs[0]) or 2)  # a batched Gemm's result has more than two
    return "its bias cannot be broadcast to its result" if misfits or has_too_many else None


def _quantizer(node: ir.Node) -> str | None:
    axis, axes, scales = attribute(node, "axis", 1), rank(node.inputs[0]), _elements(node.inputs[1])
    if attribute(node, "block_size") or rank(node.inputs[1]) != 1 or scales in (None, 1):
        return None
    if axes is None or not isinstance(axis, int):
        return None
    if not -axes <= axis < axes:
        return f"its input has no axis {axis}"
    size = fixed(node, 0, axis)
    return f"it has {scales} scales for the {size} elements of axis {axis}" if differ(scales, size) else None


def _gather(node: ir.Node) -> str | None:
    axis, indices = attribute(node, "axis", 0), contents(node.inputs[1])
    size = fixed(node, 0, axis) if isinstance(axis, int) else None
    if size is None or indices is None or indices.dtype.kind != "i":
        return None
    beyond = indices[(indices >= size) | (indices < -size)]
    return f"its index {beyond[0]} lies outside an axis of {size}" if beyond.size else None


_CHECKS: dict[str, Callable[[ir.Node], str | None]] = {
    "BatchNormalization": _channel_norm,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "Gather": _gather,
    "GatherElements": _gather,
    "Gemm": _gemm,
    "InstanceNormalization": _channel_norm,
    "PRelu": _prelu,
    "Reshape": _reshape,
    **dict.fromkeys(QUANTIZERS, _quantizer),
}
