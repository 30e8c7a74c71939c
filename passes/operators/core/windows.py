"""Pools and convolutions with fewer features, or without their operator. A tap is one position of the window."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, attribute, need_dim, wants
from onnxfix.graph.terms import TO_THE_END, Size, Term, const, operands
from onnxfix.graph.windows import WindowAxis
from onnxfix.passes.operators.convolution import cropping
from onnxfix.passes.operators.core import decomposes
from onnxfix.passes.operators.core.shapes import filled, joined
from onnxfix.passes.operators.sliding_windows import (
    MOST_TAPS,
    flat,
    floor_pads,
    need_window,
    padded,
    stated_pads,
    sum_along,
    taps_along,
)
from onnxfix.rewrite import Unsupported


def _is_padded(x: Term, axes: list[WindowAxis]) -> bool:
    return any(pad != 0 for pad in flat(floor_pads(stated_pads(x, axes), axes)))


@decomposes("MaxPool")
def max_pool_by_slices(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write a MaxPool without padding as the maximum of shifted slices, two at a time.

    `explicit-max-pool` takes the padding out first.
    """
    op.opset = 22
    (x,), axes = operands(op, node, 1), need_window(node)
    if not (wants(node, 1) or _is_padded(x, axes)):
        op.caveat("a NaN in a window can give another result than before")
        for at, axis in enumerate(axes, start=2):
            x = functools.reduce(lambda a, b: a.Max(b), taps_along(x, at, axis.kernel, axis.stride, axis.dilation))
        yield x.value


@decomposes("AveragePool")
def average_pool_by_conv(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write an AveragePool without padding as a depthwise Conv, or as a sum of shifted slices.

    `explicit-average-pool` takes the padding out first.
    """
    op.opset = 22
    (x,), axes = operands(op, node, 1), need_window(node)
    if _is_padded(x, axes):
        return
    kernel = [axis.kernel for axis in axes]
    if isinstance(channels := x.size(1), int) and channels:
        weights = const(op, np.full([channels, 1, *kernel], 1 / math.prod(kernel)), x.dtype)
        window = {name: attribute(node, name) for name in ("kernel_shape", "strides", "dilations")}
        yield op.Conv(x, weights, group=channels, **window)
    y: Term = x.widened()
    for position, axis in enumerate(axes, start=2):
        y = sum_along(y, position, axis.kernel, axis.stride, axis.dilation)
    yield (y / math.prod(kernel)).to(x.dtype).value


@decomposes("Conv", opset=22)
def simplify_conv(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Take the padding and the bias out of a Conv, or write it as a MatMul of its taps.

    Some runtimes need equal pads at both ends, or constant weights. The MatMul holds a copy of the input for each tap.
    """
    (x, w, bias), axes = operands(op, node, 3), need_window(node)
    if bias is not None or _is_padded(x, axes):
        y = Term(op, op.like(node, [padded(x, stated_pads(x, axes)), w], pads=None, auto_pad=None)[0])
        yield (y + bias.along(1, x.rank) if bias else y).value
    if (count := math.prod(axis.kernel for axis in axes)) <= MOST_TAPS:
        taps, groups = [padded(x, stated_pads(x, axes))], attribute(node, "group", 1)
        for at, axis in enumerate(axes, start=2):
            taps = [tap for part in taps for tap in taps_along(part, at, axis.kernel, axis.stride, axis.dilation)]
        batch, channels, *sizes = taps[0].sizes
        columns = joined([tap.shaped([batch, channels, 1, math.prod(sizes)]) for tap in taps], 2)
        depth = w.size(1) * count
        rows = w.shaped([groups, w.size(0) // groups, depth])
        y = rows.MatMul(columns.shaped([batch, groups, depth, math.prod(sizes)]))
        y = y.shaped([batch, w.size(0), *sizes])
        yield (y + bias.along(1, x.rank) if bias else y).value


@decomposes("ConvTranspose", opset=22)
def conv_transpose_by_spacing(op: Builder, node: ir.Node) -> ir.Value:
    """Put zeros between the input's elements, one axis at a time, and convolve that with the mirrored filters.

    The padding is worked out from `auto_pad`, `output_padding` and `output_shape`, which runtimes read differently.
    """
    (x, w, bias), axes = operands(op, node, 3), need_window(node)
    extras = attribute(node, "output_padding") or [0] * len(axes)
    wanted = (attribute(node, "output_shape") or [None] * len(axes))[-len(axes) :]
    pads: list[tuple[Size, Size]] = []
    for at, axis, extra, size in zip(itertools.count(2), axes, extras, wanted):
        begin, end = cropping(axis, extra, size)
        if begin + end < 0 and not size:
            raise Unsupported("runtimes disagree on SAME padding where the stride is longer than the kernel")
        if begin + end < 0:  # a larger output than the kernel reaches is filled up at the end
            begin, end = 0, begin + end
        pads.append((axis.extent - 1 - begin, axis.extent - axis.stride - end + extra))
        if axis.stride > 1:
            sizes = x.sizes
            rows, length = math.prod(sizes[: at + 1]), math.prod(sizes[at + 1 :])
            spaced = x.shaped([rows, length]).Concat(filled(x.like(0), [rows, length * (axis.stride - 1)]), axis=1)
            x = spaced.shaped([*sizes[:at], sizes[at] * axis.stride, *sizes[at + 1 :]])
    groups, (channels, filters, *taps) = attribute(node, "group", 1), (need_dim(w.value, at) for at in range(w.rank))
    mirrored = w.shaped([groups, channels // groups, filters, math.prod(taps)]).Slice([-1], [-TO_THE_END], [3], [-1])
    swapped = mirrored.Transpose(perm=[0, 2, 1, 3]).shaped([groups * filters, channels // groups, *taps])
    dilations = [axis.dilation for axis in axes]
    return op.Conv(padded(x, pads), swapped, bias, dilations=dilations, group=groups, kernel_shape=taps)
