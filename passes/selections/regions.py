"""Finds the nodes that work on the rows of a selection, up to where the sizes are fixed again.

The selected axis gets a name of its own, and shape inference shows where that axis goes.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, constant, dims, inputs, need_constant, op_name, rank
from onnxfix.graph.extraction import reads
from onnxfix.graph.inference import infer_node
from onnxfix.graph.values import TAG, Dim, contents, shared_shape
from onnxfix.legality import validity
from onnxfix.rewrite import Unsupported

# If the result of one of these still has the axis, each of its rows comes from one row.
_ROW_BY_ROW = frozenset(
    """Abs Add And ArgMax ArgMin Cast Ceil Clip Concat ConstantOfShape Cos Div Elu Equal Erf Exp Expand Flatten Floor
    Gather GatherND Gelu Gemm Greater GreaterOrEqual HardSigmoid HardSwish Identity LeakyRelu Less LessOrEqual Log
    MatMul Max Min Mul Neg Not Or PRelu Pow Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape
    Round Sigmoid Sign Sin Slice Softplus Split Sqrt Squeeze Sub Tanh Transpose Unsqueeze Where Xor""".split()
)
_BY_BATCH = frozenset("AveragePool Conv ConvTranspose GlobalAveragePool MaxPool".split())
_FROM_AN_AXIS = frozenset(["LayerNormalization", "LogSoftmax", "Softmax"])
_SHAPE_OPERAND = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1}


class Role(enum.Enum):
    ROW_BY_ROW = enum.auto()
    LOOK_UP = enum.auto()  # the rows hold indices
    JOIN = enum.auto()  # with rows that are always there
    FLATTEN = enum.auto()
    TAKE_FIRST = enum.auto()
    TAKE = enum.auto()
    TOP = enum.auto()
    SCATTER = enum.auto()


class Rows(NamedTuple):
    """The axis of a tensor that holds the selected rows."""

    name: str
    axis: int


class Step(NamedTuple):
    node: ir.Node
    role: Role
    read: Sequence[Rows | None]  # for each input
    result: Rows | None


class Region:
    """Raises `Unsupported` if the number of rows shows anywhere. `sources` all select the same rows."""

    def __init__(self, sources: Sequence[ir.Node]) -> None:
        self.sources, self.steps = sources, list[Step]()
        self.most_read = 0.0  # how many of the first rows matter
        self._least: dict[Dim, int] = {}  # by the name of an axis: how many rows it has in every run
        self._shortened: set[Dim] = set()
        self.name = self._new_name(0)
        visited = list(sources)
        try:
            self._walk(visited)
        finally:
            for node in visited:
                infer_node(node)

    def _walk(self, visited: list[ir.Node]) -> None:
        tracked = {source.outputs[0] for source in self.sources}
        for source in self.sources:
            shape = (rank(source.inputs[0]), self.name) if source.op_type == "NonZero" else (self.name, 3)
            source.outputs[0].shape = shared_shape(shape)
        for node in self.sources[0].graph or ():
            if not tracked.isdisjoint(reads(node)):
                visited.append(node)
                infer_node(node)
                read = list(map(self._rows, node.inputs))
                if validity.obstacle_to_passes(node) or tracked.isdisjoint(node.inputs):
                    raise Unsupported(f"{op_name(node)} reads the rows")
                self.steps.append(Step(node, self._role(node, read), read, self._rows(node.outputs[0])))
                tracked.update(value for value in node.outputs if self._rows(value) or self._counts(value))
        if any(value.is_graph_output() for value in tracked):
            raise Unsupported("an output has as many rows as were selected")

    def _new_name(self, least: int) -> str:
        self._least[name := f"selected {len(self._least)}{TAG}"] = least
        return name

    def _rows(self, value: ir.Value | None) -> Rows | None:
        found = [Rows(str(size), axis) for axis, size in enumerate(dims(value) or ()) if size in self._least]
        if len(found) > 1:
            raise Unsupported("it pairs the rows with each other")
        return found[0] if found else None

    def _counts(self, value: ir.Value | None) -> bool:
        """Whether the value is a shape that holds the number of rows."""
        known = contents(value)
        return known is not None and known.dtype == object and any(size in self._least for size in known.flat)

    def _role(self, node: ir.Node, read: list[Rows | None]) -> Role:
        op, first = op_name(node), read[0]
        counts = [at for at, value in enumerate(node.inputs) if self._counts(value)]
        if op == "Shape" or (counts and counts != [_SHAPE_OPERAND.get(op)]):
            # Inference has evaluated it without knowing the number, so the result holds for any number.
            if (known := contents(node.outputs[0])) is not None and None not in known.flat:
                return Role.ROW_BY_ROW
        elif op == "ScatterND":
            if first is None and read[1] == read[2] == Rows(read[1].name if read[1] else "", 0):
                self._reads(read[1], math.inf)
                return Role.SCATTER
        elif role := self._along_the_rows(node, read):
            return role
        elif self._is_row_by_row(node, read):
            return Role.LOOK_UP if op.startswith("Gather") and read[1] else Role.ROW_BY_ROW
        raise Unsupported(f"{op} depends on how many rows were selected")

    def _along_the_rows(self, node: ir.Node, read: list[Rows | None]) -> Role | None:
        op, result, rows = op_name(node), node.outputs[0], next(filter(None, read), None)
        if rows is None or rank(result) is None:
            return None
        is_along = attribute(node, "axis", -1 if op == "TopK" else 0) in (
            rows.axis,
            rows.axis - (rank(node.inputs[0]) or 0),
        )
        if op == "Concat" and is_along:
            sizes = [(dims(value) or [None] * (rows.axis + 1))[rows.axis] for value in node.inputs]
            least = sum(size if isinstance(size, int) else self._least.get(size, 0) for size in sizes)
            self._rename(result, rows.axis, least, is_short=all(one.name in self._shortened for one in read if one))
            return Role.JOIN
        if any(read[1:]):
            return None
        if (
            op == "Reshape"
            and rows.axis == 0
            and rank(result) == 1
            and _row_size(node.inputs[0], rows) not in (None, 1)
        ):
            self._rename(result, 0, 0, is_short=rows.name in self._shortened)
            return Role.FLATTEN
        if op == "Slice" and (count := leading_count(node, rows.axis)) is not None:
            self._reads(rows, count)
            if count > self._least[rows.name]:
                self._rename(result, rows.axis, self._least[rows.name], is_short=True)
            else:
                _resize(result, rows.axis, count)
            return Role.TAKE_FIRST
        if op == "TopK" and is_along and len(node.inputs) == 2:
            self._reads(rows, math.inf)
            return Role.TOP if need_constant(node.inputs[1], "k").item() <= self._least[rows.name] else None
        if op == "Gather" and is_along:
            self._reads(rows, math.inf)
            return Role.TAKE
        return None

    def _is_row_by_row(self, node: ir.Node, read: list[Rows | None]) -> bool:
        op, first, x, result = op_name(node), read[0], node.inputs[0], node.outputs[0]
        if op in ("Flatten", "Reshape"):
            return first is not None and self._keeps_rows(x, first, result)
        if len({one.name for one in read if one}) > 1 or not all(self._rows(v) for v in node.outputs if v.name):
            return False
        if op in _BY_BATCH:
            return first is not None and first.axis == 0 and not any(read[1:]) and len(node.outputs) == 1
        if op in _FROM_AN_AXIS:
            axis = attribute(node, "axis", 1 if op != "LayerNormalization" and (node.version or 1) < 13 else -1)
            return first is not None and first.axis < axis % (rank(x) or 1)
        if op == "Div" and not (result.dtype and result.dtype.is_floating_point()):  # another row may hold a 0
            return read[1] is None
        return op in _ROW_BY_ROW and not (op == "GatherND" and first) and not (op == "Gather" and all(read))

    def _keeps_rows(self, x: ir.Value | None, rows: Rows, result: ir.Value) -> bool:
        """Whether a Reshape leaves as many elements before and behind the axis. That gives a size of -1 its name."""
        before, after = dims(x) or (), dims(result) or ()
        axis = next((at for at, size in enumerate(after) if size in (None, rows.name)), None)
        if axis is None or not all(isinstance(size, int) for size in (*after[:axis], *after[axis + 1 :])):
            return False
        _resize(result, axis, rows.name)
        is_same = _row_size(x, rows) is not None and _row_size(x, rows) == _row_size(result, Rows(rows.name, axis))
        return is_same and _product(before[: rows.axis]) == _product(after[:axis])

    def _reads(self, rows: Rows | None, count: float) -> None:
        if rows and rows.name not in self._shortened:
            self.most_read = max(self.most_read, count)

    def _rename(self, value: ir.Value, axis: int, least: int, *, is_short: bool) -> None:
        _resize(value, axis, name := self._new_name(least))
        self._shortened.update([name] * is_short)


def leading_count(node: ir.Node, axis: int) -> int | None:
    """For a Slice that takes the first rows along this axis and does nothing else: how many."""
    x, *given = inputs(node, 5)
    starts, ends, axes, steps = (
        default if v is None else constant(v) for v, default in zip(given, (None, None, 0, 1), strict=True)
    )
    if any(one is None or np.size(one) != 1 for one in (starts, ends, axes, steps)):
        return None
    start, end, along, step = (np.asarray(one).item() for one in (starts, ends, axes, steps))
    return end if (start, step) == (0, 1) and end > 0 and along in (axis, axis - (rank(x) or 0)) else None


def _resize(value: ir.Value, axis: int, size: Dim) -> None:
    shape = dims(value) or ()
    value.shape = shared_shape((*shape[:axis], size, *shape[axis + 1 :]))


def _row_size(value: ir.Value | None, rows: Rows) -> int | None:
    return _product((dims(value) or ())[rows.axis + 1 :])


def _product(sizes: Sequence[Dim]) -> int | None:
    fixed = [size for size in sizes if isinstance(size, int)]
    return math.prod(fixed) if len(fixed) == len(sizes) else None
