"""Integer tensors of a type that the target cannot hold inside a network."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, consumers, inputs, label, need_dtype, op_name, stored_tensor
from onnxfix.graph.nodes import SMALL
from onnxfix.passes.kernels.type_ranges import FLOATS, INTEGERS, can_skip, holds
from onnxfix.passes.quantized.scaling import as_float, derived
from onnxfix.rewrite import Context, Defect, repairs
from onnxfix.targets import legality
from onnxfix.targets.providers.tensorrt.quirks.tensors import (
    LACKING_TYPE,
    UNREAD_MISFIT,
    is_unfit_weight,
    unread_misfits,
)

_T = ir.DataType


@repairs
def widen_inner_tensors(context: Context) -> Iterator[Defect]:
    """Keep the tensor in a wider type that the target has, and wrap its values as its own type would.

    `change-element-type` leaves such tensors only between two Casts, and this pass joins those. A weight is stored in
    the wider type, but a large one of int8 stays as it is, behind a DequantizeLinear.
    """
    editor, graph = context.editor, context.model.graph
    if not context.target.minds(UNREAD_MISFIT):
        return
    editor.tidy()  # what only replaced nodes were reading
    for value in list(unread_misfits(graph)):
        is_weight = not (value.is_graph_input() or value.is_graph_output())
        mend = partial(graph.initializers.pop, value.name or "") if is_weight else None
        yield Defect(UNREAD_MISFIT, value.name or "", mend, "onnxfix keeps the interface", description="Drop it.")
    for node, problem in legality.of_kind(LACKING_TYPE, context.model, context.target):
        weights = [value for value in node.inputs if value and is_unfit_weight(value) and stored_tensor(value)]
        if op_name(node) != "Cast":
            if weights and all(value.dtype == _T.INT8 for value in weights):
                yield Defect(problem, label(node), partial(_compute_weights, editor, node, weights))
        elif weights:
            yield Defect(problem, label(node), partial(_cast_weight, editor, node))
        elif _can_join(node):
            yield Defect(problem, label(node), partial(_join, editor, node))


def _widened(op: Builder, weight: ir.Value, *, as_number: bool = False) -> ir.Value:
    """No type holds all of uint64, so that keeps either its bits or its magnitude."""
    tensor = stored_tensor(weight)
    assert tensor is not None
    if tensor.dtype == _T.INT8 and tensor.size > SMALL:
        return as_float(op, weight)
    widest = _T.DOUBLE if as_number else _T.INT64
    dtype = next((dtype for dtype in (_T.INT32, _T.INT64) if holds(dtype, tensor.dtype)), widest)
    return derived(op, tensor, dtype, tensor.shape.numpy(), lambda array: array)


def _builder(editor: Editor) -> Builder:
    return Builder(max(editor.opset, 10))


def _compute_weights(editor: Editor, node: ir.Node, weights: list[ir.Value]) -> None:
    for position, value in enumerate(node.inputs):
        if value is not None and value in weights:
            op = _builder(editor)
            computed = op.Cast(_widened(op, value), to=value.dtype)
            editor.insert(op.take(), before=node)
            editor.set_input(node, position, computed)


def _cast_weight(editor: Editor, cast: ir.Node) -> None:
    (weight,), op = inputs(cast, 1), _builder(editor)
    wide = _widened(op, weight, as_number=cast.outputs[0].dtype in FLOATS)
    editor.insert(op.take(), before=cast)
    editor.set_input(cast, 0, wide)


def _can_join(cast: ir.Node) -> bool:
    (source,), (narrow,) = inputs(cast, 1), cast.outputs
    readers = consumers(narrow)
    if source.dtype is None or narrow.is_graph_output() or any(op_name(reader) != "Cast" for reader in readers):
        return False
    keeps_the_bits = source.dtype in INTEGERS and all(reader.outputs[0].dtype in INTEGERS for reader in readers)
    return narrow.dtype != _T.UINT64 or _keeps_values(cast) or keeps_the_bits


def _keeps_values(cast: ir.Node) -> bool:
    return all(can_skip(cast, reader.outputs[0].dtype) for reader in consumers(cast.outputs[0]))


def _join(editor: Editor, cast: ir.Node) -> None:
    (wide,), dtype, op = inputs(cast, 1), need_dtype(cast.outputs[0]), _builder(editor)
    if not _keeps_values(cast) and dtype != _T.UINT64:
        wide = op.cast(wide, _T.INT64 if dtype.bitwidth == 32 or wide.dtype.bitwidth == 64 else _T.INT32)
        wide = op.Mod(wide, 2**dtype.bitwidth)
        if dtype.is_signed():
            wide = op.Where(op.Greater(wide, dtype.max), op.Sub(wide, 2**dtype.bitwidth), wide)
        editor.insert(op.take(), before=cast)
    for reader in consumers(cast.outputs[0]):
        editor.set_input(reader, 0, wide)
    editor.remove([cast])
