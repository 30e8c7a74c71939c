"""Replaces sequences by plain tensors, where their items and the positions that are read are known in advance."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Editor, attribute, constant, consumers, inputs, label, op_name, unreliable_sizes
from onnxfix.legality import check, validity
from onnxfix.rewrite import Context, Defect, repairs

_BUILDERS = ("SequenceConstruct", "SequenceEmpty", "SequenceInsert")
_READERS = ("ConcatFromSequence", "SequenceAt", "SequenceLength")


@repairs
def slice_instead_of_sequence(context: Context) -> Iterator[Defect]:
    """Take each piece straight from the tensor, where a SplitToSequence is read only at constant positions.

    PyTorch exports `split`, `chunk` and `unbind` in this way.
    """
    for split in context.editor.nodes("SplitToSequence"):
        if validity.malformation(split) or split.outputs[0].is_graph_output():
            continue
        spans = {reader: _span(split, reader) for reader in consumers(split.outputs[0])}
        problems = (
            check.problems(split, split.version or 1, context.target) if spans and None not in spans.values() else []
        )
        for problem in filter(context.target.minds, problems):
            yield Defect(problem, label(split), partial(_replace_by_slices, context.editor, split, spans))


def _span(split: ir.Node, reader: ir.Node) -> tuple[int, int] | None:
    if op_name(reader) != "SequenceAt" or (known := constant(inputs(reader, 2)[1])) is None:
        return None
    position, given = int(known.item()), inputs(split, 2)[1]
    lengths = constant(given)
    if given is None or (lengths is not None and lengths.ndim == 0):
        length = 1 if lengths is None else int(lengths)
        return (position * length, (position + 1) * length) if position >= 0 else None
    if lengths is None or not -lengths.size <= position < lengths.size:
        return None
    start = int(lengths[:position].sum())
    return start, start + int(lengths[position])


def _replace_by_slices(editor: Editor, split: ir.Node, spans: dict[ir.Node, tuple[int, int] | None]) -> None:
    x, axis = split.inputs[0], attribute(split, "axis", 0)
    for reader, span in spans.items():
        if span and reader.graph is not None:  # the repair of another problem may have removed the reader
            op = Builder(editor.opset)
            if unreliable_sizes.unbinds(split):
                piece = op.Gather(x, span[0], axis=axis)
            else:
                piece = op.Slice(x, [span[0]], [span[1]], [axis])
            editor.replace(reader, op.draft(reader, piece))
    if split.graph is not None:
        editor.remove([split])


@repairs
def spell_out_sequence(context: Context) -> Iterator[Defect]:
    """Read the tensors themselves, where a sequence is put together and read at constant positions.

    PyTorch exports a scripted list in this way, and TensorRT has no sequences.
    """
    items: dict[ir.Value | None, list[ir.Value]] = {}
    for node in context.editor.nodes(*_BUILDERS, *_READERS):
        if validity.malformation(node):
            continue
        if (listed := _items_after(node, items)) is not None:
            items[node.outputs[0]] = listed
        elif op_name(node) in _READERS and (known := items.get(node.inputs[0])) and _can_read(node, known):
            for problem in filter(context.target.minds, check.problems(node, node.version or 1, context.target)):
                yield Defect(problem, label(node), partial(_replace_reader, context.editor, node, known))
    if items:
        context.editor.tidy()


def _position(value: ir.Value | None, count: int, last: int) -> int | None:
    """The constant position in a sequence of `count` items, `last` by default. None if unknown or out of range."""
    known = np.array(last) if value is None else constant(value)
    return int(known.item()) if known is not None and known.size == 1 and -count <= known.item() <= last else None


def _items_after(node: ir.Node, items: dict[ir.Value | None, list[ir.Value]]) -> list[ir.Value] | None:
    if op_name(node) in ("SequenceConstruct", "SequenceEmpty"):
        return list(filter(None, node.inputs))
    if op_name(node) != "SequenceInsert" or (before := items.get(node.inputs[0])) is None:
        return None
    _, item, given = inputs(node, 3)
    at = _position(given, len(before), len(before))
    return None if at is None else [*before[:at], item, *before[at:]]


def _can_read(node: ir.Node, items: list[ir.Value]) -> bool:
    return node.op_type != "SequenceAt" or _read_position(node, items) is not None


def _read_position(node: ir.Node, items: list[ir.Value]) -> int | None:
    return _position(node.inputs[1], len(items), len(items) - 1)


def _replace_reader(editor: Editor, node: ir.Node, items: list[ir.Value]) -> None:
    if node.graph is None:  # the repair of another problem has already removed the node
        return
    op, axis = Builder(max(editor.opset, 13)), attribute(node, "axis")
    if node.op_type == "SequenceLength":
        result = op.const(len(items))
    elif node.op_type == "SequenceAt":
        result = items[_read_position(node, items) or 0]
    else:
        result = op.Concat(*(op.Unsqueeze(x, [axis]) if attribute(node, "new_axis") else x for x in items), axis=axis)
    editor.replace(node, op.draft(node, result))
