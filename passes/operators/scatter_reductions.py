"""Rewrites a scatter with a reduction as rounds of plain scatters, none of which writes a row twice."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, attribute
from onnxfix.graph.loops import Body
from onnxfix.graph.terms import Term, const, count_to, operands
from onnxfix.graph.values import Array
from onnxfix.legality.kinds import NEEDS_PLUGIN
from onnxfix.passes.operators.scatter import REDUCTIONS, Rows, as_rows
from onnxfix.rewrite import Unsupported, rewrites

_MOST_UNROLLED = 8  # with more rounds than this, a Loop is used
_BOOL = ir.DataType.BOOL
_LOGICAL = {"add": "Or", "max": "Or", "mul": "And", "min": "And"}


@rewrites("ScatterND", "ScatterElements", opset=18, only_for=NEEDS_PLUGIN)
def scatter_in_rounds(op: Builder, node: ir.Node) -> ir.Value:
    """Apply the updates in rounds of Gather, arithmetic and a plain ScatterND, each of which updates a place only once.

    TensorRT's scatters have no reduction. Constant indices are sorted into rounds beforehand. Otherwise a Loop runs as
    many rounds as the most frequent index occurs, each over all the data.
    """
    data, _, _ = operands(op, node, 3)
    reduction = attribute(node, "reduction", "none")
    if (combine := (_LOGICAL if data.dtype == _BOOL else REDUCTIONS).get(reduction)) is None:
        raise Unsupported(f"its reduction {reduction!r} is unknown")
    rows = as_rows(op, node)
    rounds = _round_numbers(rows.targets) if isinstance(rows.targets, np.ndarray) else None
    if rounds is None or rounds.max(initial=0) >= _MOST_UNROLLED:
        return _in_a_loop(rows, combine).shaped(data.sizes).value
    result = rows.data
    for number in np.unique(rounds):
        due = np.flatnonzero(rounds == number).astype(np.int64)
        result = _apply_updates(result, const(op, rows.targets[due]), rows.updates.Gather(due), combine)
    return result.shaped(data.sizes).value


def _round_numbers(targets: Array) -> Array:
    """For each update, how many earlier ones have its target."""
    order = np.argsort(targets, kind="stable")
    rounds = np.empty_like(order)
    rounds[order] = np.arange(order.size) - np.searchsorted(targets[order], targets[order])
    return rounds


def _apply_updates(data: Term, targets: Term, updates: Term, combine: str) -> Term:
    return data.ScatterND(targets.Unsqueeze([1]), data.emit(combine, data.Gather(targets), updates))


def _in_a_loop(rows: Rows, combine: str) -> Term:
    """Run the rounds in a Loop.

    In each round, every waiting update scatters its own number to its target. An update that reads its number back is
    applied, and the others wait for a later round.
    """
    op, count, width = rows.data.op, rows.updates.size(0), rows.data.size(1)
    spare = const(op, rows.data.size(0))  # an extra row, which takes the updates that are not due
    start = rows.data.Concat(rows.data.like(0).Expand([1, width]), axis=0), const(op, rows.targets)
    numbers, unclaimed = count_to(op, count), const(op, -1).Expand([rows.data.size(0) + 1])

    body = Body(op.opset, start)
    data, waiting = body.states
    is_due = body.reading(unclaimed).ScatterND(waiting.Unsqueeze([1]), numbers).Gather(waiting).Equal(numbers)
    updated = _apply_updates(data, is_due.Where(waiting, spare), rows.updates, combine)
    still_waiting = is_due.Where(spare, waiting)
    keep_going = (still_waiting < spare).to(ir.DataType.FLOAT).ReduceMax(keepdims=0) > 0
    graph = body.graph("round", [keep_going, updated, still_waiting])
    final = op.emit("Loop", [const(op, count), np.array(True), *start], {"body": graph}, outputs=2)[0]
    return Term(op, final).part(0, rows.data.size(0), axis=0)
