"""Turns what a Loop collects in its state into results that it stacks."""

from collections.abc import Iterator
from functools import partial
from typing import cast

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, attribute, consumers, dims, label, op_name, rank
from onnxfix.graph.inference import Declaration, declare
from onnxfix.graph.terms import Term
from onnxfix.passes.structure.while_loops import FIRST_STATE, rejected_loops, unchanged
from onnxfix.rewrite import Context, Defect, repairs

_OPSET = 14


@repairs
def stack_loop_results(context: Context) -> Iterator[Defect]:
    """Let a Loop stack the tensors that it appends to a list or to a growing state, and join them afterwards.

    TorchScript exports `outputs.append(y)` and `torch.cat([so_far, y])` in a loop in this way. TensorRT has no lists,
    and needs a state to keep its shape. The body must not read what it has collected.
    """
    for loop, problem in rejected_loops(context):
        if _first_collection(loop):
            yield Defect(problem, label(loop), partial(_stack_all, context.editor, loop))


def _first_collection(loop: ir.Node) -> tuple[int, ir.Value] | None:
    found = ((state, _appended(loop, state)) for state in range(len(loop.inputs) - FIRST_STATE))
    return next(((state, item) for state, item in found if item), None)


def _stack_all(editor: Editor, loop: ir.Node) -> None:
    while found := _first_collection(loop):
        loop = _stack(editor, loop, *found)


def _appended(loop: ir.Node, state: int) -> ir.Value | None:
    """The tensor that each iteration appends to this state, if it always has the same shape."""
    body = attribute(loop, "body")
    before, result = body.inputs[FIRST_STATE + state], loop.outputs[state]
    step = after.producer() if (after := unchanged(body.outputs[1 + state])) else None
    if step is None or consumers(before) != [step] or before.is_graph_output() or step.inputs[0] is not before:
        return None
    is_unread = all(
        reader.op_type == "Identity" and not consumers(reader.outputs[0]) for reader in consumers(step.outputs[0])
    )
    if len(step.inputs) != 2 or step.inputs[1] is before or not is_unread or rank(item := step.inputs[1]) is None:
        return None
    if sum(unchanged(value) is after for value in body.outputs) > 1:
        return None
    if op_name(step) == "Concat":
        return item if _has_fixed_size(item, attribute(step, "axis")) else None
    start = first.producer() if (first := loop.inputs[FIRST_STATE + state]) else None
    if (
        op_name(step) != "SequenceInsert"
        or not (start and op_name(start) == "SequenceEmpty")
        or result.is_graph_output()
    ):
        return None
    readers = consumers(result)
    is_joined = all(
        op_name(one) == "ConcatFromSequence"
        and (attribute(one, "new_axis") or _has_fixed_size(item, attribute(one, "axis")))
        for one in readers
    )
    return item if readers and is_joined else None


def _has_fixed_size(value: ir.Value | None, axis: int) -> bool:
    return isinstance((dims(value) or ())[axis], int)


def _stack(editor: Editor, loop: ir.Node, state: int, item: ir.Value) -> ir.Node:
    """Returns the new Loop, which lacks the state."""
    body, op = attribute(loop, "body"), Builder(_OPSET)
    (step,) = consumers(body.inputs.pop(FIRST_STATE + state))
    body.outputs.pop(1 + state)
    body.outputs.append(copy := op.Identity(item))
    declare(copy, Declaration(item.type, item.shape))
    editor.insert(op.take(), before=step)
    editor.remove([*consumers(step.outputs[0]), step])

    given, results = list(loop.inputs), list(loop.outputs)
    first, collected = given.pop(FIRST_STATE + state), results.pop(state)
    settings = {"body": loop.attributes.pop("body")}
    *others, stacked = op.emit("Loop", given, settings, outputs=len(loop.outputs), version=loop.version)
    replacements = dict(zip(results, others, strict=True))
    readers = [] if op_name(step) == "Concat" or not first else consumers(collected)
    for reader in readers:
        is_new = attribute(reader, "new_axis")
        replacements[reader.outputs[0]] = op.Identity(_joined(Term(op, stacked), attribute(reader, "axis"), is_new))
    if not readers and first:
        axis = attribute(step, "axis")
        replacements[collected] = op.Concat(first, _joined(Term(op, stacked), axis, False, Term(op, first)), axis=axis)
    editor.insert(op.take(), before=loop)
    for old, new in replacements.items():
        editor.redirect(old, new)
    editor.remove([*readers, loop])
    editor.tidy()
    return cast(ir.Node, stacked.producer())


def _joined(stacked: Term, axis: int, is_new_axis: bool, like: Term | None = None) -> Term:
    """Join the items along one of their axes. `like` has their other sizes, which a Loop that never ran cannot tell."""
    axis %= stacked.rank - (not is_new_axis)
    moved = stacked.Transpose(perm=[*range(1, axis + 1), 0, *range(axis + 1, stacked.rank)]) if axis else stacked
    if is_new_axis:
        return moved
    sizes = like.sizes if like else stacked.sizes[1:]
    return moved.shaped([*sizes[:axis], stacked.size(0) * stacked.size(axis + 1), *sizes[axis + 1 :]])
