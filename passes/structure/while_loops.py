"""Turns while loops into counted ones."""

import functools
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Editor, attribute, label, op_name
from onnxfix.graph.nodes import detach
from onnxfix.graph.terms import Term, at_least, const
from onnxfix.graph.values import element_count, small_constant
from onnxfix.legality import Problem, check, validity
from onnxfix.legality.conditions.control_flow import runs_to_the_end
from onnxfix.legality.kinds import LOOP_FORM, NO_KERNEL, UNSUPPORTED
from onnxfix.rewrite import Context, Defect, Unsupported, repairs

_OPSET = 14
_INT64 = ir.DataType.INT64
FIRST_STATE = 2  # among the inputs of a Loop and of its body. The body's outputs lack the counter.
_COUNTERS = (_INT64, ir.DataType.INT32)
_EXTRA_ITERATIONS = {"Less": 0, "LessOrEqual": 1, "Greater": 0, "GreaterOrEqual": 1}


@repairs
def count_while_loop(context: Context) -> Iterator[Defect]:
    """Work out beforehand how often a Loop runs, where its condition compares a counter with a limit.

    TensorFlow and TorchScript export recurrent layers as such while loops. TensorRT stacks a Loop's results only if it
    has a trip count.
    """
    for node, problem in rejected_loops(context):
        if not runs_to_the_end(attribute(node, "body")) and any(node.inputs[1:2]):
            op = Builder(_OPSET)
            try:
                trips = _trip_count(op, node)
            except Unsupported:
                trips = None
            if trips is not None:
                yield Defect(problem, label(node), partial(_count, context.editor, node, trips))
            detach(op.take())


def _trip_count(op: Builder, loop: ir.Node) -> Term:
    limits = list(_limits(op, loop, attribute(loop, "body").outputs[0]))
    most, starts = (None if value is None else _outside(op, loop, value) for value in loop.inputs[:2])
    if not limits or starts is None:
        raise Unsupported("its condition is no comparison")
    trips = at_least(_least(limits), 1)
    trips = starts.Where(at_least(_least([trips, most.to(_INT64)]), 0) if most else trips, 0)
    known = small_constant(trips.value)
    return trips if known is None else const(op, known)


def _least(terms: list[Term]) -> Term:
    return functools.reduce(lambda a, b: (a < b).Where(a, b), terms)


def _limits(op: Builder, loop: ir.Node, condition: ir.Value | None) -> Iterator[Term]:
    """For each comparison that the condition joins by And: the first iteration, counted from 1, in which it fails."""
    condition = unchanged(condition)
    node = condition.producer() if condition else None
    if condition is attribute(loop, "body").inputs[1]:
        return
    if node is None or op_name(node) not in ("And", *_EXTRA_ITERATIONS):
        raise Unsupported("its condition is no comparison")
    if node.op_type == "And":
        yield from (limit for part in node.inputs for limit in _limits(op, loop, part))
        return
    counter, bound = node.inputs[:: 1 if node.op_type.startswith("Less") else -1]
    yield _outside(op, loop, bound).to(_INT64) + (_EXTRA_ITERATIONS[node.op_type] + 1) - _first_count(op, loop, counter)


def _first_count(op: Builder, loop: ir.Node, counter: ir.Value | None) -> Term:
    """The value in the first iteration of an integer that grows by 1 in each."""
    body, (base, offset) = attribute(loop, "body"), _as_sum(counter)
    if base is body.inputs[0]:
        return const(op, offset)
    for first, before, after in zip(
        loop.inputs[FIRST_STATE:], body.inputs[FIRST_STATE:], body.outputs[1:], strict=False
    ):
        if base and before is base and _as_sum(after) == (base, 1) and base.dtype in _COUNTERS:
            return _outside(op, loop, first).to(_INT64) + offset
    raise Unsupported("its condition reads no counter")


def _as_sum(value: ir.Value | None) -> tuple[ir.Value | None, int]:
    node = value.producer() if (value := unchanged(value)) else None
    for base, step in (node.inputs, node.inputs[::-1]) if node and op_name(node) == "Add" else ():
        if (known := small_constant(step)) is not None and known.size == 1 and known.dtype.kind == "i":
            source, offset = _as_sum(base)
            return source, offset + known.item()
    return value, 0


def unchanged(value: ir.Value | None) -> ir.Value | None:
    """The value before any Identity, and any Cast that keeps a counter or a condition."""
    while value and (node := value.producer()) and op_name(node) in ("Cast", "Identity") and (x := node.inputs[0]):
        if x.dtype != value.dtype and {x.dtype, value.dtype} != set(_COUNTERS):
            break
        value = x
    return value


def _outside(op: Builder, loop: ir.Node, value: ir.Value | None) -> Term:
    """A number that is the same in every iteration, as the graph around the Loop has it."""
    body, value = attribute(loop, "body"), unchanged(value)
    states = zip(loop.inputs[FIRST_STATE:], body.inputs[FIRST_STATE:], body.outputs[1:], strict=False)
    value = next((first for first, before, after in states if before is value is unchanged(after)), value)
    if value is None or value.dtype is None or value.dtype.is_floating_point() or element_count(value) != 1:
        raise Unsupported("its limit is no integer")
    if (known := small_constant(value)) is not None:
        return const(op, known.reshape(()), value.dtype)
    if value.graph is body:
        raise Unsupported("its limit may change")
    return Term(op, value).shaped([])


def _count(editor: Editor, loop: ir.Node, trips: Term) -> None:
    body, op = attribute(loop, "body"), Builder(editor.opset)
    editor.insert(nodes := trips.op.take(), before=loop)
    editor.set_input(loop, 0, trips.value)
    editor.set_input(loop, 1, op.const(np.True_))
    editor.abandon([body.outputs[0], *(value for node in nodes for value in node.outputs)])
    body.outputs[0] = op.Identity(body.inputs[1])
    editor.insert(op.take(), before=body[0])
    editor.tidy()


def rejected_loops(context: Context) -> Iterator[tuple[ir.Node, Problem]]:
    for loop in context.editor.nodes("Loop"):
        problem = None if validity.damage(loop) else check.rejection(loop, context.target)
        if problem and problem.kind in (LOOP_FORM, NO_KERNEL, UNSUPPORTED):
            yield loop, problem
