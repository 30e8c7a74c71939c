"""Opset steps for Shape, Reshape, Split, Squeeze and Unsqueeze."""

import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Outputs,
    attribute,
    dims,
    inputs,
    may_be_empty,
    need_dim,
    need_rank,
    rank,
)
from onnxfix.graph.terms import TO_THE_END, Term, const, size
from onnxfix.graph.values import contents
from onnxfix.passes.versions.shared_steps import INT64, attribute_to_input, axis_flags, folded, listed, without
from onnxfix.rewrite import Step, Unsupported


def _squeeze_by_attribute(op: Builder, node: ir.Node) -> Outputs:
    x, axes = inputs(node, 2)
    if (known := listed(axes)) is not None:
        if axes is not None and not known:
            raise Unsupported("runtimes disagree on whether a Squeeze of an empty list of axes squeezes all or none")
        return op.Squeeze(x, axes=known or None)
    stays = op.Equal(axis_flags(op, axes, need_rank(x)), 0)
    # The Reshape states the length of `sizes`, from which shape inference gets the rank of the result.
    sizes = op.Reshape(op.Compress(op.Shape(x), stays, axis=0), [need_rank(x) - need_dim(axes, 0) or -1])
    return Term(op, x).shaped(Term(op, sizes)).value


def _unsqueeze_by_attribute(op: Builder, node: ir.Node) -> Outputs:
    x, axes = inputs(node, 2)
    if (known := listed(axes)) is not None:
        return op.Unsqueeze(x, axes=known) if known else x
    if rank(axes) == 0:
        axes = op.Reshape(axes, [1])
    is_old = op.Sub(1, axis_flags(op, axes, need_rank(x) + need_dim(axes, 0, "axes")))
    sources = op.Mul(op.CumSum(is_old, op.const(0)), is_old)
    return Term(op, x).shaped(const(op, [1]).Concat(op.Shape(x), axis=0).Gather(sources)).value


def _split_by_attribute(op: Builder, node: ir.Node) -> Outputs:
    x, sizes = inputs(node, 2)
    if (known := listed(sizes)) is not None:
        return op.like(node, [x], split=known or None)
    bounds = op.Concat([0], op.CumSum(sizes, op.const(0)), axis=0)
    edges = op.emit("Split", [bounds], outputs=len(node.outputs) + 1)
    axis = attribute(node, "axis", 0)
    return [op.Slice(x, edges[position], edges[position + 1], [axis]) for position in range(len(node.outputs))]


def _split_into_given_sizes(op: Builder, node: ir.Node) -> Outputs | None:
    """`num_outputs` rounds the parts up and leaves the last one smaller. Before opset 18, that needs explicit sizes."""
    if (count := attribute(node, "num_outputs")) is None:
        return None
    x = inputs(node, 2)[0]
    whole = size(op, x, attribute(node, "axis", 0))
    if count == 1 or (isinstance(whole, int) and whole % count == 0):
        return op.like(node, [x], num_outputs=None)
    part = (whole + (count - 1)) // count
    return op.like(node, [x, [*[part] * (count - 1), whole - part * (count - 1)]], num_outputs=None)


def _split_with_count(op: Builder, node: ir.Node) -> Outputs | None:
    x, sizes = inputs(node, 2)
    return op.like(node, [x], num_outputs=len(node.outputs)) if listed(sizes) == [] else None


def _reshape_without_allowzero(op: Builder, node: ir.Node) -> Outputs | None:
    """Before opset 14, a size of 0 stands for the input's size on that axis."""
    x, shape = inputs(node, 2)
    if not attribute(node, "allowzero") or not may_be_empty(x):
        return without(op, node, "allowzero")
    if (known := contents(shape)) is not None:
        asked, given = known.reshape(-1).tolist(), dict(enumerate(dims(x) or ()))
        doubtful = [axis for axis, length in enumerate(asked) if length == 0 or not isinstance(length, int)]
        if -1 in asked or all(asked[axis] is not None and asked[axis] == given.get(axis) for axis in doubtful):
            return without(op, node, "allowzero")
        if len(doubtful) == 1:
            asked[doubtful[0]] = -1
            return op.Reshape(x, asked)
    # Give the input a size of 0 wherever one is asked for. Unless it is empty, this only adds axes of size 1.
    zeros_and_ones = op.Cast(op.Cast(shape, to=ir.DataType.BOOL), to=INT64)
    return op.Reshape(op.Expand(op.Reshape(x, [-1]), folded(op, op.Concat(zeros_and_ones, [1], axis=0))), shape)


def _slice_of_whole_shape(op: Builder, node: ir.Node) -> Outputs | None:
    start, end = attribute(node, "start", 0), attribute(node, "end", TO_THE_END)
    if (start, end) == (0, TO_THE_END):
        return without(op, node, "start", "end")
    return op.Slice(op.Shape(node.inputs[0]), [start], [end])


STEPS = [
    Step("Split", 13, down=_split_by_attribute, up=attribute_to_input("split")),
    Step("Squeeze", 13, down=_squeeze_by_attribute, up=attribute_to_input("axes")),
    Step("Unsqueeze", 13, down=_unsqueeze_by_attribute, up=attribute_to_input("axes")),
    Step("Reshape", 14, down=_reshape_without_allowzero),
    Step("Shape", 15, down=_slice_of_whole_shape),
    Step("Split", 18, down=_split_into_given_sizes, up=_split_with_count),
]
