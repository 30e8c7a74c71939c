"""Opset steps for GatherND and the scatter operators."""

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, attributes, dims, inputs, need_dtype, need_rank
from onnxfix.passes.versions.shared_steps import INT64, folded
from onnxfix.rewrite import Step, Unsupported


def _scatter_as_elements(op: Builder, node: ir.Node) -> Outputs:
    return op.ScatterElements(*node.inputs, **attributes(node))


def _gather_with_batch_indices(op: Builder, node: ir.Node) -> Outputs | None:
    if not (batched := attribute(node, "batch_dims")):
        return None
    data, indices = inputs(node, 2)
    count, shape = need_rank(indices, "indices"), op.Shape(indices)
    column = op.Concat(op.Slice(shape, [0], [-1]), [1], axis=0)
    positions = (op.Range(0, op.Gather(shape, axis), 1) for axis in range(batched))
    columns = [
        op.Expand(op.Unsqueeze(along, axes=range(1, count - axis)), column) for axis, along in enumerate(positions)
    ]
    return op.GatherND(data, op.Concat(*columns, indices, axis=count - 1))


def _refuse_max_and_min(op: Builder, node: ir.Node) -> None:
    if (reduction := attribute(node, "reduction")) in ("max", "min"):
        raise Unsupported(f"{node.op_type} has no reduction={reduction} before opset 18")


def _gather_by_int64(op: Builder, node: ir.Node) -> Outputs | None:
    data, indices = inputs(node, 2)
    return None if need_dtype(indices, "indices") == INT64 else op.like(node, [data, op.cast(indices, INT64)])


def _scatter_without_mean(op: Builder, node: ir.Node) -> Outputs | None:
    data, indices, updates = inputs(node, 3)
    if node.op_type == "ScatterND" and (dims(indices) or [None])[-1] == 0:
        # An index of no components addresses the whole tensor: give the tensor an axis to index.
        zeros = op.Expand([0], op.Concat(op.Slice(op.Shape(indices), [0], [-1]), [1], axis=0))
        operands = [op.Unsqueeze(data, [0]), folded(op, zeros), updates]
        return op.Squeeze(op.emit("ScatterND", operands, attributes(node), version=29)[0], [0])
    if node.op_type == "ScatterND" and indices.dtype == ir.DataType.INT32:
        return op.emit("ScatterND", [data, op.cast(indices, INT64), updates], attributes(node), version=29)
    if attribute(node, "reduction") != "mean":
        return None
    dtype = need_dtype(data)
    if dtype.bitwidth == 64 and dtype.is_integer():
        raise Unsupported(f"before opset 29, {node.op_type} cannot take a mean without a sum that may overflow")

    def summed(base: ir.Value, additions: ir.Value) -> ir.Value:
        return op.like(node, [base, indices, additions], reduction="add")[0]

    # A sum can overflow where the mean does not.
    wide = ir.DataType.FLOAT if dtype == ir.DataType.FLOAT16 else ir.DataType.DOUBLE
    ones = (op.Expand(op.const(1, wide), op.Shape(value)) for value in (data, updates))
    mean = op.Div(summed(op.cast(data, wide), op.cast(updates, wide)), summed(*ones))
    return op.cast(op.Floor(mean) if dtype.is_integer() else mean, dtype)


STEPS = [
    Step("Scatter", 11, up=_scatter_as_elements),
    Step("GatherND", 12, down=_gather_with_batch_indices),
    Step("ScatterElements ScatterND", 18, down=_refuse_max_and_min),
    Step("GatherND", 29, down=_gather_by_int64),
    Step("ScatterElements ScatterND", 29, down=_scatter_without_mean),
]
