"""Rewrites for Resize: of integers through floats, and as a Gather and a weighted sum along each axis."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, attribute, constant, dims, options
from onnxfix.graph.spans import as_position
from onnxfix.graph.terms import Size, Term, check_axis, clamped, const, count_to, operands
from onnxfix.graph.values import contents
from onnxfix.legality.conditions.resize import is_linear_in_integers, scales_to_the_same_size
from onnxfix.passes.operators.resize_filters import RADII, filter_weight
from onnxfix.passes.precision.type_ranges import fits
from onnxfix.rewrite import Unsupported, rewrites

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_CROP = "tf_crop_and_resize"
_INTERPOLATED_BY_THE_CPU = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT32)
RESIZE_DEFAULTS = {
    "antialias": 0,
    "axes": None,
    "coordinate_transformation_mode": "half_pixel",
    "cubic_coeff_a": -0.75,
    "exclude_outside": 0,
    "extrapolation_value": 0.0,
    "keep_aspect_ratio_policy": "stretch",
    "mode": "nearest",
    "nearest_mode": "round_prefer_floor",
}


class _ResizedAxis(NamedTuple):
    axis: int
    old: Size
    new: Size
    scale: Term


@rewrites("Resize", opset=19)
def interpolate_in_float(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Interpolate the integers in float32 and cut off the fraction, as the CPU does.

    CUDA's kernel casts its weights to the integer type, which turns most of them into 0.
    """
    x, *others = operands(op, node, 4)
    if is_linear_in_integers(node) and x.dtype in _INTERPOLATED_BY_THE_CPU:
        op.caveat("a result that is a whole number but for rounding can come out one nearer to zero")
        yield op.cast(op.like(node, [x.to(_FLOAT), *others])[0], x.dtype)


