"""Widens the intermediate tensors and weights whose integer type the target lacks altogether."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, consumers, inputs, label, need_dtype, op_name, stored_tensor, type_name
from onnxfix.graph.nodes import SMALL
from onnxfix.legality import RUNTIMES, Problem, Release, Trait, check, releases_with
from onnxfix.legality.kinds import LACKING_TYPE
from onnxfix.passes.precision.type_ranges import FLOATS, INTEGERS, can_skip, holds
from onnxfix.passes.quantized.scaling import as_float, derived
from onnxfix.rewrite import Context, Defect, repairs

_T = ir.DataType
_LACKING = (_T.INT8, _T.INT16, _T.UINT16, _T.UINT32, _T.UINT64)


@repairs
def widen_inner_tensors(context: Context) -> Iterator[Defect]:
    """Keep the tensor in a wider type that the target has, and wrap its values as its own type would.

    `change-element-type` leaves such tensors only between two Casts, and this pass merges those Casts. A weight is
    stored in the wider type, but a large int8 weight stays as it is and is read through a DequantizeLinear.
    """
    editor, graph = context.editor, context.model.graph
    if not (lacking := context.target.releases & releases_with(Trait.LACKS_INTEGER_TYPES)):
        return
    editor.tidy()  # drop the values that only replaced nodes were reading
    for value, unread in list(_unread_values_of_lacking_type(graph, lacking)):
        is_weight = not (value.is_graph_input() or value.is_graph_output())
        mend = partial(graph.initializers.pop, value.name or "") if is_weight else None
        yield Defect(unread, value.name or "", mend, "onnxfix keeps the interface", description="Drop it.")
    for node, problem in check.of_kind(LACKING_TYPE, context.model, context.target):
        weights = [value for value in node.inputs if value and value.dtype in _LACKING and stored_tensor(value)]
        if op_name(node) != "Cast":
            if weights and all(value.dtype == _T.INT8 for value in weights):
                yield Defect(problem, label(node), partial(_cast_from_wider_weights, editor, node, weights))
        elif weights:
            yield Defect(problem, label(node), partial(_widen_cast_input, editor, node))
        elif _can_merge_casts(node):
            yield Defect(problem, label(node), partial(_merge_casts, editor, node))


def _unread_values_of_lacking_type(graph: ir.Graph, releases: frozenset[Release]) -> Iterator[tuple[ir.Value, Problem]]:
    """The runtime loads every input and initializer, so a lacking type is an error even if no node reads the value."""
    for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()]):
        for runtime in (RUNTIMES[name] for name, _ in sorted(releases)) if value.type and not consumers(value) else ():
            if not runtime.holds_type(type_name(value) or ""):
                message = f"{runtime.title} lacks the type of a value that no node reads"
                yield value, Problem(LACKING_TYPE, message, releases=releases & runtime.releases())
                break


def _widened(op: Builder, weight: ir.Value, *, as_number: bool = False) -> ir.Value:
    """The weight in a wider type. A uint64 becomes int64 with the same bits or, with `as_number`, float64."""
    tensor = stored_tensor(weight)
    assert tensor is not None
    if tensor.dtype == _T.INT8 and tensor.size > SMALL:
        return as_float(op, weight)
    widest = _T.DOUBLE if as_number else _T.INT64
    dtype = next((dtype for dtype in (_T.INT32, _T.INT64) if holds(dtype, tensor.dtype)), widest)
    return derived(op, tensor, dtype, tensor.shape.numpy(), lambda array: array)


def _builder(editor: Editor) -> Builder:
    return Builder(max(editor.opset, 10))


def _cast_from_wider_weights(editor: Editor, node: ir.Node, weights: list[ir.Value]) -> None:
    for position, value in enumerate(node.inputs):
        if value is not None and value in weights:
            op = _builder(editor)
            computed = op.Cast(_widened(op, value), to=value.dtype)
            editor.insert(op.take(), before=node)
            editor.set_input(node, position, computed)


def _widen_cast_input(editor: Editor, cast: ir.Node) -> None:
    (weight,), op = inputs(cast, 1), _builder(editor)
    wide = _widened(op, weight, as_number=cast.outputs[0].dtype in FLOATS)
    editor.insert(op.take(), before=cast)
    editor.set_input(cast, 0, wide)


def _can_merge_casts(cast: ir.Node) -> bool:
    (source,), (narrow,) = inputs(cast, 1), cast.outputs
    readers = consumers(narrow)
    if source.dtype is None or narrow.is_graph_output() or any(op_name(reader) != "Cast" for reader in readers):
        return False
    keeps_the_bits = source.dtype in INTEGERS and all(reader.outputs[0].dtype in INTEGERS for reader in readers)
    return narrow.dtype != _T.UINT64 or _keeps_values(cast) or keeps_the_bits


def _keeps_values(cast: ir.Node) -> bool:
    return all(can_skip(cast, reader.outputs[0].dtype) for reader in consumers(cast.outputs[0]))


def _merge_casts(editor: Editor, cast: ir.Node) -> None:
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
