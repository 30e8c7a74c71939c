"""Rewrites for RoiAlign: with the older `output_half_pixel` coordinates, or as Gathers."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, options
from onnxfix.graph.spans import as_position
from onnxfix.graph.terms import Size, Term, operands
from onnxfix.rewrite import Unsupported, rewrites

_ROUNDING = 2**-22  # an upper bound on the relative rounding error of a float32 coordinate
_DEFAULTS = {
    "coordinate_transformation_mode": "half_pixel",
    "mode": "avg",
    "output_height": 1,
    "output_width": 1,
    "sampling_ratio": 0,
    "spatial_scale": 1.0,
}


class _Cells(NamedTuple):
    """Equal parts of each box along one axis. Each has the shape `[boxes, parts]`, or broadcasts to it."""

    start: Term
    end: Term
    is_sampled: Term


@rewrites("RoiAlign", opset=18)
def shift_regions(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Move RoiAlign's boxes by half a pixel, in place of `half_pixel`, which CUDA lacks before 1.25.

    Without `half_pixel`, a box is widened to one pixel. So each bin, or with a `sampling_ratio` each sample, becomes a
    box of its own, and a small one is widened around its centre, where its only sample lies.
    """
    given = options(node, **_DEFAULTS)
    if given.coordinate_transformation_mode != "half_pixel":
        return
    image, boxes, batch_indices = operands(op, node, 3)
    x, count, ratio = image.widened(), boxes.size(0), given.sampling_ratio
    corners = boxes.widened() * given.spatial_scale - 0.5
    left, top, right, bottom = (corners.Gather(np.array([at]), axis=1) for at in range(4))
    height, width = given.output_height * max(ratio, 1), given.output_width * max(ratio, 1)
    rows = _Cells(*(part.Unsqueeze([2]) for part in _cells(top, bottom, height, is_adaptive=not ratio)))
    columns = _Cells(*(part.Unsqueeze([1]) for part in _cells(left, right, width, is_adaptive=not ratio)))
    edges = [
        edge.Expand([1, height, width]).Unsqueeze([3]) for edge in (columns.start, rows.start, columns.end, rows.end)
    ]
    y: Term = x.RoiAlign(
        x.emit("Concat", *edges, axis=3).shaped([count * height * width, 4]),
        batch_indices.Unsqueeze([1]).Expand([1, height * width]).shaped([count * height * width]),
        coordinate_transformation_mode="output_half_pixel",
        mode=given.mode,
        sampling_ratio=min(ratio, 1),
    )
    if ratio > 1:
        y = y.shaped([count * given.output_height, ratio, given.output_width, ratio, x.size(1)])
        y = y.ReduceMean([1, 3]) if given.mode == "avg" else y.ReduceMax([1, 3])
    y = y.shaped([count, given.output_height, given.output_width, x.size(1)]).Transpose(perm=[0, 3, 1, 2])
    yield (y if ratio else (rows.is_sampled & columns.is_sampled).Unsqueeze([1]).Where(y, 0)).to(image.dtype).value


def _cells(first: Term, last: Term, parts: int, *, is_adaptive: bool) -> _Cells:
    size = (last - first) / parts
    centre = first + size * size.like(np.arange(parts) + 0.5)
    if not is_adaptive:
        return _Cells(centre - 0.5, centre - 0.5, size > 0)
    # The kernel takes ceil(size) samples, and rounding must not change that number.
    samples, margin = size.Ceil(), (first.Abs() + last.Abs()) * _ROUNDING
    safe = size.Max(samples - 1 + margin).Min(samples - margin)
    start = centre - safe.Max(1) / 2
    return _Cells(start, start + safe, size > 0)


@rewrites("RoiAlign", opset=18)
def roi_align_by_gather(op: Builder, node: ir.Node) -> ir.Value:
    """Write RoiAlign as a weighted Gather of the four pixels around each sample.

    TensorRT has RoiAlign only as a plugin. This needs a `sampling_ratio`: without one, the number of samples depends on
    the boxes.
    """
    given = options(node, **_DEFAULTS)
    if (ratio := given.sampling_ratio) <= 0:
        raise Unsupported("without a sampling_ratio, the number of its samples depends on the boxes")
    op.caveat("an infinity or a NaN beside a sample can reach other bins than before")
    image, boxes, batch_indices = operands(op, node, 3)
    batch, channels, height, width = map(image.size, range(4))
    is_shifted = given.coordinate_transformation_mode == "half_pixel"
    corners = boxes.widened() * given.spatial_scale - 0.5 * is_shifted
    left, top, right, bottom = (corners.Gather(np.array([at]), axis=1) for at in range(4))
    rows = _neighbours(top, bottom, given.output_height * ratio, height, is_shifted=is_shifted)
    columns = _neighbours(left, right, given.output_width * ratio, width, is_shifted=is_shifted)
    pixels = image.widened().Transpose(perm=[0, 2, 3, 1]).shaped([batch * height * width, channels])
    first_row = batch_indices.Unsqueeze([1]) * height
    parts = [
        pixels.Gather(((first_row + row) * width).Unsqueeze([2]) + column.Unsqueeze([1]))
        * (row_weight.Unsqueeze([2]) * column_weight.Unsqueeze([1])).Unsqueeze([3])
        for row, row_weight in rows
        for column, column_weight in columns
    ]
    samples = pixels.emit("Sum" if given.mode == "avg" else "Max", *parts)
    bins = samples.shaped([boxes.size(0), given.output_height, ratio, given.output_width, ratio, channels])
    pooled: Term = bins.emit("ReduceMean" if given.mode == "avg" else "ReduceMax", bins, [2, 4], keepdims=0)
    return pooled.Transpose(perm=[0, 3, 1, 2]).to(image.dtype).value


def _neighbours(first: Term, last: Term, count: int, size: Size, *, is_shifted: bool) -> list[tuple[Term, Term]]:
    """The two pixels around each sample along one axis, with their weights, which are 0 far outside the image."""
    extent = last - first if is_shifted else (last - first).Max(1)
    at, end = first + extent * extent.like((np.arange(count) + 0.5) / count), first.like(size)
    is_inside = ((at < -1) | (at > end)).Not().to(at.dtype)
    at = at.Max(0).Min(end - 1)
    before = at.Floor()
    weights = (1 - (at - before)) * is_inside, (at - before) * is_inside
    return [(as_position(pixel), weight) for pixel, weight in zip((before, at.Ceil()), weights, strict=True)]
