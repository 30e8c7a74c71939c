"""Computes on all the candidates of a selection, and applies its mask where the sizes are fixed again."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.errors import trace
from onnxfix.graph import Builder, Editor, attribute, constant, dims, inputs, label, op_name, rank, same_size
from onnxfix.graph.inference import declare, infer_node
from onnxfix.graph.terms import Term, const, count_to, operands
from onnxfix.graph.unreliable_sizes import SELECTED, UNSTEADY
from onnxfix.legality import check, validity
from onnxfix.passes.selections import candidates
from onnxfix.passes.selections.regions import Region, Role, Rows, Step, leading_count
from onnxfix.rewrite import Context, Defect, Unsupported, repairs

_OPSET = 18
_BOOL, _INT32, _INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
_MOVING = ("Cast", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_NAN_CAVEAT = "among scores or boxes that include NaN, it may keep other boxes than before"


@repairs
def select_at_fixed_size(context: Context) -> Iterator[Defect]:
    """Compute on all rows, or on as many boxes as can be kept, and leave out the others where the size is fixed again.

    TensorRT and NPUs need every size beforehand, and that of NonZero or NonMaxSuppression depends on the data. This
    fires if the rows are processed one by one, and then scattered back as in `x[mask] = f(x[mask])`, or padded and cut
    to a fixed count as a detector's are. The suppression becomes a Loop with a step for each box that a class keeps.
    """
    groups = defaultdict[object, list[ir.Node]](list)
    for node in context.editor.nodes("NonMaxSuppression", "NonZero"):
        if not validity.obstacle_to_passes(node) and rank(node.inputs[0]):
            groups[(node.graph, _mask_behind(node.inputs[0])) if node.op_type == "NonZero" else node].append(node)
    for sources in groups.values():
        first = sources[0]
        if problem := check.rejection(first, context.target):
            try:
                region = Region(sources)
                steps = 0 if first.op_type == "NonZero" else candidates.suppression_steps(first, region.most_read)
            except Unsupported as refusal:  # the node's own finding says what could be done
                trace(f"select-at-fixed-size declined {label(first)}: {refusal}")
                continue
            mend = _Padding(context.editor, region, steps).apply
            yield Defect(problem, label(first), mend, caveat=_NAN_CAVEAT if steps else None)


@repairs
def scatter_by_counting(context: Context) -> Iterator[Defect]:
    """Write `masked_scatter` with a running count of the mask, a Gather and a Where.

    PyTorch exports it, and `x[mask] = values`, with a NonZero. Models that mix images into text place their embeddings
    in this way.
    """
    for node in context.editor.nodes("ScatterND"):
        if (parts := _masked_scatter(node)) and (problem := check.rejection(parts[0], context.target)):
            yield Defect(problem, label(parts[0]), partial(_count_instead, context.editor, node, *parts))


def _mask_behind(value: ir.Value | None) -> ir.Value | None:
    while value and (node := value.producer()) and node.op_type in ("Cast", "Identity"):
        if not (node.inputs[0] and node.inputs[0].dtype == _BOOL):
            break
        value = node.inputs[0]
    return value


def _made_by(value: ir.Value | None, op: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and op_name(node) == op and not validity.obstacle_to_passes(node) else None


def _selection_of_places(scatter: ir.Node) -> ir.Node | None:
    """The NonZero that gives a plain ScatterND its indices, if its mask covers the leading axes of the data."""
    transpose = _made_by(scatter.inputs[1], "Transpose") if attribute(scatter, "reduction", "none") == "none" else None
    selection = (
        transpose and attribute(transpose, "perm", [1, 0]) == [1, 0] and _made_by(transpose.inputs[0], "NonZero")
    )
    if not selection or not rank(mask := selection.inputs[0]) or rank(data := scatter.inputs[0]) is None:
        return None
    pairs = zip(dims(mask) or (), dims(data) or (), strict=False)
    asked = (expand := _made_by(mask, "Expand")) and _made_by(expand.inputs[1], "Shape")
    is_expanded = asked and asked.inputs[0] is data and not asked.attributes and rank(mask) == rank(data)
    return selection if is_expanded or all(same_size(*pair) for pair in pairs) else None


def _masked_scatter(node: ir.Node) -> tuple[ir.Node, ir.Value] | None:
    """The NonZero, and the vector from whose start the values come."""
    selection = None if validity.obstacle_to_passes(node) else _selection_of_places(node)
    cut = selection and rank(selection.inputs[0]) == rank(node.inputs[0]) and _made_by(node.inputs[2], "Slice")
    if not (selection and cut and (source := cut.inputs[0]) and rank(source) == 1 and len(cut.inputs) > 2):
        return None
    # The scatter takes as many values as there are places, so where the Slice ends need not be known.
    starts, steps = (constant(value) for value in (cut.inputs[1], inputs(cut, 5)[4]))
    is_plain = inputs(cut, 5)[4] is None or (steps is not None and steps.tolist() == [1])
    return (selection, source) if is_plain and starts is not None and starts.tolist() == [0] else None


def _count_instead(editor: Editor, scatter: ir.Node, selection: ir.Node, source: ir.Value) -> None:
    op = Builder(_OPSET)
    data, mask = operands(op, scatter, 3)[0], operands(op, selection, 1)[0].to(_BOOL)
    flat = mask.Reshape([-1]).to(_INT32)
    numbers = (flat.CumSum(const(op, 0)) * flat).to(_INT64)  # from 1, and 0 where the data stays
    values = data.like([0]).Concat(source, axis=0).Gather(numbers).shaped(data.sizes)
    editor.replace(scatter, op.draft(scatter, mask.Where(values, data).value))
    editor.tidy()


class _Padding:
    """The nodes that work row by row stay as they are, and get more rows."""

    def __init__(self, editor: Editor, region: Region, suppression_steps: int) -> None:
        self._editor, self._region, self._suppression_steps = editor, region, suppression_steps
        self._op = Builder(_OPSET)
        self._masks: dict[str, Term] = {}
        self._orders: dict[str, Term] = {}
        self._positions: set[ir.Value | None] = set()  # the values that hold only the candidates' own indices

    def apply(self) -> None:
        op, region = self._op, self._region
        in_place = {step.node for step in region.steps if step.role == Role.SCATTER and _selection_of_places(step.node)}
        for source in region.sources:
            steps = self._suppression_steps
            found = candidates.of_suppression(op, source, steps) if steps else candidates.of_non_zero(op, source)
            self._masks.setdefault(region.name, found.is_selected)
            self._positions.add(self._replace(source, found.indices))
        for step in region.steps:
            self._pad(step, is_in_place=step.node in in_place)
        self._editor.abandon(term.value for term in (*self._masks.values(), *self._orders.values()))
        self._editor.tidy()

    def _pad(self, step: Step, *, is_in_place: bool) -> None:
        node, op = step.node, self._op
        given, rows = operands(op, node, len(node.inputs)), next(filter(None, step.read), Rows("", 0))
        for value in node.outputs if step.result else ():
            _forget_size(value)
        match step.role:
            case Role.LOOK_UP if node.inputs[1] not in self._positions:  # an unselected row may hold any number
                self._set_input(node, 1, self._masked(given[1], rows, 0))
            case Role.JOIN if step.result:
                parts = [
                    self._masks[one.name] if one else const(op, True, _BOOL).Expand([x.size(rows.axis)])
                    for x, one in zip(given, step.read, strict=True)
                ]
                self._masks[step.result.name] = parts[0].Concat(*parts[1:], axis=0)
            case Role.FLATTEN if step.result:
                spread = self._masks[rows.name].along(0, given[0].rank).Expand(given[0].shape)
                self._masks[step.result.name] = spread.Reshape([-1])
            case Role.TAKE_FIRST:
                first = self._order(rows).part(0, leading_count(node, rows.axis) or 0)
                self._masks |= {step.result.name: self._masks[rows.name].Gather(first)} if step.result else {}
                self._replace(node, given[0].Gather(first, axis=rows.axis))
                return
            case Role.TAKE:
                at, count = given[1].to(_INT64), self._masks[rows.name].to(_INT32).ReduceSum(keepdims=0).to(_INT64)
                self._set_input(node, 1, self._order(rows).Gather((at < 0).Where(at + count, at)))
            case Role.TOP:
                worst = _extreme(given[0].dtype, is_lowest=attribute(node, "largest", 1))
                self._set_input(node, 0, self._masked(given[0], rows, worst).Gather(self._order(rows), axis=rows.axis))
            case Role.SCATTER:
                self._replace(node, (self._blended if is_in_place else self._scattered)(node, rows))
                return
        self._editor.insert(op.take(), before=node)
        infer_node(node)
        if node.op_type in _MOVING and node.inputs[0] in self._positions:
            self._positions.update(node.outputs)

    def _blended(self, scatter: ir.Node, rows: Rows) -> Term:
        data, _, updates = operands(self._op, scatter, 3)
        mask = self._masks[rows.name].shaped(data.sizes[: data.rank - updates.rank + 1])
        return mask.along(0, data.rank).Where(updates.shaped(data.sizes), data)

    def _scattered(self, scatter: ir.Node, rows: Rows) -> Term:
        """The rows that are not selected go to a spare row, which is dropped."""
        data, indices, updates = operands(self._op, scatter, 3)
        length, is_first = data.size(0), count_to(self._op, indices.size(-1)).Equal(0).to(_INT64)
        from_the_start = (indices < 0).Where(indices + is_first * length, indices)
        longer = data.Concat(data.like(0).Expand([1, *data.sizes[1:]]), axis=0)
        places = self._masked(from_the_start, rows, is_first * length)
        scattered: Term = longer.ScatterND(places, updates, reduction=attribute(scatter, "reduction"))
        return scattered.part(0, length, axis=0)

    def _masked(self, x: Term, rows: Rows, filler: "Term | float") -> Term:
        return self._masks[rows.name].along(rows.axis, x.rank).Where(x, x.like(filler))

    def _order(self, rows: Rows) -> Term:
        """The positions of the selected rows, and then those of the others."""
        if rows.name not in self._orders:
            mask = self._masks[rows.name]
            numbers, so_far = count_to(self._op, mask.size(0)).to(_INT32), mask.to(_INT32).CumSum(const(self._op, 0))
            places = mask.Where(so_far - 1, so_far.Gather(const(self._op, -1)) + numbers - so_far)
            self._orders[rows.name] = numbers.ScatterElements(places, numbers).to(_INT64)
        return self._orders[rows.name]

    def _set_input(self, node: ir.Node, position: int, term: Term) -> None:
        self._editor.insert(self._op.take(), before=node)
        self._editor.set_input(node, position, term.value)

    def _replace(self, node: ir.Node, term: Term) -> ir.Value:
        """Unlike a draft, this keeps the nodes of a mask, which later steps read."""
        new = term.Identity().value
        self._editor.insert(self._op.take(), before=node)
        self._editor.redirect(node.outputs[0], new)
        self._editor.remove([node])
        _forget_size(new)
        return new


def _forget_size(value: ir.Value) -> None:
    if not value.is_graph_output():
        declare(value, None)
    for mark in (SELECTED, UNSTEADY):
        value.meta.data.pop(mark, None)


def _extreme(dtype: ir.DataType, *, is_lowest: bool) -> float:
    if dtype.is_floating_point():
        return -math.inf if is_lowest else math.inf
    return int(dtype.min if is_lowest else dtype.max)
