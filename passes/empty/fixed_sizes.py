"""Rewrites for nodes that read or produce a tensor whose shape is known to contain a 0."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Editor,
    Outputs,
    attribute,
    dims,
    label,
    need_dim,
    need_dtype,
    need_rank,
    rank,
    stored_tensor,
    wants,
)
from onnxfix.graph.terms import Size, Term, operands
from onnxfix.graph.values import Dim
from onnxfix.legality import Effect, Problem, Trait, releases_with
from onnxfix.legality.conditions.empty import emptied_axes, is_empty
from onnxfix.rewrite import Context, Defect, Unsupported, repairs, rewrites
from onnxfix.rewrite.pass_forms import ANY_OP, goes_first


@goes_first
@rewrites(ANY_OP)
def constant_for_empty_result(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Replace a node whose results have no elements by empty tensors.

    Many kernels refuse an empty tensor, or launch no threads and report that as an error. It fires only on a node that
    the target rejects, and where an axis of size 0 follows from the shapes that the model's inputs declare.
    """
    wanted = [value if wants(node, position) else None for position, value in enumerate(node.outputs)]
    if any(wanted) and all(value is None or is_empty(value) for value in wanted):
        op.opset = 18  # the node is dropped, so it needs no opset conversion
        yield [value and _empty(op, need_dtype(value), _sizes_of(op, node, value)) for value in wanted]


def _sizes_of(op: Builder, node: ir.Node, result: ir.Value) -> list[Size]:
    """The sizes of `result`. A dynamic size is read from an input that has the same named size."""

    def read(wanted: Dim) -> Size:
        for x in filter(None, node.inputs):
            if wanted is not None and wanted in (shape := dims(x) or ()):
                return Term(op, x).size(shape.index(wanted))
        raise Unsupported("a size of its result is unknown")

    need_rank(result, "result")
    return [size if isinstance(size, int) else read(size) for size in dims(result) or ()]


def _empty(op: Builder, dtype: ir.DataType, sizes: list[Size]) -> ir.Value:
    nothing = Term(op, op.const(np.empty([size if isinstance(size, int) else 0 for size in sizes]), dtype))
    return nothing.shaped(sizes).value


@rewrites("MatMul", "Einsum", opset=18)
def zeros_for_empty_product(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Replace a MatMul or Einsum over an empty inner axis by zeros.

    Old kernels do not clear the result, and later optimizers fail to merge a bias into it. A sum of no terms is zero.
    """
    left, *others = operands(op, node, len(node.inputs))
    if node.op_type == "MatMul" and is_empty(node.inputs[0]) and left.size(-1) == 0 and rank(node.inputs[1]) == 2:
        yield left.like(0).Expand([*left.sizes[:-1], others[0].size(1)]).value
    elif any(map(is_empty, node.inputs)):
        yield left.like(0).Expand(_sizes_of(op, node, node.outputs[0])).value


@rewrites("RNN", "GRU", "LSTM", opset=22)
def zeros_after_no_steps(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Give a recurrent layer that takes no steps its initial state, which is zeros.

    The kernels fail on a sequence whose length is fixed at 0.
    """
    x, weights, recurrence, _, _, hidden, cell, _ = operands(op, node, 8)
    if x.size(0) == 0 and not attribute(node, "layout"):
        if hidden or cell:
            raise Unsupported("ONNX does not say whether its state after no steps is the initial one")
        state = [weights.size(0), x.size(1), recurrence.size(2)]
        yield [_empty(op, x.dtype, [0, *state]), *(x.like(0).Expand(state).value for _ in node.outputs[1:])]


@rewrites("Compress", opset=18)
def compress_by_gather(op: Builder, node: ir.Node) -> ir.Value:
    """Write Compress as a Gather at the positions that NonZero finds.

    It fires where the kernel lacks the type, or fails on an empty tensor.
    """
    x, condition = operands(op, node, 2)
    if (axis := attribute(node, "axis")) is None:
        x, axis = x.Reshape([-1]), 0
    y: Term = x.Gather(condition.part(0, x.size(axis)).NonZero().Squeeze([0]), axis=axis)
    return y.value


@rewrites("Split", opset=18)
def list_empty_parts(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """List the sizes of Split's parts, the last of which are empty.

    The kernels refuse a `num_outputs` that is larger than the axis.
    """
    if count := attribute(node, "num_outputs"):
        x = node.inputs[0]
        if (whole := need_dim(x, attribute(node, "axis", 0))) < count:
            yield op.like(node, [x, [1] * whole + [0] * (count - whole)], num_outputs=None)


@rewrites("Expand", opset=18)
def slice_before_expand(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Empty an axis with a Slice, where Expand would take it from size 1 to size 0.

    ONNX Runtime's optimizer mistakes such an Expand for a no-op and removes it, so the axis keeps size 1.
    """
    if axes := emptied_axes(node):
        x, shape = operands(op, node, 2)
        yield x.Slice([0] * len(axes), [0] * len(axes), axes).Expand(shape).value


_FLATTENED = Problem(
    "quirk",
    "an output that is an empty constant comes back as a scalar",
    Effect.WRONG,
    releases_with(Trait.MISTAKES_EMPTY_CONSTANTS),
)


@repairs
def compute_empty_outputs(context: Context) -> Iterator[Defect]:
    """Make the output with a ConstantOfShape.

    OpenVINO reads a stored tensor without elements as a scalar, and returns that.
    """
    for output in list(context.model.graph.outputs) if context.target.minds(_FLATTENED) else ():
        node = output.producer()
        stored = stored_tensor(node.inputs[0] if node and node.op_type == "Identity" else output)
        if node and stored is not None and not stored.size and stored.dtype != ir.DataType.STRING:
            yield Defect(_FLATTENED, label(node), partial(_fill, context.editor, node, stored))


def _fill(editor: Editor, node: ir.Node, empty: ir.TensorProtocol) -> None:
    if editor.opset < 9:
        raise Unsupported("ConstantOfShape needs opset 9")
    op = Builder(editor.opset)
    filled = op.ConstantOfShape(list(empty.shape.numpy()), value=np.zeros(1, empty.dtype.numpy()))
    editor.replace(node, op.draft(node, filled))
    editor.tidy()
