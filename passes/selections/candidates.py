"""NonZero and NonMaxSuppression as a fixed list of candidates, with a mask that says which are selected."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, attribute, dims, inputs, need_constant, need_rank
from onnxfix.graph.loops import Body
from onnxfix.graph.terms import Size, Term, const, count_to, operands
from onnxfix.rewrite import Unsupported

_MOST_STEPS = 1024


class Candidates(NamedTuple):
    indices: Term  # in the form and the order of the operator's result
    is_selected: Term  # a vector


def of_non_zero(op: Builder, node: ir.Node) -> Candidates:
    (x,) = operands(op, node, 1)
    rows = [axis.Unsqueeze([0]) for axis in _coordinates(op, x.sizes)]
    return Candidates(rows[0].Concat(*rows[1:], axis=0), x.to(ir.DataType.BOOL).Reshape([-1]))


def suppression_steps(node: ir.Node, most_read: float) -> int:
    """How many boxes of each class have to be found, if only the first `most_read` results are read."""
    boxes, scores, limit, _, _ = inputs(node, 5)
    if need_rank(boxes) != 3 or need_rank(scores) != 3:
        raise Unsupported("its boxes or scores do not have three axes")
    available = count if isinstance(count := (dims(boxes) or ())[1], int) else math.inf
    steps = int(min(need_constant(limit, "number of boxes").item() if limit else 0, available, most_read))
    if not 0 < steps <= _MOST_STEPS:
        raise Unsupported(f"it would take {steps} steps")
    return steps


def of_suppression(op: Builder, node: ir.Node, steps: int) -> Candidates:
    """Each step takes the best box that is left in every class, and drops those that overlap it."""
    boxes, scores, _, most_overlap, least_score = operands(op, node, 5)
    dropped = scores.like(-np.inf)
    if least_score is not None:
        scores = (scores > least_score).Where(scores, dropped)
    first, second = boxes.part(0, 2), boxes.part(2, 4)
    is_centred = attribute(node, "center_point_box")
    low, high = (first - second / 2, first + second / 2) if is_centred else (first.Min(second), first.Max(second))
    area = (high - low).part(0, 1) * (high - low).part(1, 2)
    table = low.Concat(high, area, axis=2)
    columns = [table.Transpose(perm=[0, 2, 1]).part(at, at + 1, axis=1) for at in range(5)]
    images, classes, count = scores.sizes
    numbers, rows = count_to(op, count), const(op, 0).Expand([images, classes, len(columns)])

    body = Body(op.opset, [scores])
    (left,) = body.states
    best = left.ArgMax(axis=2)
    chosen = body.reading(table).GatherElements(best + rows, axis=1)
    own = [chosen.part(at, at + 1) for at in range(len(columns))]
    height, width = ((own[at + 2].Min(columns[at + 2]) - own[at].Max(columns[at])).Relu() for at in (0, 1))
    shared = height * width
    limit = 0.0 if most_overlap is None else most_overlap
    is_dropped = (shared / (own[4] + columns[4] - shared) > limit) | best.Equal(numbers)
    results = [body.condition.Identity(), is_dropped.Where(dropped, left), best, left.GatherElements(best, axis=2)]
    graph = body.graph("suppress", results)
    _, *stacked = op.emit("Loop", [const(op, steps), np.array(True), scores], {"body": graph}, outputs=3)

    found, score = (Term(op, one).shaped([steps, images * classes]).Transpose().Reshape([-1]) for one in stacked)
    image, label, box = (one.Unsqueeze([1]) for one in (*_coordinates(op, [images, classes, steps])[:2], found))
    return Candidates(image.Concat(label, box, axis=1), score > dropped)


def _coordinates(op: Builder, sizes: Sequence[Size]) -> list[Term]:
    """For each axis, the index along it of every element of such a tensor."""
    rest, found = count_to(op, math.prod(sizes)), list[Term]()
    for size in sizes[:0:-1]:
        above = rest // size
        rest, found = above, [rest - above * size, *found]
    return [rest, *found]
