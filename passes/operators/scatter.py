"""Rewrites for ScatterND and ScatterElements.

The main one appends the updates to the data, and gathers for each row the last update to it, or else the row itself.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Outputs,
    attribute,
    constant,
    dims,
    inputs,
    need_dim,
    type_name,
)
from onnxfix.graph.terms import TO_THE_END, Size, Term, check_axis, const, count_to, operands
from onnxfix.rewrite import Unsupported, rewrites

_LARGEST_MAP = 2**22  # the most rows for a precomputed index map, which is stored in the model
_MOST_REDUCED_UPDATES = 2**16  # each doubling is one more pass over the data
REDUCTIONS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


class Rows(NamedTuple):
    """A scatter as `data[targets[i]] = updates[i]` on two matrices."""

    data: Term
    updates: Term
    targets: Any  # an array if the indices are constant, else a Term


@rewrites("ScatterND", "ScatterElements", opset=18)
def scatter_by_gather(op: Builder, node: ir.Node) -> ir.Value:
    """Write a scatter as a Gather from the data and the updates.

    For constant indices, the map is computed once. Otherwise TopK sorts the indices at run time, in memory that
    grows in step with the data. A reduction makes one pass over the data for each doubling of the number of updates,
    which must be fixed and at most 65536.
    """
    data, _, updates = operands(op, node, 3)
    if 0 in (dims(updates.value) or ()):
        return op.Identity(data)
    rows = as_rows(op, node)
    stacked = rows.data.Concat(rows.updates, axis=0)
    reduction, count = attribute(node, "reduction", "none"), rows.data.size(0)
    if reduction != "none":
        result = _reduced(stacked, count, const(op, rows.targets), reduction, rows.updates.size(0))
    elif isinstance(rows.targets, np.ndarray) and isinstance(count, int) and count <= _LARGEST_MAP:
        writers = np.arange(count, dtype=np.int32)
        writers[rows.targets] = count + np.arange(rows.targets.size)
        result = stacked.Gather(writers)
    else:
        sources, _, is_last = _sorted_by_target(count, const(op, rows.targets))
        result = stacked.Gather(sources.Compress(is_last))
    return result.shaped(data.sizes).value


def as_rows(op: Builder, node: ir.Node) -> Rows:
    data, indices, updates = operands(op, node, 3)
    if node.op_type == "ScatterND":
        return _slices_as_rows(data, indices, updates)
    return _elements_as_rows(data, indices, updates, check_axis(attribute(node, "axis", 0), data.rank))


def _slices_as_rows(data: Term, indices: Term, updates: Term) -> Rows:
    depth = need_dim(indices.value, -1, "indices")
    sizes, known = data.sizes[:depth], constant(indices.value)
    width = math.prod(data.sizes[depth:])
    rows = data.shaped([math.prod(sizes), width]), updates.shaped([math.prod(indices.sizes[:-1]), width])
    if depth == 0:
        return Rows(*rows, count_to(data.op, rows[1].size(0)) * 0)
    if known is not None and all(isinstance(size, int) for size in sizes):
        return Rows(*rows, _flat_index(list(known.reshape(-1, depth).T), sizes))
    tuples = indices.to(ir.DataType.INT64).Reshape([-1, depth])
    return Rows(*rows, _flat_index([tuples.Gather(np.int64(axis), axis=1) for axis in range(depth)], sizes))


def _elements_as_rows(data: Term, indices: Term, updates: Term, axis: int) -> Rows:
    sizes, known = data.sizes, constant(indices.value)
    coordinates: list[Any]
    if known is not None and all(isinstance(size, int) for size in sizes):
        coordinates = list(np.indices(known.shape, sparse=True))
        coordinates[axis] = known
        targets = _flat_index(coordinates, sizes).ravel()
    else:
        coordinates = [count_to(data.op, size).along(i, len(sizes)) for i, size in enumerate(indices.sizes)]
        coordinates[axis] = indices.to(ir.DataType.INT64)
        targets = _flat_index(coordinates, sizes).Reshape([-1])
    return Rows(data.shaped([math.prod(sizes), 1]), updates.shaped([math.prod(indices.sizes), 1]), targets)


def _flat_index(coordinates: list[Any], sizes: list[Any]) -> Any:
    """The row-major index, by Mul and Add, because CUDA's ReduceSum and MatMul would round it to float32."""
    linear: Any = 0
    for coordinate, size in zip(coordinates, sizes, strict=True):
        if isinstance(coordinate, np.ndarray):
            coordinate = coordinate.astype(np.int64)
            if ((coordinate < -size) | (coordinate >= size)).any():
                raise Unsupported("one of its indices is out of range")
        linear = (0 if isinstance(linear, int) else linear * size) + coordinate % size
    return linear


def _sorted_by_target(count: Size, targets: Term) -> tuple[Term, Term, Term]:
    """Sort the stacked rows by target. Return each row's index, its target, and whether it is that target's last."""
    op, total = targets.op, count + targets.size(0)
    # Each key holds its own position, so that the order does not depend on how TopK breaks ties.
    keys = count_to(op, count).Concat(targets, axis=0) * total + count_to(op, total)
    ordered = Term(op, op.emit("TopK", [keys.value, keys.Shape().value], {"largest": 0}, outputs=2)[0])
    target = ordered // total
    following = target.Concat([-1], axis=0).Slice([1], [TO_THE_END])
    return ordered % total, target, target.Equal(following).Not()


def _reduced(stacked: Term, count: Size, targets: Term, reduction: str, updates: Size) -> Term:
    if reduction not in REDUCTIONS:
        raise Unsupported(f"its reduction {reduction!r} is unknown")
    if not isinstance(updates, int) or updates > _MOST_REDUCED_UPDATES:
        raise Unsupported(
            f"without a kernel, a reduction needs a fixed number of updates up to {_MOST_REDUCED_UPDATES}"
        )
    if stacked.dtype == ir.DataType.BOOL:
        raise Unsupported("there is no arithmetic on bool")
    sources, target, is_last = _sorted_by_target(count, targets)
    values = stacked.Gather(sources)
    positions = count_to(stacked.op, count + updates)
    # Each row is combined with the row 1, 2, 4, ... places before it, if both have the same target.
    for doubling in range(updates.bit_length()):
        earlier = positions - 2**doubling
        together = (earlier > -1) & target.Gather(earlier).Equal(target)
        combined = values.emit(REDUCTIONS[reduction], values.Gather(earlier), values)
        values = together.Unsqueeze([1]).Where(combined, values)
    return values.Compress(is_last, axis=0)


@rewrites("ScatterElements", "ScatterND")
def scatter_logical_extreme(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Take the minimum of booleans as their product, and the maximum as their sum.

    For bool, the CPU's scatter has only `mul` and `add`, which it computes as And and Or. On other targets the values
    go through float32.
    """
    data, indices, updates = inputs(node, 3)
    reduction = {"min": "mul", "max": "add"}.get(attribute(node, "reduction"))
    if reduction and type_name(data) == "bool":
        yield op.like(node, reduction=reduction)
        numbers = op.like(node, [op.cast(data, ir.DataType.FLOAT), indices, op.cast(updates, ir.DataType.FLOAT)])
        yield op.cast(numbers[0], ir.DataType.BOOL)
