"""Opset steps for Pad, and for the padding and dilations of pooling operators."""

import math

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dims, inputs, need_rank
from onnxfix.graph.terms import size
from onnxfix.graph.windows import window_axes
from onnxfix.passes.versions.shared_steps import counted_from_front, folded, listed, one_hot, without
from onnxfix.rewrite import Step, Unsupported


def pads_of_every_axis(op: Builder, node: ir.Node) -> ir.Value:
    """The `pads` that a Pad would have without its `axes`."""
    x, pads, _, axes = inputs(node, 4)
    if axes is None:
        return folded(op, pads)
    count = need_rank(x)
    if (known := listed(axes)) is None:
        spread = op.Mul(op.Reshape(pads, [2, -1, 1]), one_hot(op, axes, count))
        return op.Reshape(op.ReduceSum(spread, [1]), [-1])
    places = {axis: place for place, axis in enumerate(counted_from_front(known, x))}
    sources = [places[a] + side * len(known) if a in places else -1 for side in (0, 1) for a in range(count)]
    return folded(op, op.Gather(op.Concat(pads, [0], axis=0), sources))


def _pad_without_axes(op: Builder, node: ir.Node) -> Outputs | None:
    x, _, filler, axes = inputs(node, 4)
    return None if axes is None else op.like(node, [x, pads_of_every_axis(op, node), filler])


def _wrap_by_gathering(op: Builder, node: ir.Node) -> Outputs | None:
    if attribute(node, "mode") != "wrap":
        return None
    x: ir.Value = inputs(node, 4)[0]
    y, count, pads = x, need_rank(x), pads_of_every_axis(op, node)
    known = listed(pads)
    added = op.Div(op.Add(op.Abs(pads), pads), 2)
    cropped = op.Sub(added, pads)  # negative pads take effect first
    for axis in range(count):
        if known and known[axis] == known[axis + count] == 0:
            continue
        before, after, first, cut = (op.Gather(p, a) for p in (added, cropped) for a in (axis, axis + count))
        period = op.Sub(op.Gather(op.Shape(x), axis), op.Add(first, cut))
        positions = op.Range(op.Neg(before), op.Add(period, after), 1)
        y = op.Gather(y, folded(op, op.Add(_wrapped(op, positions, period, before), first)), axis=axis)
    return y


def _wrapped(op: Builder, positions: ir.Value, period: ir.Value, reach: ir.Value) -> ir.Value:
    """`positions % period`, for positions of at least `-reach`. More runtimes have Div than Mod."""
    non_negative = op.Add(positions, op.Mul(reach, period))
    return op.Sub(non_negative, op.Mul(op.Div(non_negative, period), period))


def _without_unit_dilations(op: Builder, node: ir.Node) -> Outputs | None:
    return without(op, node, "dilations") if set(attribute(node, "dilations", ())) <= {1} else None


def _average_without_dilations(op: Builder, node: ir.Node) -> Outputs | None:
    if any(axis.is_same and min(map(axis.same_total, axis.sizes)) < 0 for axis in window_axes(node)):
        raise Unsupported("before opset 19, ONNX Runtime mishandles SAME padding where a stride steps over the end")
    return _without_unit_dilations(op, node)


def _axes_with_a_window_in_the_padding(node: ir.Node) -> list[int]:
    """The spatial axes on which `ceil_mode` can add a window that starts beyond the input."""
    if not attribute(node, "ceil_mode") or attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return []
    kernel = attribute(node, "kernel_shape")
    count = len(kernel)
    strides, dilations = (attribute(node, name) or [1] * count for name in ("strides", "dilations"))
    pads, sizes = attribute(node, "pads") or [0] * 2 * count, (dims(node.inputs[0]) or [None] * count)[-count:]

    def overhangs(axis: int) -> bool:
        span, stride, size = (kernel[axis] - 1) * dilations[axis] + 1, strides[axis], sizes[axis]
        if not isinstance(size, int):
            return bool(pads[axis + count] + stride > span)
        end = size + pads[axis]
        return bool(math.ceil((end + pads[axis + count] - span) / stride) * stride >= end)

    return list(filter(overhangs, range(count)))


def _cut_window_in_the_padding(op: Builder, node: ir.Node) -> Outputs | None:
    """Slice off a last window that starts in the padding.

    Opset 22 drops that window. In older opsets, whether ONNX Runtime drops it depends on the release.
    """
    if not (axes := _axes_with_a_window_in_the_padding(node)):
        return None
    (x,), pads, strides = inputs(node, 1), attribute(node, "pads"), attribute(node, "strides")
    before, steps = [pads[a] if pads else 0 for a in axes], [strides[a] if strides else 1 for a in axes]
    counts = [(size(op, x, a + 2) + (pad + step - 1)) // step for a, pad, step in zip(axes, before, steps, strict=True)]
    pooled = op.like(node)
    return [op.Slice(y, [0] * len(axes), counts, [axis + 2 for axis in axes]) for y in pooled if y.name != ""]


def _refuse_window_in_the_padding(op: Builder, node: ir.Node) -> None:
    if _axes_with_a_window_in_the_padding(node):
        raise Unsupported(f"from opset 22 on, {node.op_type} drops a last window that starts in the padding")


STEPS = [
    Step("MaxPool", 10, down=_without_unit_dilations),
    Step("LpPool", 18, down=_without_unit_dilations),
    Step("Pad", 18, down=_pad_without_axes),
    Step("AveragePool", 19, down=_average_without_dilations),
    Step("Pad", 19, down=_wrap_by_gathering),
    Step("AveragePool MaxPool", 22, down=_cut_window_in_the_padding, up=_refuse_window_in_the_padding),
]
