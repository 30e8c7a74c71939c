"""Opset steps for the operator versions of opsets 8 to 11.

The downgrades let a small repair keep an old model's opset. If one refuses, the whole model is upgraded instead.
"""

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dims, inputs, need_constant, need_dtype
from onnxfix.passes.versions.shared_steps import attribute_to_input, counted_from_front, refuse
from onnxfix.rewrite import Step, Unsupported


def _axis_from_front(op: Builder, node: ir.Node) -> Outputs | None:
    x, axis, axes = node.inputs[0], attribute(node, "axis", 0), attribute(node, "axes", [])
    if axis < 0:
        return op.like(node, axis=counted_from_front([axis], x)[0])
    new_axes = axes
    if min(axes, default=0) < 0:
        new_axes = counted_from_front(axes, x, len(axes) if node.op_type == "Unsqueeze" else 0)
    if node.op_type == "Squeeze":
        new_axes = sorted(new_axes)  # unsorted axes make shape inference give a wrong shape
    return None if new_axes == axes else op.like(node, axes=new_axes)


def _gather_from_front(op: Builder, node: ir.Node) -> Outputs | None:
    if need_constant(node.inputs[1], "index, which may not be negative before opset 11,").min(initial=0) < 0:
        raise Unsupported("Gather takes no negative index before opset 11")
    return None


def _slice_axes_from_front(op: Builder, node: ir.Node) -> Outputs | None:
    x, starts, ends, axes, steps = inputs(node, 5)
    known = [] if axes is None else need_constant(axes, "axes").tolist()
    return op.Slice(x, starts, ends, counted_from_front(known, x), steps) if min(known, default=0) < 0 else None


def _slice_by_attributes(op: Builder, node: ir.Node) -> Outputs:
    x, *bounds = inputs(node, 5)
    starts, ends, axes, steps = (value and need_constant(value, "range").tolist() for value in bounds)
    if set(steps or ()) - {1}:
        raise Unsupported("Slice has no steps before opset 10")
    return op.Slice(x, starts=starts, ends=ends, axes=axes)


def _slice_by_inputs(op: Builder, node: ir.Node) -> Outputs:
    return op.Slice(node.inputs[0], *(attribute(node, name) for name in ("starts", "ends", "axes")))


def _need_float_attribute(value: ir.Value | None, role: str) -> float | None:
    if value is not None and need_dtype(value) not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        raise Unsupported(f"its {role} is a float32 before opset 11")
    return None if value is None else float(need_constant(value, role).item())


def _clip_by_attributes(op: Builder, node: ir.Node) -> Outputs:
    x, low, high = inputs(node, 3)
    return op.Clip(x, min=_need_float_attribute(low, "minimum"), max=_need_float_attribute(high, "maximum"))


def _clip_by_inputs(op: Builder, node: ir.Node) -> Outputs:
    need_dtype(node.inputs[0])
    return op.Clip(node.inputs[0], attribute(node, "min"), attribute(node, "max"))


def _pad_by_attributes(op: Builder, node: ir.Node) -> Outputs:
    x, pads, filler = inputs(node, 3)
    return op.like(
        node, [x], pads=need_constant(pads, "padding").tolist(), value=_need_float_attribute(filler, "value")
    )


def _pad_by_inputs(op: Builder, node: ir.Node) -> Outputs:
    need_dtype(node.inputs[0])
    operands = [node.inputs[0], attribute(node, "pads"), attribute(node, "value") or None]
    return op.like(node, operands, pads=None, value=None)


def _gemm_with_bias(op: Builder, node: ir.Node) -> Outputs | None:
    a, b, c = inputs(node, 3)
    return op.like(node, [a, b, op.const([0], need_dtype(a))]) if c is None else None


def _top_k_by_attribute(op: Builder, node: ir.Node) -> Outputs:
    return op.like(node, node.inputs[:1], k=need_constant(node.inputs[1], "k").item())


def _top_k_by_input(op: Builder, node: ir.Node) -> Outputs:
    return op.like(node, [node.inputs[0], [attribute(node, "k")]], k=None)


def _refuse_broadcast(op: Builder, node: ir.Node) -> None:
    shapes = set(map(dims, node.inputs))
    if len(shapes) > 1 or None in (shapes.pop() or [None]):
        raise Unsupported(f"{node.op_type} does not broadcast before opset 8")


STEPS = [
    Step("Max Mean Min Sum", 8, down=_refuse_broadcast),
    Step("MaxPool", 8),
    Step(
        "Scan", 9, down=refuse("Scan has a batch axis in opset 8"), up=refuse("Scan has no batch axis from opset 9 on")
    ),
    Step("Upsample", 9, down=refuse("Upsample has no scales input before opset 9"), up=attribute_to_input("scales")),
    Step("Slice", 10, down=_slice_by_attributes, up=_slice_by_inputs),
    Step("TopK", 10, down=_top_k_by_attribute, up=_top_k_by_input),
    Step("ArgMax ArgMin Compress Concat Flatten Hardmax LogSoftmax Softmax Split TopK", 11, down=_axis_from_front),
    Step("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin", 11, down=_axis_from_front),
    Step("ReduceProd ReduceSum ReduceSumSquare Squeeze Unsqueeze", 11, down=_axis_from_front),
    Step("Clip", 11, down=_clip_by_attributes, up=_clip_by_inputs),
    Step("Gather", 11, down=_gather_from_front),
    Step("Gemm", 11, down=_gemm_with_bias),
    Step("If", 11, down=refuse("the branches of an If must agree in shape before opset 11")),
    Step("OneHot Scan", 11, down=refuse("it counts only from the front before opset 11")),
    Step("Pad", 11, down=_pad_by_attributes, up=_pad_by_inputs),
    Step("Slice", 11, down=_slice_axes_from_front),
]
