"""Sequences that stand only for the pieces of one tensor."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, attribute, constant, consumers, inputs, label, op_name
from onnxfix.rewrite import Context, Defect, repairs
from onnxfix.targets import legality, validity


@repairs
def slice_instead_of_sequence(context: Context) -> Iterator[Defect]:
    """Take each piece straight from the tensor, where a SplitToSequence is read only at constant positions.

    PyTorch exports `split`, `chunk` and `unbind` in this way.
    """
    for split in [node for node in all_nodes(context.model.graph) if op_name(node) == "SplitToSequence"]:
        if validity.malformation(split) or split.outputs[0].is_graph_output():
            continue
        spans = {reader: _span(split, reader) for reader in consumers(split.outputs[0])}
        problems = (
            legality.problems(split, split.version or 1, context.target) if spans and None not in spans.values() else []
        )
        for problem in filter(context.target.minds, problems):
            yield Defect(problem, label(split), partial(_slice, context.editor, split, spans))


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


def _slice(editor: Editor, split: ir.Node, spans: dict[ir.Node, tuple[int, int] | None]) -> None:
    (x, lengths), axis = inputs(split, 2), attribute(split, "axis", 0)
    for reader, span in spans.items():
        if span and reader.graph is not None:  # else it went with an earlier problem of the same node
            op = Builder(editor.opset)
            if lengths is None and not attribute(split, "keepdims", 1):
                piece = op.Gather(x, span[0], axis=axis)
            else:
                piece = op.Slice(x, [span[0]], [span[1]], [axis])
            editor.replace(reader, op.draft(reader, piece))
    if split.graph is not None:
        editor.remove([split])
