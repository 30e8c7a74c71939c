"""Rewrites for MaxPool, AveragePool, LpPool and MaxUnpool. A tap is one position of the window.

Most replace `auto_pad` and `ceil_mode` by explicit padding, on which all runtimes and releases agree.
"""

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, attributes, wants
from onnxfix.graph.terms import Size, Term, const, count_to, operands
from onnxfix.graph.windows import WindowAxis
from onnxfix.legality.conditions.types import compares_doubles_as_floats
from onnxfix.passes.operators.lp_norm import power, root
from onnxfix.passes.operators.sliding_windows import (
    MOST_TAPS,
    Pads,
    flat,
    floor_pads,
    need_window,
    padded,
    stated_pads,
    taps_along,
    window_means,
)
from onnxfix.rewrite import Unsupported, rewrites
from onnxfix.rewrite.pass_forms import goes_first


def _read_pool(op: Builder, node: ir.Node) -> tuple[Term, list[WindowAxis]]:
    """The input and the window. No opset conversion is needed: opset 22 only clarified what `ceil_mode` means."""
    op.opset = 22
    return operands(op, node, 1)[0], need_window(node)


@rewrites("MaxPool")
def explicit_max_pool(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Spell out the padding that MaxPool's `auto_pad` or `ceil_mode` stands for, if need be as a Pad.

    ONNX Runtime computes these paddings wrongly in several cases, such as SAME with dilations, and refuses padding as
    large as the kernel. Explicit amounts avoid that computation.
    """
    x, axes = _read_pool(op, node)
    pads = floor_pads(stated_pads(x, axes), axes)
    if all(isinstance(pad, int) and pad < axis.kernel for pad, axis in zip(flat(pads), axes * 2, strict=True)):
        yield op.like(node, pads=flat(pads), auto_pad=None, ceil_mode=None)
    if wants(node, 1):
        raise Unsupported("padding its input would shift the indices that it returns")
    # The pads are built again, because two alternatives must not share nodes.
    pads = floor_pads(stated_pads(x, axes), axes)
    floats = x if x.dtype.is_floating_point() else x.widened()
    window = {name: attribute(node, name) for name in ("kernel_shape", "strides", "dilations")}
    yield padded(floats, pads, -math.inf).MaxPool(**window).to(x.dtype).value


@rewrites("MaxPool")
def max_pool_by_comparison(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Find the maximum of each window and its index with a Gather and a comparison for each tap of each axis.

    With indices or dilations, CUDA's kernel rounds the running maximum to float32, and so picks wrongly among close
    float64 values. WebGPU's kernel returns no indices.
    """
    if not (compares_doubles_as_floats(node) or wants(node, 1)):
        return
    x, axes = _read_pool(op, node)
    if sum(axis.kernel for axis in axes) > MOST_TAPS:
        raise Unsupported(f"its window has more than {MOST_TAPS} taps")
    pads = floor_pads(stated_pads(x, axes), axes)
    best, index = x, count_to(op, math.prod(x.sizes))
    if attribute(node, "storage_order"):
        mirrored = [0, 1, *range(x.rank - 1, 1, -1)]
        index = index.shaped([x.size(axis) for axis in mirrored]).Transpose(perm=mirrored)
    else:
        index = index.shaped(x.sizes)
    # The last axis goes first, so that the first of equal values wins.
    for position, axis, (begin, end) in reversed(list(zip(range(2, x.rank), axes, pads, strict=True))):
        size = x.size(position)
        starts = count_to(op, (size + begin + end - axis.extent) // axis.stride + 1) * axis.stride - begin
        first = (starts < 0).Where((starts + begin * axis.dilation) % axis.dilation, starts)
        values, places = best, index
        best, index = values.Gather(first, axis=position), places.Gather(first, axis=position)
        for offset in range(axis.dilation, axis.extent, axis.dilation):
            at = starts + offset
            at = ((at < 0) | (at > size - 1)).Where(first, at)
            tap = values.Gather(at, axis=position)
            wins = tap > best
            best, index = wins.Where(tap, best), wins.Where(places.Gather(at, axis=position), index)
    yield [best.value, index.value]


@rewrites("AveragePool")
def explicit_average_pool(op: Builder, node: ir.Node) -> ir.Value:
    """Average over a padded input, and correct the divisor of the windows at the border.

    A window that `ceil_mode` pushes beyond the padding is divided by what it covers, as in PyTorch and ONNX Runtime
    1.29. PyTorch has no dilations here; with them it is divided by the whole kernel, as in ONNX's conformance tests.
    """
    x, axes = _read_pool(op, node)
    stated = stated_pads(x, axes)
    pads = floor_pads(stated, axes)
    y = window_means(x.widened(), pads, axes)
    if not attribute(node, "count_include_pad"):
        y = _with_corrected_divisor(y, x, pads, [(0, 0)] * len(axes), axes)
    elif all(axis.dilation == 1 for axis in axes):
        y = _with_corrected_divisor(y, x, pads, stated, axes)
    return y.to(x.dtype).value


def _with_corrected_divisor(means: Term, x: Term, pads: Pads, counted: Pads, axes: Sequence[WindowAxis]) -> Term:
    """Rescale means over the whole kernel to means over the input and the `counted` padding."""
    for position, (axis, used, (before, behind)) in enumerate(zip(axes, pads, counted, strict=True), start=2):
        if used != (before, behind):
            starts = count_to(x.op, means.size(position)) * axis.stride - used[0]
            taps = starts.Unsqueeze([1]) + const(x.op, range(0, axis.extent, axis.dilation))
            inside = ((taps > -1 - before) & (taps < x.size(position) + behind)).to(means.dtype)
            means = means * (axis.kernel / inside.ReduceSum([1], keepdims=0)).along(position, len(axes) + 2)
    return means


@rewrites("LpPool")
def lp_pool_by_average(op: Builder, node: ir.Node) -> ir.Value:
    """Write LpPool as the root of a window's sum of powers.

    CUDA has no LpPool, but it has the AveragePool that sums a window. It also fires on the paddings that ONNX Runtime
    works out wrongly.
    """
    x, axes = _read_pool(op, node)
    p = attribute(node, "p", 2)
    means = window_means(power(x.widened(), p), floor_pads(stated_pads(x, axes), axes), axes)
    return root(means * math.prod(axis.kernel for axis in axes), p).to(x.dtype).value


@rewrites("MaxUnpool", opset=22)
def unpool_by_scatter(op: Builder, node: ir.Node) -> ir.Value:
    """Write MaxUnpool as a scatter into zeros.

    CUDA has no MaxUnpool, so a decoder such as SegNet's would go through the CPU at every stage.
    """
    x, indices, output_shape = operands(op, node, 3)
    axes = need_window(node)
    sizes: list[Size] = [x.size(0), x.size(1)]
    sizes += [(x.size(i) - 1) * axis.stride - sum(axis.pads) + axis.kernel for i, axis in enumerate(axes, start=2)]
    if output_shape is not None:
        sizes = [output_shape.element(position) for position in range(len(sizes))]
    zeros = const(op, 0, x.dtype).Expand([math.prod(sizes)])
    return zeros.ScatterElements(indices.Reshape([-1]), x.Reshape([-1])).shaped(sizes).value


@rewrites("MaxPool")
def dilated_max_pool_by_slices(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Take the maximum over shifted slices of the padded input, one axis at a time.

    TensorRT's pools have no dilations, and at most three spatial axes.
    """
    x, axes = _read_pool(op, node)
    if len(axes) > 3 or any(axis.dilation > 1 for axis in axes):
        op.caveat("a NaN in a window can give another result than before")
        y = padded(x if x.dtype.is_floating_point() else x.widened(), floor_pads(stated_pads(x, axes), axes), -math.inf)
        for position, axis in enumerate(axes, start=2):
            y = y.emit("Max", *taps_along(y, position, axis.kernel, axis.stride, axis.dilation))
        yield y.to(x.dtype).value


@goes_first
@rewrites("MaxPool")
def drop_unused_indices(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Leave out the indices that nothing reads, and their `storage_order`.

    WebGPU's MaxPool refuses both.
    """
    if not wants(node, 1) and (len(node.outputs) > 1 or attribute(node, "storage_order")):
        op.caveat("a NaN in a window can give another result than before")
        yield op.emit(node.op_type, node.inputs, attributes(node, "storage_order"))
