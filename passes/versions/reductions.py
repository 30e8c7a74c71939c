"""Opset steps for the Reduce operators, ArgMax, ArgMin and the Softmax family."""

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dims, inputs, need_rank, rank
from onnxfix.graph.terms import TO_THE_END, Term, front_axis, size
from onnxfix.passes.operators.selection import note_nan_order
from onnxfix.passes.versions.shared_steps import attribute_to_input, axis_flags, listed, without
from onnxfix.rewrite import Step


def _axes_to_attribute(op: Builder, node: ir.Node) -> Outputs:
    x, axes = inputs(node, 2)
    known = listed(axes)
    if known is None:
        return _over_run_time_axes(op, node, x, axes)
    if not known and attribute(node, "noop_with_empty_axes"):
        return _over_no_axis(op, node.op_type, x)
    return op.like(node, [x], axes=known or None, noop_with_empty_axes=None)


def _over_no_axis(op: Builder, reduction: str, x: ir.Value) -> ir.Value:
    """A reduction over no axes. Its elementwise parts, such as the square of ReduceSumSquare, still apply."""
    match reduction:
        case "ReduceL1" | "ReduceL2":
            return op.Abs(x)
        case "ReduceSumSquare":
            return op.Mul(x, x)
        case "ReduceLogSum":
            return op.Log(x)
    return x


def _over_run_time_axes(op: Builder, node: ir.Node, x: ir.Value, axes: ir.Value) -> ir.Value:
    """Reduce over axes that are known only at run time, with an `axes` attribute that is constant.

    Each axis is split into a kept and a reduced part, one of which has size 1, and all the reduced parts are reduced.
    Neighbouring parts are merged, as `kept0, reduced0 * reduced1, kept1 * kept2, ...`, since cuDNN reduces at most 8
    dimensions.
    """
    count = need_rank(x)
    excess = op.Sub(op.Shape(x), 1)
    reduced_excess = op.Mul(excess, axis_flags(op, axes, count))
    kept, reduced = op.Add(op.Sub(excess, reduced_excess), 1), op.Add(reduced_excess, 1)
    parts, one = op.Concat(kept, reduced, [1], axis=0), 2 * count
    leading = [axis + count * (axis % 2) for axis in range(count)]
    trailing = [axis + count * (1 - axis % 2) for axis in range(count)]
    shape = op.Mul(op.Gather(parts, [*leading, one]), op.Gather(parts, [one, *trailing]))
    (y,) = op.like(
        node, [Term(op, x).shaped(Term(op, shape))], axes=range(1, count + 1, 2), keepdims=1, noop_with_empty_axes=None
    )
    y = Term(op, y).shaped(Term(op, kept)).value
    return y if attribute(node, "keepdims", 1) else op.emit("Squeeze", [y, axes], version=13)[0]


def _first_index_of_reversed(op: Builder, node: ir.Node) -> Outputs | None:
    if not attribute(node, "select_last_index"):
        return without(op, node, "select_last_index")
    (x,), axis = inputs(node, 1), attribute(node, "axis", 0)
    note_nan_order(op, x)
    backwards = op.Slice(x, [-1], [-TO_THE_END], [axis], [-1])
    last = size(op, x, axis) - 1
    return op.Sub(last, op.like(node, [backwards], axis=front_axis(x, axis), select_last_index=None)[0])


def _is_effectively_last(x: ir.Value, axis: int) -> bool:
    """Whether `axis` is the last axis, or all later axes have size 1."""
    shape = dims(x)
    return axis == -1 or (shape is not None and all(size == 1 for size in shape[axis:][1:]))


def _softmax_on_last_axis(op: Builder, node: ir.Node) -> Outputs | None:
    """Before opset 13, Softmax runs over `axis` and all later axes at once."""
    (x,), axis = inputs(node, 1), attribute(node, "axis", -1)
    if _is_effectively_last(x, axis):
        return None if "axis" in node.attributes else op.like(node, axis=(rank(x) or 0) - 1)
    order = list(range(need_rank(x)))
    order[axis], order[-1] = order[-1], order[axis]
    (y,) = op.like(node, [op.Transpose(x, perm=order)], axis=len(order) - 1)
    return op.Transpose(y, perm=order)


def _softmax_of_flattened(op: Builder, node: ir.Node) -> Outputs | None:
    (x,), axis = inputs(node, 1), attribute(node, "axis", 1)
    if _is_effectively_last(x, axis):
        return None if "axis" in node.attributes else op.like(node, axis=axis)
    (y,) = op.like(node, [op.Flatten(x, axis=axis)], axis=1)
    return Term(op, y).shaped(Term(op, x).shape).value


STEPS = [
    Step("ArgMax ArgMin", 12, down=_first_index_of_reversed),
    Step("Hardmax LogSoftmax Softmax", 13, down=_softmax_on_last_axis, up=_softmax_of_flattened),
    Step("ReduceSum", 13, down=_axes_to_attribute, up=attribute_to_input("axes")),
    Step(
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare",
        18,
        down=_axes_to_attribute,
        up=attribute_to_input("axes"),
    ),
]
