"""A rewrite for convolutions with more than three spatial axes."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, attribute, need_dim, need_rank
from onnxfix.graph.terms import Term, operands
from onnxfix.graph.values import Array
from onnxfix.graph.windows import WindowAxis
from onnxfix.passes.operators.convolution import cropping
from onnxfix.passes.operators.sliding_windows import need_window
from onnxfix.rewrite import Unsupported, rewrites

_KEPT_AXES = 3  # the number of spatial axes that the new convolution has
_LARGEST_TABLE = 2**24
_PER_AXIS_ATTRIBUTES = ("dilations", "kernel_shape", "output_padding", "strides")


@rewrites("Conv", "ConvTranspose", opset=22)
def convolve_three_axes(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Convolve along the last three axes, with the other axes' taps as channels and their positions as a batch.

    cuDNN convolves along at most three axes. The rewrite holds the input in memory once for each kernel position (tap)
    along the other axes.
    """
    if need_rank(node.inputs[1], "weights") <= 2 + _KEPT_AXES:
        return
    x, weights, bias = operands(op, node, 3)
    axes, is_transposed = need_window(node), node.op_type == "ConvTranspose"
    if "output_shape" in node.attributes:
        raise Unsupported("its padding follows from output_shape")
    extras = attribute(node, "output_padding") or [0] * len(axes)
    sizes = [need_dim(x.value, 2 + position) for position in range(len(axes) - _KEPT_AXES)]
    per_axis = [_input_positions(*one, is_transposed) for one in zip(axes, sizes, extras, strict=False)]
    table = _merged_positions(per_axis, sizes)
    (positions, taps), (batch, channels), rest = table.shape, x.sizes[:2], x.sizes[-_KEPT_AXES:]

    rows = x.shaped([batch, channels, math.prod(sizes), math.prod(rest)])
    windows: Term = rows.Pad([0, 0, 0, 0, 0, 0, 1, 0]).Gather(table, axis=2).Transpose(perm=[0, 2, 1, 3, 4])
    (first, second), kernel = weights.sizes[:2], weights.sizes[-_KEPT_AXES:]
    if is_transposed:
        weights = weights.shaped([first, second, taps, math.prod(kernel)]).Transpose(perm=[0, 2, 1, 3])
    weights = weights.shaped([first * taps, second, *kernel] if is_transposed else [first, second * taps, *kernel])
    kept = {name: listed[-_KEPT_AXES:] for name in _PER_AXIS_ATTRIBUTES if (listed := attribute(node, name))}
    if pads := attribute(node, "pads"):
        kept["pads"] = pads[len(sizes) : len(axes)] + pads[-_KEPT_AXES:]
    y = Term(op, op.like(node, [windows.shaped([batch * positions, channels * taps, *rest]), weights, bias], **kept)[0])
    _, features, *inner = y.sizes
    y = y.shaped([batch, positions, features, math.prod(inner)]).Transpose(perm=[0, 2, 1, 3])
    yield y.shaped([batch, features, *map(len, per_axis), *inner]).value


def _input_positions(axis: WindowAxis, size: int, output_padding: int, is_transposed: bool) -> Array:
    """The input position that each output position and kernel tap reads. It is negative where they read padding."""
    if size * axis.stride * axis.extent + sum(axis.pads) > _LARGEST_TABLE:
        raise Unsupported("its first spatial axes are too long")
    offsets = np.arange(axis.kernel) * axis.dilation
    if is_transposed:
        begin, end = cropping(axis, output_padding, None)
        count = (size - 1) * axis.stride + axis.extent + output_padding - begin - end
        at, remainder = np.divmod(np.arange(count)[:, None] + begin - offsets, axis.stride)
        return np.where((remainder == 0) & (at < size), at, -1)
    begin, end = axis.pads_at(size)
    at = np.arange(-begin, size + end - axis.extent + 1, axis.stride)[:, None] + offsets
    return np.where(at < size, at, -1)


def _merged_positions(per_axis: list[Array], sizes: list[int]) -> Array:
    """Combine the axes' tables into one for the flattened axes. -1 selects the row of zeros appended to the input."""
    if math.prod(sources.size for sources in per_axis) > _LARGEST_TABLE:
        raise Unsupported("its first spatial axes are too long")
    table = np.zeros((1, 1), np.int64)
    for sources, size in zip(per_axis, sizes, strict=True):
        outer, inner = table[:, None, :, None], sources[None, :, None, :]
        table = np.where((outer < 0) | (inner < 0), -1, outer * size + inner).reshape(len(table) * len(sources), -1)
    return table
