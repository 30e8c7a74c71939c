"""Helpers for padding and sliding windows that the rewrites of pooling, convolution and LRN share.

A tap is one position of the window.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxfix.graph.terms import TO_THE_END, Size, Term, at_least
from onnxfix.graph.windows import WindowAxis, window_axes
from onnxfix.rewrite import Unsupported

Pads = list[tuple[Size, Size]]  # the amounts before and after each spatial axis

MOST_TAPS = 64  # each costs a Slice and an Add


def need_window(node: ir.Node) -> list[WindowAxis]:
    if not (axes := window_axes(node)):
        raise Unsupported("the shape of its window is unknown, or its attributes do not fit it")
    return axes


def stated_pads(x: Term, axes: Sequence[WindowAxis]) -> Pads:
    """The padding that the node asks for, with `auto_pad` worked out."""
    return [
        axis.split(at_least(axis.same_total(x.size(position)), 0)) if axis.is_same else axis.pads
        for position, axis in enumerate(axes, start=2)
    ]


def floor_pads(pads: Pads, axes: Sequence[WindowAxis]) -> Pads:
    """The padding with which `ceil_mode=0` gives the same windows as the node's own `ceil_mode`."""
    return [
        (begin, min(axis.pads[1] + axis.overhang, axis.extent - 1) if axis.ceil_mode and not axis.is_same else end)
        for (begin, end), axis in zip(pads, axes, strict=True)
    ]


def flat(pads: Pads) -> list[Size]:
    return [begin for begin, _ in pads] + [end for _, end in pads]


def padded(x: Term, pads: Pads, fill: float = -0.0) -> Term:
    """Pad the spatial axes.

    The default is -0.0, because ONNX Runtime folds a Pad with 0.0 into the next pool, which changes its divisor.
    """
    return x if all(pad == 0 for pad in flat(pads)) else x.Pad(flat([(0, 0), (0, 0), *pads]), fill)


def taps_along(x: Term, axis: int, kernel: int, stride: int = 1, dilation: int = 1) -> Iterator[Term]:
    """For each tap of an unpadded window, the slice of `x` that it reads along one axis."""
    if kernel > MOST_TAPS:
        raise Unsupported(f"a window of {kernel} would take more than {MOST_TAPS} slices")
    return (
        x.Slice([tap * dilation], [(tap - kernel + 1) * dilation or TO_THE_END], [axis], [stride])
        for tap in range(kernel)
    )


def sum_along(x: Term, axis: int, kernel: int, stride: int = 1, dilation: int = 1) -> Term:
    return functools.reduce(operator.add, taps_along(x, axis, kernel, stride, dilation))


def window_means(x: Term, pads: Pads, axes: Sequence[WindowAxis]) -> Term:
    """The mean under each window, with the padding counted as zeros."""
    x = padded(x, pads)
    kernel = [axis.kernel for axis in axes]
    if len(axes) <= 3 and x.dtype == ir.DataType.FLOAT and all(axis.dilation == 1 for axis in axes):
        return x.AveragePool(kernel_shape=kernel, strides=[axis.stride for axis in axes])
    for position, axis in enumerate(axes, start=2):
        x = sum_along(x, position, axis.kernel, axis.stride, axis.dilation)
    return x / math.prod(kernel)
