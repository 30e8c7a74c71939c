"""Recipes for the operators that move elements, for shape arithmetic, and for control flow."""

import itertools
import math

import numpy as np
from onnx import helper, numpy_helper

from benchmarks.generated.case import declared
from benchmarks.generated.sketch import need

_RANKED = (1, 2, 2, 3, 3, 4, 4, 5) * 4 + (6, 7, 9)
_END = 2**63 - 1


def _reshape(g, op):
    x = g.take()
    cut = g.rng.randint(0, x.rank)
    merged = [math.prod(x.shape[:cut]), *x.shape[cut:]]
    shape = g.pick(merged, [*x.shape, 1], g.rng.sample(x.shape, x.rank), [0] * cut + [-1])
    if shape and -1 not in shape and g.chance(0.4):
        shape[g.rng.randrange(len(shape))] = -1
    g.emit(op, x, shape, allowzero=g.pick(None, None, 1))


def _flatten(g, op):
    x = g.take(*_RANKED)
    g.emit(op, x, axis=g.maybe(g.axis(x.rank)))


def _squeeze(g, op):
    x = g.take(*_RANKED)
    ones = [g.spelled(axis, x.rank) for axis, size in enumerate(x.shape) if size == 1]
    need(ones)
    g.emit(op, x, axes=g.pick(None, ones, ones[:1]))


def _unsqueeze(g, op):
    x, count = g.take(), g.pick(1, 1, 2)
    g.emit(op, x, axes=[g.spelled(axis, x.rank + count) for axis in sorted(g.rng.sample(range(x.rank + count), count))])


def _transpose(g, op):
    x = g.take(*_RANKED)
    order = list(range(x.rank))
    g.emit(op, x, perm=g.pick(None, order[:-2] + order[:-3:-1], *[g.rng.sample(order, x.rank)] * 2))


def _concat(g, op):
    x = g.take(*_RANKED)
    axis = g.axis(x.rank)
    others = [g.pick(x, g.new(_resized(x.shape, axis, g.size()), x.dtype)) for _ in range(g.pick(0, 1, 1, 2))]
    g.emit(op, x, *others, axis=axis)


def _split(g, op):
    x = g.take(*_RANKED)
    axis = g.axis(x.rank)
    size = x.shape[axis]
    need(size > 1)
    if g.chance(0.5):
        first = g.rng.randint(1, size - 1)
        g.emit(op, x, outputs=2, axis=axis, split=[first, size - first])
    else:
        need(g.opset >= 18 or size % 2 == 0)
        g.emit(op, x, outputs=2, axis=axis, num_outputs=2)


