"""Helpers for writing opset steps."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, constant, dims, need_dim, need_rank
from onnxfix.rewrite import Unsupported
from onnxfix.rewrite.opset_steps import Conversion

INT64 = ir.DataType.INT64


def refuse(reason: str) -> Conversion:
    def conversion(op: Builder, node: ir.Node) -> None:
        raise Unsupported(reason)

    return conversion


def without(op: Builder, node: ir.Node, *names: str) -> Outputs | None:
    """The node without these attributes; None if it has none of them."""
    return op.like(node, **dict.fromkeys(names)) if node.attributes.keys() & names else None


def attribute_to_input(name: str) -> Conversion:
    """A conversion that moves the attribute `name` to the second input, for an operator with one data input."""
    return lambda op, node: op.like(node, [node.inputs[0], attribute(node, name) or None], **{name: None})


def listed(value: ir.Value | None) -> list[Any] | None:
    """The elements of a constant as a list: empty for an omitted input, and None if they are not constant."""
    if is_absent(value):
        return []
    known = constant(value)
    return None if known is None else list(known.reshape(-1).tolist())


def is_absent(value: ir.Value | None) -> bool:
    """Whether an input is omitted or empty. Exporters pass an empty tensor for an input that they mean to omit."""
    return value is None or 0 in (dims(value) or ())


def folded(op: Builder, value: ir.Value) -> ir.Value:
    """Constant-fold `value` if its elements are known, and otherwise return it unchanged."""
    known = constant(value)
    return value if known is None else op.const(known)


def one_hot(op: Builder, axes: ir.Value, rank: int) -> ir.Value:
    """A row for each of the run-time `axes`, with a 1 at that axis."""
    return op.Gather(np.eye(rank, dtype=np.int64), axes)


def axis_flags(op: Builder, axes: ir.Value, rank: int) -> ir.Value:
    """For each axis of a tensor: 1 if it is among the run-time `axes`, else 0."""
    need_dim(axes, 0, "axes")  # an empty list has a meaning of its own
    return op.emit("ReduceMax", [one_hot(op, axes, rank)], {"axes": [0], "keepdims": 0}, version=13)[0]


def counted_from_front(axes: list[int], x: ir.Value | None, added: int = 0) -> list[int]:
    return [axis + need_rank(x) + added if axis < 0 else axis for axis in axes]
