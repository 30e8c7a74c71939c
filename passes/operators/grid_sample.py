"""Rewrites for GridSample: as ONNX Runtime's contrib operator, in another type, or as Gathers."""

import functools
import itertools
import operator
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, attribute, attributes, inputs, need_dtype, options, rank
from onnxfix.graph.spans import as_position
from onnxfix.graph.terms import Size, Term, clamped, count_to, operands
from onnxfix.passes.operators.resize_filters import RADII, filter_weight
from onnxfix.rewrite import Unsupported, rewrites

_MOST_TAPS = 16  # each is a Gather of the output's size


@rewrites("GridSample", opset=16)
def contrib_grid_sample(op: Builder, node: ir.Node) -> ir.Value:
    """Use ONNX Runtime's own GridSample, which equals opset 16's and is on CUDA in every release.

    It fires where CUDA has no kernel for the standard operator, which would then run on the CPU. It keeps one kernel
    where the standard form takes a Gather for each neighbour.
    """
    x, grid = inputs(node, 2)
    if rank(x) not in (None, 4):
        raise Unsupported("ONNX Runtime's own GridSample takes only 4-D input")
    if ir.DataType.DOUBLE in (need_dtype(x), need_dtype(grid, "grid")):
        op.lossy("it samples in float32 instead of float64")
    elif not need_dtype(x).is_floating_point():
        raise Unsupported("ONNX Runtime's own GridSample takes only floats")
    floats = [op.cast(value, ir.DataType.FLOAT) for value in (x, grid)]
    return op.cast(op.emit("com.microsoft::GridSample", floats, attributes(node))[0], need_dtype(x))


class _Tap(NamedTuple):
    """One neighbour of each sampled point, along one axis."""

    at: Term
    weight: Term | None
    inside: Term | None


@rewrites("GridSample")
def sample_integers_as_floats(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Cast the integers to floats for nearest-neighbour sampling, and cast the result back.

    It fires because no ONNX Runtime provider has a kernel for integers. Types of 32 bits and more need `--allow-lossy`.
    """
    x, grid = operands(op, node, 2)
    if x.dtype.is_integer() and attribute(node, "mode") == "nearest":
        if x.dtype.bitwidth > 16:
            op.lossy("it samples in float32, which is right only below 2^24")
        yield op.cast(op.like(node, [x.widened(), grid])[0], x.dtype)


@rewrites("GridSample", opset=22)
def grid_sample_by_gather(op: Builder, node: ir.Node) -> ir.Value:
    """Write GridSample of any rank as a weighted sum of Gathers, one for each neighbour of a point.

    That is 8 Gathers for a volume and 16 for a bicubic image, which is the most that it will write.
    """
    x, grid = operands(op, node, 2)
    given = options(node, align_corners=0, mode="linear", padding_mode="zeros")
    if given.mode not in ("nearest", *RADII) or given.padding_mode not in ("zeros", "border", "reflection"):
        raise Unsupported(f"its mode {given.mode!r} with {given.padding_mode!r} padding is unknown")
    if not x.dtype.is_floating_point():
        raise Unsupported("onnxfix can only interpolate floats")
    batch, channels, *sizes = x.sizes
    count = len(sizes)
    if (2 * RADII.get(given.mode, 0)) ** count > _MOST_TAPS:
        raise Unsupported(f"{given.mode} interpolation along {count} axes would take more than {_MOST_TAPS} Gathers")
    points = x.widened().Transpose(perm=[0, *range(2, count + 2), 1]).Reshape([-1, channels])
    grid = grid.widened()
    per_axis = [_taps(grid.Gather(np.int64(count - 1 - i), axis=-1), size, given) for i, size in enumerate(sizes)]
    image = count_to(op, batch).along(0, count + 1)
    samples = (_sample(points, image, sizes, taps) for taps in itertools.product(*per_axis))
    total: Term = functools.reduce(operator.add, samples)
    return total.Transpose(perm=[0, count + 1, *range(1, count + 1)]).to(x.dtype).value


def _sample(points: Term, image: Term, sizes: list[Size], taps: tuple[_Tap, ...]) -> Term:
    index = image
    for size, tap in zip(sizes, taps, strict=True):
        index = index * size + tap.at
    values = points.Gather(index)
    if masks := [tap.inside for tap in taps if tap.inside]:  # a weight of 0 would let an infinity through as NaN
        values = functools.reduce(operator.and_, masks).Unsqueeze([-1]).Where(values, 0)
    if weights := [tap.weight for tap in taps if tap.weight]:
        values = values * functools.reduce(operator.mul, weights).to(points.dtype).Unsqueeze([-1])
    return values


def _taps(coordinate: Term, size: Size, given: SimpleNamespace) -> list[_Tap]:
    last = coordinate.like(size - 1)
    position = (coordinate + 1) / 2 * last if given.align_corners else ((coordinate + 1) * (last + 1) - 1) / 2
    margin = 0 if given.align_corners else 0.5
    if given.padding_mode == "reflection":
        position = _reflected(position, last, margin)
    # Beyond these bounds every tap reads the border anyway, and clamping keeps the Cast from overflowing.
    elif given.padding_mode == "border":
        position = position.Max(-2).Min(last + 2)

    def tap(at: Term, weight: Term | None) -> _Tap:
        inside = (at > -1) & (at < last + 1) if given.padding_mode == "zeros" else None
        if given.padding_mode == "reflection":
            at = _reflected(at, last, margin).Round()
        return _Tap(clamped(as_position(at), size - 1), weight, inside)

    if given.mode == "nearest":
        return [tap(position.Round(), None)]
    below, radius = position.Floor(), RADII[given.mode]
    fraction = position - below
    return [tap(below + step, filter_weight(given.mode, fraction - step)) for step in range(1 - radius, 1 + radius)]


def _reflected(position: Term, last: Term, margin: float) -> Term:
    """Reflect the position into [-margin, last + margin]."""
    span = last + 2 * margin
    period = (2 * span).Max(1)  # a single pixel has no span when the corners are aligned
    distance = (position + margin).Abs()
    return span - (distance - (distance / period).Floor() * period - span).Abs() - margin
