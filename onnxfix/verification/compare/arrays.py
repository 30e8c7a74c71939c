"""How far two outputs are apart."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfix.graph.fills import LEAST_FILL
from onnxfix.graph.values import Array
from onnxfix.runtimes import mats

_CHUNK = 1 << 16  # elements
_MOST_FILLS = 4
_PART_MARGIN = 10  # a slice's error is measured against this many times its own scale
_SMALLEST_PART = 1e-3  # as a share of the whole
_FEWEST_SAMPLES = 6  # fewer can all be small by chance
_JITTER_ULPS = {2: 1, 4: 4, 8: 4}  # by element size in bytes

Profile = tuple[Array, ...]  # for some axes: the scale of each position along it, as a share of the whole


@dataclass(frozen=True)
class Difference:
    error: float = 0.0  # as a share of the scale; infinite where no tolerance would help
    detail: str = ""
    discrete: bool = False  # a shape or an integer differs, which rounding upstream can cause
    absolute: float = 0.0


def difference(got: Any, want: Any, leeway: float = 0, profile: Profile = ()) -> Difference:
    """The worst difference between two outputs: tensors, sequences or maps. `leeway` is as in `leeway_of`."""
    actual, expected = list(leaves(mats.like(got, want))), list(leaves(want))
    if len(actual) != len(expected):
        return Difference(math.inf, f"has {len(actual)} parts, not {len(expected)}", discrete=True)
    found = (_tensor_difference(a, b, leeway, profile) for a, b in zip(actual, expected, strict=True))
    return max(found, key=lambda d: d.error, default=Difference())


def shape_difference(got: Any, want: Any) -> Difference:
    if isinstance(got := mats.like(got, want), np.ndarray) and isinstance(want, np.ndarray) and got.shape != want.shape:
        return Difference(math.inf, f"has the shape {list(got.shape)}, not {list(want.shape)}", discrete=True)
    return Difference()


def profile_of(samples: Sequence[Any]) -> Profile:
    """The scales of an output's slices that are small in every run, such as scores next to pixel coordinates."""
    if not all(isinstance(sample, np.ndarray) and sample.dtype.kind == "f" for sample in samples):
        return ()
    filled = [sample for sample in samples if sample.size]
    peaks, parts = list(map(_peaks, filled)), []
    for axis in range(filled[0].ndim if len({sample.ndim for sample in filled}) == 1 else 0):
        sizes = {sample.shape[axis] for sample in filled}
        if len(sizes) == 1 and sum(sample.size for sample in filled) >= _FEWEST_SAMPLES * min(sizes):
            largest = np.max([peak[axis] for peak in peaks], axis=0)
            if (part := np.clip(_PART_MARGIN * np.minimum(largest, 1), _SMALLEST_PART, 1)).min() < 1:
                parts.append(part)
    return tuple(parts)


def _peaks(array: Array) -> list[Array]:
    """For each axis, the largest finite magnitude at each position along it, as a share of the array's scale."""
    magnitude, axes = np.nan_to_num(np.abs(np.atleast_1d(array)), copy=False, posinf=0), set(range(array.ndim))
    scale = np.float32(scale_of(array) or 1)
    return [magnitude.max(axis=tuple(axes - {axis}), keepdims=True) / scale for axis in range(array.ndim)]


def scale_of(array: Array) -> float:
    """The largest finite magnitude, leaving out the few huge values that a mask fills in."""
    largest, largest_ordinary, levels = 0.0, -1.0, set[float]()
    for chunk, _ in _chunks(array, 0):
        magnitude = np.abs(chunk[np.isfinite(chunk)])
        huge = magnitude >= LEAST_FILL
        largest = max(largest, magnitude.max(initial=0))
        largest_ordinary = max(largest_ordinary, magnitude.max(initial=-1, where=~huge))
        levels.update(np.unique(np.round(50 * np.log(magnitude[huge]))))
    return float(largest_ordinary if largest_ordinary >= 0 and len(levels) <= _MOST_FILLS else largest)