def _slice(g, op):
    x = g.take(*_RANKED)
    axes = g.axes(x.rank)
    spans = [(0, _END, 1), (-2, 100, 1), (0, 1, 1), (x.shape[axes[0]] // 2, _END, 1)]
    spans += [(0, _END, 2), (-1, -_END, -1), (100, -100, -2)] * (g.opset >= 10)
    starts, ends, steps = zip(*(g.pick(*spans) for _ in axes), strict=True)
    g.emit(op, x, starts=starts, ends=ends, axes=axes, steps=steps if set(steps) != {1} else g.maybe(steps))


def _indices(g, shape, size):
    need(size)
    return g.new(shape, g.pick("int64", "int64", "int32"), -size if g.opset >= 11 else 0, size - 1)


def _gather(g, op):
    x = g.take(*_RANKED)
    axis = g.axis(x.rank)
    shape = [g.size() for _ in range(g.pick(0, 0, 1, 2))] if op == "Gather" else _resized(x.shape, axis, g.size())
    g.emit(op, x, _indices(g, shape, x.shape[axis]), axis=axis)


def _places(g, sizes):
    """Distinct positions, one a row."""
    places = list(itertools.product(*map(range, sizes)))
    need(places)
    return np.array(g.rng.sample(places, g.rng.randint(1, min(3, len(places)))), np.int64)


def _gather_nd(g, op):
    x = g.take(*_RANKED)
    batch = g.maybe(1, since=12) if x.rank > 1 else None
    places = _places(g, x.shape[batch or 0 :][: g.pick(1, 2)])
    g.emit(op, x, np.stack([places] * max(1, x.shape[0])) if batch else places, batch_dims=batch)


def _scatter(g, op):
    x = g.take(*_RANKED)
    reduction = g.maybe(g.pick("add", "mul", *["max", "min"] * (g.opset >= 18))) if x.dtype != bool else None
    if op == "ScatterND":
        places = _places(g, x.shape[: g.pick(1, 2)])
        g.emit(op, x, places, g.new([len(places), *x.shape[places.shape[1] :]], x.dtype), reduction=reduction)
    else:
        axis = g.axis(x.rank)
        shape = _resized(x.shape, axis, 1)
        g.emit(op, x, _indices(g, shape, x.shape[axis]), g.new(shape, x.dtype), axis=axis, reduction=reduction)


def _expand(g, op):
    x = g.take()
    g.emit(op, x, [g.size()] * g.pick(0, 1) + [g.size() if size == 1 else g.pick(1, size) for size in x.shape])


def _tile(g, op):
    x = g.take(*_RANKED)
    g.emit(op, x, [g.pick(1, 1, 2, 3) for _ in x.shape])


def _pad(g, op):
    x, mode = g.take(*_RANKED), g.pick(None, None, "constant", "reflect", "edge", "wrap" if g.opset >= 19 else None)
    axes = g.maybe(g.axes(x.rank), since=18)
    sizes = [x.shape[axis] if axes or axis >= x.rank - 2 else 1 for axis in axes or range(x.rank)]
    value = g.maybe(x.dtype.type(1)) if mode in (None, "constant") else None
    pads = [g.rng.randint(0, max(0, min(2, size - 1))) for size in sizes * 2]
    g.emit(op, x, pads=pads, mode=mode, value=value, constant_value=value, axes=axes)


def _triangle(g, op):
    g.emit(op, g.take(2, 3, 4), k=g.maybe(g.rng.randint(-2, 2)), upper=g.maybe(0))


def _blocks(g, op):
    x = g.take(4)
    if x.shape[1] % 4 if op == "DepthToSpace" else x.shape[2] % 2 or x.shape[3] % 2:
        x = g.new([g.size(), 4, 2, 4], x.dtype, constant=0)
    g.emit(op, x, blocksize=2, mode=g.maybe("CRD"))


def _one_hot(g, op):
    indices = g.take(0, 1, 2, 3, exact=True, within=(-3 if g.opset >= 11 else 0, 3))
    need(indices.dtype.kind != "f")
    g.emit(op, indices, g.pick(np.int64, np.float32)(4), g.new([2], g.dtype(2)), axis=g.maybe(g.axis(indices.rank + 1)))


def _compress(g, op):
    x = g.take(*_RANKED)
    axis = g.axis(x.rank)
    g.emit(op, x, g.new([x.shape[axis]], bool), axis=g.maybe(axis))


def _search(g, op):
    g.emit(op, g.take(1, 2, 3, exact=True), outputs=g.pick(1, 4) if op == "Unique" else 1)


def _reverse(g, op):
    x, time = g.take(2, 3, 4), g.pick(0, 1)
    g.emit(op, x, g.new([x.shape[1 - time]], "int64", 1, x.shape[time]), time_axis=time, batch_axis=1 - time)


def _eye(g, op):
    g.emit(op, g.take(2), k=g.maybe(1), dtype=g.maybe(1))


def _measure(g, op):
    x = g.take(*_RANKED)
    g.emit(op, x, start=g.maybe(g.axis(x.rank)))


def _from_shape(g, op):
    """What exporters make of `zeros_like` and `arange`."""
    x = g.new([g.size(), g.size()], "float32", constant=0)
    if op == "ConstantOfShape":
        value = numpy_helper.from_array(np.ones(1, g.pick("f4", "f2", "f8", "i8", "i4", "?")))
        g.emit(op, g.emit("Shape", x), value=g.maybe(value))
    elif g.chance(0.5):
        g.emit(op, 0, g.emit("Gather", g.emit("Shape", x), 1), 1)
    else:
        g.emit(op, *map(g.dtype().type, g.pick((0, 5, 1), (1, 8, 3), (4, -3, -2))))


def _body(name, nodes, inputs, outputs):
    return helper.make_graph(nodes, name, [declared(*one) for one in inputs], [declared(*one) for one in outputs])


def _branch(g, op):
    x = g.new([g.size(), g.size()], g.pick("float32", "float16", "float64"), constant=0)
    x = g.emit("Abs", x)
    branches = {
        role: _body(
            role, [helper.make_node(inner, [x.name], [x.name + role])], [], [(x.name + role, x.array, [None] * 2)]
        )
        for role, inner in zip(("then_branch", "else_branch"), g.rng.sample(["Floor", "Neg", "Relu"], 2), strict=True)
    }
    g.emit(op, g.new([], bool, constant=0.3), **branches)


def _loop(g, op):
    x = g.new([g.size(), g.size()], g.pick("float32", "float16", "float64"), constant=0)
    count, go, goes_on, before, after = (x.name + role for role in ("count", "go", "goes_on", "before", "after"))
    nodes = [
        helper.make_node("Identity", [go], [goes_on]),
        helper.make_node(g.pick("Add", "Max", "Sub"), [before, x.name], [after]),
    ]
    flag, state = (np.array(True), []), (x.array, [None] * 2)
    inputs = [(count, np.array(0, np.int64), []), (go, *flag), (before, *state)]
    g.emit(op, g.pick(1, 3), np.array(True), x, body=_body("body", nodes, inputs, [(goes_on, *flag), (after, *state)]))


def _resized(shape, axis, size):
    return [size if at == axis % len(shape) else old for at, old in enumerate(shape)]


RECIPES = {
    "Compress": _compress, "Concat": _concat, "ConstantOfShape": _from_shape, "DepthToSpace": _blocks,
    "Expand": _expand, "EyeLike": _eye, "Flatten": _flatten, "Gather": _gather, "GatherElements": _gather,
    "GatherND": _gather_nd, "If": _branch, "Loop": _loop, "NonZero": _search, "OneHot": _one_hot, "Pad": _pad,
    "Range": _from_shape, "Reshape": _reshape, "ReverseSequence": _reverse,
    "ScatterElements": _scatter, "ScatterND": _scatter, "Shape": _measure, "Size": _measure, "Slice": _slice,
    "SpaceToDepth": _blocks, "Split": _split, "Squeeze": _squeeze, "Tile": _tile, "Transpose": _transpose,
    "Trilu": _triangle, "Unique": _search, "Unsqueeze": _unsqueeze,
}  # fmt: skip
