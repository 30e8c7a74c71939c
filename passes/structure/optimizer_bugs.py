"""Valid patterns that the optimizer of some releases fuses wrongly. Every range was measured release by release."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, attribute, constant, consumers, dims, label, op_name, rank
from onnxfix.graph.values import Dim, contents, stored_tensor
from onnxfix.rewrite import Context, Defect, Stage, repairs
from onnxfix.targets import Effect, Problem, runtimes

_ELIMINATED = ("Identity", "Dropout")  # gone by the time that a fusion looks
_FUSED_AGAIN = "1.25"  # until this release, the fusions did not know the operator versions of opset 21
_NEVER_NEGATIVE = frozenset("Abs Exp HardSigmoid Relu Sigmoid Softmax Softplus".split())


@repairs(Stage.PATTERNS, order=1)
def shield_pad_from_pooling(context: Context) -> Iterator[Defect]:
    """Put a copy between the Pad and the pooling, so that the optimizer does not merge them.

    PadFusion moves a Pad's zeros into the pooling's own padding, which is not zeros: MaxPool ignores it (1.17 to
    1.31), and AveragePool leaves it out of the average (1.19 and 1.20). With `ceil_mode` the last window changes too,
    and padding as wide as the kernel keeps the model from loading.
    """
    for pad in _nodes(context, "Pad"):
        *between, pool = _chain(pad, (*_ELIMINATED, "Cast"))
        if op_name(pool) in ("MaxPool", "AveragePool") and (problem := _pad_fusion_problem(pad, between, pool)):
            yield Defect(problem, label(pad), partial(_shield, context.editor, pool))


@repairs(Stage.PATTERNS, order=1)
def shield_matmul_from_batch_norm(context: Context) -> Iterator[Defect]:
    """Put a copy before the BatchNormalization, so that the optimizer does not merge it into the MatMul.

    The fusion writes a Gemm even if an operand is no matrix (1.17 to 1.20), and scales the weight's columns even if a
    Reshape or Transpose has made another axis the channels (1.17 to 1.31).
    """
    for matmul in _nodes(context, "MatMul"):
        *between, norm = _chain(matmul, (*_ELIMINATED, "Reshape", "Transpose"))
        if op_name(norm) == "BatchNormalization" and (problem := _matmul_fusion_problem(matmul, between, norm)):
            yield Defect(problem, label(matmul), partial(_shield, context.editor, norm))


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
    squares = list(filter(_is_half_precision_variance, _nodes(context, "Pow")))
    # The optimizer makes equal scalars one. A Cast of a scalar that has a single reader does no harm.
    readers = (
        sum(_is_half_two(value) for node in all_nodes(context.model.graph) for value in node.inputs) if squares else 0
    )
    for square in squares:
        if readers > 1 or stored_tensor(square.inputs[1]) is None:
            yield Defect(problem, label(square), partial(_respell_square, context.editor, square))


def _nodes(context: Context, op: str) -> list[ir.Node]:
    return [node for node in all_nodes(context.model.graph) if node.op_type == op and _is_plain(node)]


def _is_plain(node: ir.Node) -> bool:
    return not node.domain and bool(node.outputs) and bool(node.inputs) and node.inputs[0] is not None


def _sole_reader(node: ir.Node) -> ir.Node | None:
    output = node.outputs[0]
    readers = consumers(output)
    return readers[0] if len(readers) == 1 and not output.is_graph_output() and _is_plain(readers[0]) else None


def _chain(node: ir.Node, transparent: Sequence[str]) -> list[ir.Node]:
    """The nodes that alone read on from this one, up to the first that is not transparent; at least the node itself."""
    chain = [node]
    while (reader := _sole_reader(chain[-1])) and reader.inputs[0] is chain[-1].outputs[0]:
        chain.append(reader)
        if reader.op_type not in transparent:
            break
    return chain[1:] or chain


def _shield(editor: Editor, node: ir.Node) -> None:
    """An Identity would be eliminated first. A Concat of one tensor stays, and has kernels for every type."""
    op = Builder(editor.opset)
    copy = op.Concat(node.inputs[0], axis=0)
    editor.insert(op.take(), before=node)
    editor.set_input(node, 0, copy)


def _zero_padding(pad: ir.Node) -> list[int | None] | None:
    """What a Pad that the fusion accepts adds at each end of the spatial axes; None for amounts that are unknown."""
    if attribute(pad, "mode", "constant") != "constant" or attribute(pad, "value") or any(pad.inputs[3:]):
        return None
    if len(pad.inputs) > 2 and (fill := constant(pad.inputs[2])) is not None and fill.any():
        return None
    known = contents(pad.inputs[1]) if len(pad.inputs) > 1 else np.array(attribute(pad, "pads", []))
    if known is None:  # ONNX Runtime folds more than onnxfix does
        return None if pad.inputs[1] is None or pad.inputs[1].is_graph_input() else [None]
    if known.dtype == object or known.size % 2 or not known.any():
        return None
    ends = known.reshape(2, -1)
    return None if ends[:, :2].any() or (ends < 0).any() else list(ends[:, 2:].ravel())


def _pad_fusion_problem(pad: ir.Node, between: list[ir.Node], pool: ir.Node) -> Problem | None:
    added = _zero_padding(pad)
    if added is None or attribute(pool, "auto_pad", "NOTSET") != "NOTSET" or len(pool.outputs) > 1:
        return None
    own, is_max = attribute(pool, "pads", []), pool.op_type == "MaxPool"
    first = "1.17" if is_max and not any(_changes_type(node) for node in between) else "1.19"
    first = _FUSED_AGAIN if (pad.version or 1) >= 21 else first if own else "1.20"
    # From 1.21 on, an AveragePool is fused only if it can count all its padding.
    counts_padding = bool(attribute(pool, "count_include_pad"))
    last = "1.31" if is_max or counts_padding or not any(own) else "1.20"

    def problem(effect: Effect, until: str, error: str = "") -> Problem:
        message = f"the optimizer merges a Pad into {pool.op_type}, whose padding is not zeros"
        return Problem("optimizer-bug", message, effect, runtimes(first=first, last=until), error)

    sides = zip(added, own or [0] * len(added), attribute(pool, "kernel_shape", []) * 2, strict=False)
    if any((more or 0) + before >= kernel for more, before, kernel in sides):
        return problem(Effect.FAILS, last, "Pad should be smaller than kernel")
    if attribute(pool, "ceil_mode") or (is_max and _may_be_negative(pad.inputs[0])):
        return problem(Effect.WRONG, last)
    return None if is_max or counts_padding else problem(Effect.WRONG, "1.20")


def _changes_type(node: ir.Node) -> bool:
    return node.inputs[0] is not None and node.inputs[0].dtype != node.outputs[0].dtype


def _may_be_negative(value: ir.Value | None) -> bool:
    producer = value.producer() if value else None
    if producer is None:
        return True
    if op_name(producer) == "Clip":
        low = constant(producer.inputs[1]) if len(producer.inputs) > 1 else attribute(producer, "min")
        return low is None or bool(np.any(low < 0))
    activation = attribute(producer, "activation") if producer.op_type == "FusedConv" else op_name(producer)
    return activation not in _NEVER_NEGATIVE


def _matmul_fusion_problem(matmul: ir.Node, between: list[ir.Node], norm: ir.Node) -> Problem | None:
    if len(matmul.inputs) != 2 or len(norm.inputs) != 5:
        return None
    if any(value is None or not _may_be_folded(value) for value in (matmul.inputs[1], *norm.inputs[1:])):
        return None
    weight, channels = dims(matmul.inputs[1]) or (), dims(norm.inputs[1]) or ()
    if weight[1:2] != channels:
        return None
    moves = [node for node in between if node.op_type not in _ELIMINATED]
    first = _FUSED_AGAIN if any((node.version or 1) >= 21 for node in moves) else "1.17"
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
    while len(path) < 6 and (reader := _sole_reader(node)):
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