def _chunks(*arrays: Array | float) -> Iterator[tuple[Array, ...]]:
    """The arrays, broadcast together, in float64 and a piece at a time, so that temporaries stay small."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    operands = list(map(np.atleast_1d, arrays))
    return np.nditer(operands, flags, op_dtypes=[np.float64] * len(arrays), casting="same_kind", buffersize=_CHUNK)


def _tensor_difference(got: Array, want: Array, leeway: float, profile: Profile) -> Difference:
    if got.dtype != want.dtype and not {got.dtype.kind, want.dtype.kind} <= {"O", "U"}:
        return Difference(math.inf, f"is {got.dtype}, not {want.dtype}")
    if got.shape != want.shape:
        return shape_difference(got, want)
    if want.dtype.kind != "f":
        unequal = np.count_nonzero(got != want)
        if want.dtype.kind in "iu" and 0 < unequal <= math.ceil(leeway * want.size):
            unequal = np.count_nonzero(np.abs(got.astype(int) - want) > 1)
        detail = f"differs in {unequal} of {want.size} elements"
        return Difference(math.inf, detail, discrete=True) if unequal else Difference()
    whole, error, absolute = max(scale_of(want), float(np.finfo(want.dtype).tiny)), 0.0, 0.0
    for actual, expected, *parts in _chunks(got, want, *(profile if want.size else ())):
        finite = np.isfinite(expected)
        if not (np.isfinite(actual[finite]).all() and np.array_equal(actual[~finite], expected[~finite], True)):
            return Difference(math.inf, "has NaN or infinity in other places")
        scale = np.maximum(np.abs(expected), np.maximum(whole * np.min(parts, axis=0, initial=1), leeway))
        with np.errstate(over="ignore", invalid="ignore"):
            gap = np.abs(actual - expected)
            error = max(error, min(float((gap / scale).max(initial=0.0, where=finite)), 1e30))
        absolute = max(absolute, float(gap.max(initial=0.0, where=finite)))
    return Difference(error, f"is off by up to {absolute:.2g} ({error:.2g} of its scale)", absolute=absolute)


def is_informative(samples: Sequence[Any]) -> bool:
    """Whether an output, over all runs, could tell a wrong model from a right one."""
    flat = [leaf.ravel() for sample in samples for leaf in leaves(sample)]
    pieces = (leaf[start : start + _CHUNK] for leaf in flat for start in range(0, leaf.size, _CHUNK))
    finite = (piece[np.isfinite(piece)] if piece.dtype.kind == "f" else piece for piece in pieces)
    first = next((piece for piece in finite if piece.size), None)
    if first is None or sum(leaf.size for leaf in flat) == 1:  # one number from one run cannot vary
        return first is not None
    return any((piece != first[0]).any() for piece in itertools.chain([first], finite))


def jitter(item: Any, rng: np.random.Generator, share: float = 0, *, keeps_whole: bool = True) -> Any:
    """Perturb floats by `share`, or by a few ULPs. Whole numbers may be sizes or masks, and so stay by default."""
    if not isinstance(item, np.ndarray) or item.dtype not in (np.float16, np.float32, np.float64):
        return item
    step = max(share, _JITTER_ULPS[item.itemsize] * float(np.finfo(item.dtype).eps))
    with np.errstate(over="ignore"):
        moved = item * (1 + item.dtype.type(step) * rng.integers(-1, 2, item.shape, np.int8))
    return np.where((keeps_whole & (item == np.round(item))) | ~np.isfinite(moved), item, moved)


def leaves(item: Any) -> Iterator[Array]:
    if isinstance(item, dict):
        for key in sorted(item):
            yield from (np.asarray(key), np.asarray(item[key]))
    elif isinstance(item, list | tuple):
        for part in item:
            yield from leaves(part)
    elif item is not None:
        yield np.asarray(item)
