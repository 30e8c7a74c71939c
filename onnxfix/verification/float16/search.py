"""Finds the fewest tensors that have to be float32 for the outputs to be right."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnxfix.graph.values import Array
from onnxfix.legality.float16 import LARGEST, SMALLEST_NORMAL, WideTensor
from onnxfix.runtimes import RunFailure
from onnxfix.runtimes.runner import Feed
from onnxfix.verification.compare.arrays import difference, leaves
from onnxfix.verification.compare.tolerance import CHAOTIC
from onnxfix.verification.float16.emulation import EXACT, Emulation, Scales

TOLERANCE = CHAOTIC  # as a share of an output's scale
MARGIN = 4  # a tensor is widened if inputs that make it this many times larger would overflow it
_SCALED_MARGIN = 16  # a larger margin costs a scaled product nothing
_AIM = TOLERANCE / 2  # for a repair, so that it also holds on inputs that were not seen
_ENOUGH = TOLERANCE * 3 / 4  # where coming closer would take a product out of float16, or another search
_THRESHOLDS = (1 / 4, 1 / 8, 1 / 16, 1 / 32)  # of the tolerance: what rounding a single tensor may cost
_PARTS, _MOST_GROUPS = 4, 12  # for each step of a bisection
_MOST_SECONDS = 120
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")


class Search:
    def __init__(self, emulation: Emulation, feeds: Sequence[Feed], outputs_are_half: Sequence[bool]) -> None:
        """Raises `RunFailure` if the float32 copy takes none of the feeds."""
        self._emulation, self._feeds, self.tensors = emulation, feeds, emulation.tensors
        measured = {feed: run for feed, run in enumerate(emulation.measure(feeds)) if run}
        # An output whose right answer does not fit its type is no evidence, but the others of that run are.
        self.unfit = {
            (feed, output)
            for feed, (results, _) in measured.items()
            for output, is_half in enumerate(outputs_are_half)
            if is_half and _overflows(results[output])
        }
        outputs = range(len(outputs_are_half))
        valid = {feed: run for feed, run in measured.items() if any((feed, at) not in self.unfit for at in outputs)}
        if not valid:
            raise RunFailure("no input gives outputs that float16 can hold")
        self._expected = {feed: outputs for feed, (outputs, _) in valid.items()}
        self.peaks: Array = np.max([peaks for _, peaks in valid.values()], axis=0)
        self._rounded = {tensor.origin: 1.0 for tensor in self.tensors if tensor.is_rounded}
        self._ignored: set[tuple[int, int]] = set()  # each a feed and an output

    @property
    def error(self) -> float:
        """With every tensor rounded, as the target does."""
        return self._worst(self._as_deployed)[1]

    @property
    def overflowing(self) -> list[int]:
        return [position for position in self._near_the_limit if self.peaks[position] > LARGEST]

    def ignore_noise(self, limit: Callable[[int, int, bool], float]) -> None:
        """Leave out the outputs that any rounding would move as far. `limit` is by feed, output and discreteness."""
        for (feed, output), (error, is_discrete) in self._as_deployed.items():
            is_overflow = math.isinf(error) and (not is_discrete or self.overflowing)
            if error > TOLERANCE and not is_overflow and error <= limit(feed, output, is_discrete):
                self._ignored.add((feed, output))

    @property
    def is_noisy(self) -> bool:
        return bool(self._ignored)

    def wide_tensors(self) -> list[WideTensor]:
        """Those that are too large or nearly so, and then those whose rounding moves an output the most."""
        scales = self._rounded | {position: self._fitting_scale(position) for position in self._near_the_limit}
        costs: dict[int, float] = {}
        deadline = time.monotonic() + _MOST_SECONDS
        for step, threshold in enumerate(_THRESHOLDS):
            feed, error = self._worst(self._errors(scales))
            if error <= (_AIM, _ENOUGH, TOLERANCE, TOLERANCE)[step] or time.monotonic() > deadline:
                break
            found = self._culprits(feed, scales, threshold * TOLERANCE, deadline)
            needed = self._with_fewest_products(found, feed, scales)
            costs |= {position: found[position] for position in needed}
            scales = {position: scale for position, scale in scales.items() if position not in costs}
        gravest = (position for position, cost in costs.items() if 2 * cost >= max(costs.values()))
        first, wide = min([*self.overflowing, *gravest], default=None), {*self._near_the_limit, *costs}
        return [
            WideTensor(tensor.name, scales.get(tensor.origin, EXACT), self._fault(at, costs) if at == first else "")
            for at, tensor in enumerate(self.tensors)
            if tensor.origin in wide
        ]

    def _with_fewest_products(self, costs: dict[int, float], feed: int, scales: Scales) -> list[int]:
        """A product leaves float16 only if the other culprits, and the costlier products, do not suffice."""
        others = [position for position in costs if self.tensors[position].op not in _PRODUCTS]
        products = sorted(costs.keys() - set(others), key=lambda position: -costs[position])
        options = [[*others, *products[:count]] for count in range(len(products))]
        choices = [{at: scale for at, scale in scales.items() if at not in option} for option in options]
        runs = self._emulation.run([self._feeds[feed]] * len(choices), choices) if choices else []
        errors = (self._worst(dict(self._compare(feed, run)))[1] for run in runs)
        return next((option for option, error in zip(options, errors, strict=True) if error <= _ENOUGH), list(costs))

    @cached_property
    def _as_deployed(self) -> dict[tuple[int, int], tuple[float, bool]]:
        return self._errors(self._rounded)

    @cached_property
    def _near_the_limit(self) -> list[int]:
        """A mask is meant to be near it."""
        return [at for at in self._rounded if self.peaks[at] * MARGIN > LARGEST and not self.tensors[at].is_mask]

    def _fitting_scale(self, position: int) -> float:
        return float(2.0 ** math.floor(math.log2(LARGEST / _SCALED_MARGIN / float(self.peaks[position]))))

    def _errors(self, scales: Scales) -> dict[tuple[int, int], tuple[float, bool]]:
        runs = self._emulation.run([self._feeds[feed] for feed in self._expected], [scales] * len(self._expected))
        return {
            key: one for feed, run in zip(self._expected, runs, strict=True) for key, one in self._compare(feed, run)
        }

    def _compare(self, feed: int, run: list[Any] | None) -> list[tuple[tuple[int, int], tuple[float, bool]]]:
        found = (difference(got, want) for got, want in itertools.zip_longest(run or [], self._expected[feed]))
        errors = (((feed, output), (one.error, one.discrete and run is not None)) for output, one in enumerate(found))
        return [(key, one) for key, one in errors if key not in self.unfit]

    def _worst(self, errors: dict[tuple[int, int], tuple[float, bool]]) -> tuple[int, float]:
        counted = ((key[0], error) for key, (error, _) in errors.items() if key not in self._ignored)
        return max(counted, key=lambda pair: pair[1], default=(0, 0.0))

    def _culprits(self, feed: int, scales: Scales, threshold: float, deadline: float) -> dict[int, float]:
        """Round one group of tensors at a time, and split the groups that move an output beyond the threshold."""
        found: dict[int, float] = {}
        groups = [sorted(scales)]
        while groups and time.monotonic() < deadline:
            parts = [part.tolist() for group in groups for part in np.array_split(group, _PARTS) if part.size]
            choices = [{position: scales[position] for position in part} for part in parts]
            runs = self._emulation.run([self._feeds[feed]] * len(parts), choices)
            errors = [self._worst(dict(self._compare(feed, run)))[1] for run in runs]
            guilty = sorted(((e, part) for e, part in zip(errors, parts, strict=True) if e > threshold), reverse=True)
            found |= {part[0]: error for error, part in guilty if len(part) == 1}
            groups = [part for _, part in guilty if len(part) > 1][:_MOST_GROUPS]
        return found

    def _fault(self, position: int, costs: dict[int, float]) -> str:
        op, peak = self.tensors[position].op, float(self.peaks[position])
        if peak > LARGEST:
            return f"{op} reaches {number(peak)}; float16 ends at {number(LARGEST)}"
        if peak < SMALLEST_NORMAL:
            return f"{op} stays below {number(peak)}; float16 underflows from {number(SMALLEST_NORMAL)} on"
        size = "" if math.isnan(peak) else f", which reaches {number(peak)},"
        cost = f"moves an output by {costs[position]:.1%}" if costs[position] < 10 else "ruins an output"
        return f"{op}{size} loses digits that matter: rounding it alone to float16 {cost}"


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def _overflows(output: Any) -> bool:
    return any((np.abs(leaf[np.isfinite(leaf)]) > LARGEST).any() for leaf in leaves([output]))
