"""Normalizations that the optimizer of some releases fuses wrongly. Every range was measured release by release."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, attribute, dims, label, op_name, rank
from onnxfix.graph.values import Dim, contents, stored_tensor
from onnxfix.passes.structure.chains import ELIMINATED, FUSED_AGAIN, chain, nodes_of, shield, sole_reader
from onnxfix.rewrite import Context, Defect, Stage, repairs
from onnxfix.targets import Effect, Problem, runtimes


@repairs(Stage.PATTERNS, order=1)
def shield_matmul_from_batch_norm(context: Context) -> Iterator[Defect]:
    """Put a copy before the BatchNormalization, so that the optimizer does not merge it into the MatMul.

    The fusion writes a Gemm even if an operand is no matrix (1.17 to 1.20), and scales the weight's columns even if a
    Reshape or Transpose has made another axis the channels (1.17 to 1.31).
    """
    for matmul in nodes_of(context, "MatMul"):
        *between, norm = chain(matmul, (*ELIMINATED, "Reshape", "Transpose"))
        if op_name(norm) == "BatchNormalization" and (problem := _matmul_fusion_problem(matmul, between, norm)):
            yield Defect(problem, label(matmul), partial(shield, context.editor, norm))


@repairs(Stage.PATTERNS, order=1)
def respell_half_precision_square(context: Context) -> Iterator[Defect]:
    """Square the normalization's input without a float16 exponent.

    The CPU provider of 1.23 to 1.27 casts a shared float16 exponent to float32, then fuses the normalization and
    trips over that Cast.
    """
    problem = Problem(
        "optimizer-bug",
        "the optimizer fails on a float16 normalization that is spelled out",
        runtimes=runtimes("cpu", first="1.23", last="1.27"),
        error="Attempting to get index by a name which does not exist:InsertedPrecisionFreeCast",
    )
    if not context.target.minds(problem):
        return
    squares = list(filter(_is_half_precision_variance, nodes_of(context, "Pow")))
    # The optimizer makes equal scalars one. A Cast of a scalar that has a single reader does no harm.
    readers = (
        sum(_is_half_two(value) for node in all_nodes(context.model.graph) for value in node.inputs) if squares else 0
    )
    for square in squares:
        if readers > 1 or stored_tensor(square.inputs[1]) is None:
            yield Defect(problem, label(square), partial(_respell_square, context.editor, square))


def _matmul_fusion_problem(matmul: ir.Node, between: list[ir.Node], norm: ir.Node) -> Problem | None:
    if len(matmul.inputs) != 2 or len(norm.inputs) != 5:
        return None
    if any(value is None or not _may_be_folded(value) for value in (matmul.inputs[1], *norm.inputs[1:])):
        return None
    weight, channels = dims(matmul.inputs[1]) or (), dims(norm.inputs[1]) or ()
    if weight[1:2] != channels:
        return None
    moves = [node for node in between if node.op_type not in ELIMINATED]
    first = FUSED_AGAIN if any((node.version or 1) >= 21 for node in moves) else "1.17"
    if (rank(matmul.inputs[0]), len(weight)) == (2, 2) and not _keeps_columns_as_channels(moves, norm, channels[0]):
        message = "the optimizer merges a BatchNormalization into the wrong axis of a MatMul"
        return Problem("optimizer-bug", message, Effect.WRONG, runtimes(first=first, last="1.31"))
    if (rank(matmul.inputs[0]), len(weight)) != (2, 2):
        message = "the optimizer merges a BatchNormalization into a MatMul that is not of matrices"
        error = "Node (MatMulBnFusion_Gemm) Op (Gemm) [ShapeInferenceError] First input does not have rank 2"
        return Problem("optimizer-bug", message, Effect.FAILS, runtimes(first=first, last="1.20"), error)
    return None


def _may_be_folded(value: ir.Value) -> bool:
    """A weight, or one step from weights, as behind a Cast or Transpose."""
    producer = value.producer()
    sources = producer.inputs if producer and producer.inputs else [value]
    return all(stored_tensor(source) is not None for source in sources if source is not None)


def _keeps_columns_as_channels(moves: list[ir.Node], norm: ir.Node, channels: Dim) -> bool:
    """Follows the stride of the product's columns, which a Reshape keeps and a Transpose changes."""
    stride: int | None = 1
    for node in moves:
        if node.op_type == "Transpose":
            before, after = dims(node.inputs[0]) or (), dims(node.outputs[0]) or ()
            axes = [axis for axis, size in enumerate(before) if size == channels and _stride(before, axis) == stride]
            order = attribute(node, "perm", list(reversed(range(len(before)))))
            stride = _stride(after, order.index(axes[0])) if stride and axes and axes[0] in order else None
    shape = dims(norm.inputs[0])
    return not moves or (stride is not None and shape is not None and _stride(shape, 1) == stride)


def _stride(shape: Sequence[Dim], axis: int) -> int | None:
    sizes = [size for size in shape[axis + 1 :] if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(shape[axis + 1 :]) else None


def _is_half_two(value: ir.Value | None) -> bool:
    if value is None or not isinstance(value.type, ir.TensorType) or value.dtype != ir.DataType.FLOAT16:
        return False
    cast = value.producer()
    known = contents(cast.inputs[0] if cast and op_name(cast) == "Cast" and cast.inputs else value)
    return known is not None and known.size == 1 and known.item() == 2


def _is_half_precision_variance(square: ir.Node) -> bool:
    x, node = square.inputs[0], square
    if len(square.inputs) != 2 or not _is_half_two(square.inputs[1]) or x is None:
        return False
    path: list[str] = []
    while len(path) < 6 and (reader := sole_reader(node)):
        path.append((node := reader).op_type)
    if path[:5] != ["ReduceMean", "Add", "Sqrt", "Div", "Mul"]:
        return False
    # From opset 17 on, a whole layer normalization is fused before any Cast is inserted.
    is_centred = (source := x.producer()) is not None and source.op_type == "Sub"
    return not (is_centred and path[5:] == ["Add"] and (square.version or 1) >= 17)


def _respell_square(editor: Editor, square: ir.Node) -> None:
    op, x = Builder(square.version or editor.opset), square.inputs[0]
    # A float32 exponent keeps the fusion, but is allowed only from opset 12 on.
    result = op.Pow(x, np.float32(2)) if op.opset >= 12 else op.Mul(x, x)
    editor.replace(square, op.draft(square, result))