@rewrites("Resize", opset=19)
def interpolate_and_round(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Interpolate the integers as floats, then round and saturate, as ONNX's reference does.

    It fires for cubic interpolation and for types that no kernel interpolates.
    """
    x, *others = operands(op, node, 4)
    mode = attribute(node, "mode", "nearest")
    has_kernel = x.dtype in _INTERPOLATED_BY_THE_CPU and (mode == "linear" or attribute(node, "antialias"))
    if mode != "nearest" and x.dtype.is_integer() and not has_kernel:
        if not fits(x.value, _FLOAT):
            op.lossy("the weights are float32, so an integer beyond 2^24 is not interpolated exactly")
        y = Term(op, op.like(node, [x.to(_FLOAT if x.dtype.bitwidth <= 16 else ir.DataType.DOUBLE), *others])[0])
        highest = int(np.nextafter(float(x.dtype.max) + 1, 0))  # the largest float64 that the integer type holds
        yield y.Round().Max(float(x.dtype.min)).Min(float(highest)).to(x.dtype).value


@rewrites("Resize", opset=19)
def resize_by_gather(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Count Resize's axes from the front, or write it as a Gather and a weighted sum along each resized axis.

    The sum holds two (linear) or four (cubic) times the larger of input and output in memory. A Resize that changes
    no size is a copy, as on the CPU.
    """
    x, roi, scales, sizes = operands(op, node, 4)
    if scales_to_the_same_size(node):
        yield x.value
        return
    given = options(node, **RESIZE_DEFAULTS)
    axes = [check_axis(axis, x.rank) for axis in given.axes or range(x.rank)]
    if given.axes and given.axes != axes:
        yield op.like(node, axes=axes)[0]
    if given.mode != "nearest" and not (given.mode in RADII and x.dtype.is_floating_point()):
        raise Unsupported(f"onnxfix cannot resize {x.dtype.name.lower()} in mode {given.mode!r}")
    y: Term = x if given.mode == "nearest" else x.widened()
    outside: list[Term] = []
    for resized, position, is_outside in sampled_axes(x, roi, scales, sizes, given):
        outside += [is_outside.along(resized.axis, x.rank)] if is_outside else []
        if given.mode == "nearest":
            y = y.Gather(nearest_taps(resized, position, given), axis=resized.axis)
        else:
            y = _interpolated(y, x.rank, resized, position, given)
    for mask in outside:
        y = mask.Where(y.like(given.extrapolation_value), y)
    yield y.to(x.dtype).value


def sampled_axes(
    x: Term, roi: Term | None, scales: Term, sizes: Term | None, given: SimpleNamespace
) -> Iterator[tuple[_ResizedAxis, Term, Term | None]]:
    """Each resized axis, where in the input its positions lie, and which of them a crop puts outside the input."""
    axes = [check_axis(axis, x.rank) for axis in given.axes or range(x.rank)]
    for resized in _by_scales(x, axes, scales) if sizes is None else _by_sizes(x, axes, sizes, given):
        if given.antialias and given.mode != "nearest":  # the kernel then skips an axis that keeps its size
            is_kept = const(x.op, resized.new).Equal(const(x.op, resized.old))
            resized = resized._replace(scale=is_kept.Where(1.0, resized.scale))
        if given.coordinate_transformation_mode == _CROP and roi is not None:
            start, end = (roi.to(_FLOAT).Gather(np.int64(axes.index(resized.axis) + half)) for half in (0, len(axes)))
            position, last = _cropped_positions(resized, start, end), start.like(resized.old - 1)
            yield resized, position.Max(0).Min(last), (position < 0) | (position > last)
        else:
            yield resized, _positions(resized, given.coordinate_transformation_mode), None


def nearest_taps(resized: _ResizedAxis, position: Term, given: SimpleNamespace) -> Term:
    return clamped(as_position(_nearest(position, given.nearest_mode)), resized.old - 1)


def _by_scales(x: Term, axes: list[int], scales: Term) -> Iterator[_ResizedAxis]:
    known = constant(scales.value)
    for position, axis in enumerate(axes):
        if known is None or known[position] != 1:
            old = x.size(axis)
            scale = scales.Gather(np.int64(position)) if known is None else const(x.op, known[position], _FLOAT)
            if known is not None and isinstance(old, int):
                yield _ResizedAxis(axis, old, int(known[position] * np.float32(old)), scale)
            else:
                yield _ResizedAxis(axis, old, (scale * scale.like(old)).to(_INT64), scale)


def _by_sizes(x: Term, axes: list[int], sizes: Term, given: SimpleNamespace) -> Iterator[_ResizedAxis]:
    asked = {axis: sizes.element(position) for position, axis in enumerate(axes)}
    ratios = {axis: const(x.op, size, _FLOAT) / const(x.op, x.size(axis), _FLOAT) for axis, size in asked.items()}
    if given.keep_aspect_ratio_policy == "stretch":
        known, shape = contents(sizes.value), dims(x.value) or ()
        for position, axis in enumerate(axes):
            # Exporters copy the batch and the channels, but may give one name to a height and a width that differ.
            is_comparable = isinstance(shape[axis], int) or (shape[axis] is not None and axis < 2)
            if known is None or not is_comparable or known[position] != shape[axis]:
                yield _ResizedAxis(axis, x.size(axis), asked[axis], ratios[axis])
        return
    extreme = {"not_larger": "Min", "not_smaller": "Max"}[given.keep_aspect_ratio_policy]
    scale = x.emit(extreme, *ratios.values())
    for axis in axes:
        yield _ResizedAxis(axis, x.size(axis), (scale * scale.like(x.size(axis)) + 0.5).to(_INT64), scale)


def _positions(resized: _ResizedAxis, mode: str) -> Term:
    """Where in the input each output position lies."""
    scale = resized.scale
    at, old, new = count_to(scale.op, resized.new).to(_FLOAT), scale.like(resized.old), scale.like(resized.new)
    centred = (at + 0.5) / scale - 0.5
    match mode:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + (at + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (new > 1).Where(centred, 0)
        case "align_corners":
            return at * (old - 1) / (new - 1).Max(1)
        case "asymmetric":
            return at / scale
    raise Unsupported(f"onnxfix has no rewrite for its coordinate transformation {mode!r}")


def _cropped_positions(resized: _ResizedAxis, start: Term, end: Term) -> Term:
    """ONNX Runtime does not crop an axis whose scale is 1."""
    at, last, steps = (
        count_to(start.op, resized.new).to(_FLOAT),
        start.like(resized.old - 1),
        start.like(resized.new - 1),
    )
    spread = (steps > 0).Where(start * last + at * (end - start) * last / steps.Max(1), 0.5 * (start + end) * last)
    return resized.scale.Equal(1).Where(at, spread)


def _nearest(position: Term, mode: str) -> Term:
    match mode:
        case "floor":
            return position.Floor()
        case "ceil":
            return position.Ceil()
        case "round_prefer_floor":
            return (position - 0.5).Ceil()
        case "round_prefer_ceil":
            return (position + 0.5).Floor()
    raise Unsupported(f"its nearest_mode {mode!r} is unknown")


def _interpolated(x: Term, rank: int, resized: _ResizedAxis, position: Term, given: SimpleNamespace) -> Term:
    taps, weights = weighted_taps(resized, position, given)
    weights = weights.to(x.dtype)
    if trailing := list(range(2, rank - resized.axis + 1)):
        weights = weights.Unsqueeze(trailing)
    return (x.Gather(taps, axis=resized.axis) * weights).ReduceSum([resized.axis + 1], keepdims=0)


def weighted_taps(resized: _ResizedAxis, position: Term, given: SimpleNamespace) -> tuple[Term, Term]:
    """For each output position, a row of the input positions that it reads, and a row of their weights."""
    op, radius = position.op, RADII[given.mode]
    # To avoid aliasing, the filter widens by the factor that the axis shrinks by.
    narrowing = resized.scale.Min(1) if given.antialias else 1
    reach = as_position((radius / narrowing).Ceil()) if isinstance(narrowing, Term) else radius
    position = position.Unsqueeze([1])
    taps = as_position(position.Floor()) + (count_to(op, 2 * reach) - (reach - 1))
    weights = filter_weight(given.mode, (taps.to(_FLOAT) - position) * narrowing, given.cubic_coeff_a)
    if given.exclude_outside:
        weights = ((taps < 0) | (taps > resized.old - 1)).Where(0, weights)
    if given.exclude_outside or given.antialias:
        weights = weights / weights.ReduceSum([1])
    # A tap of weight 0 reads the nearest element, so that a neighbouring infinity does not turn the sum into NaN.
    taps = weights.Equal(0).Where(as_position(position.Round()), taps)
    return clamped(taps, resized.old - 1), weights
