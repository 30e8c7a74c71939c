"""Finds the fewest tensors that have to be float32 for the outputs to be right."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnxfix.graph.values import Array
from onnxfix.legality.float16 import LARGEST, SMALLEST_NORMAL, WideTensor
from onnxfix.runtimes import RunFailure
from onnxfix.runtimes.runner import Feed
from onnxfix.verification.compare.arrays import difference, leaves
from onnxfix.verification.compare.tolerance import CHAOTIC
from onnxfix.verification.float16.emulation import EXACT, PRODUCTS, Emulation, Scales

TOLERANCE = CHAOTIC  # as a share of an output's scale
MARGIN = 4  # a tensor is widened if inputs that make it this many times larger would overflow it
_SCALED_MARGIN = 16  # a larger margin costs a scaled product nothing
AIM = TOLERANCE / 2  # for a repair, so that it also holds on inputs that were not seen
_ENOUGH = TOLERANCE * 3 / 4  # where coming closer would take a product out of float16, or another search
_THRESHOLDS = (1 / 4, 1 / 8, 1 / 16, 1 / 32)  # of the tolerance: what rounding a single tensor may cost
_PARTS, _MOST_GROUPS = 4, 12  # for each step of a bisection
_MOST_WORK = 2e10  # in the elements of `Measurement.work`: about two minutes on two cores
# The error of one run may be small by luck. Rounding a product at these factors draws its estimated error anew.
_DRAWS = (1, 1.013, 1.029)
_WORTH_A_PRODUCT = 0.6  # as a share of the costliest culprit
_MOST_BIAS = 4  # a device that is further off than this many times the emulation has some other fault

_Errors = dict[tuple[int, int], tuple[float, bool]]  # by feed and output: the error, and whether it is discrete


class Miss(NamedTuple):
    """A run on a real device whose error is beyond its limit."""

    error: float
    limit: float
    feed: int
    can_wait: bool  # whether the next repair may fall short too, to spare products


class Search:
    def __init__(
        self, emulation: Emulation, feeds: Sequence[Feed], outputs_are_half: Sequence[bool], given: int = 0
    ) -> None:
        """The first `given` feeds are real. Raises `RunFailure` if the float32 copy takes none of the feeds."""
        self._given = given
        self._emulation, self._feeds, self.tensors = emulation, feeds, emulation.tensors
        measured = {feed: run for feed, run in enumerate(emulation.measure(feeds)) if run}
        # An output whose right answer does not fit its type is no evidence, but the others of that run are.
        self.unfit = {
            (feed, output)
            for feed, run in measured.items()
            for output, is_half in enumerate(outputs_are_half)
            if is_half and _overflows(run.outputs[output])
        }
        outputs = range(len(outputs_are_half))
        valid = {feed: run for feed, run in measured.items() if any((feed, at) not in self.unfit for at in outputs)}
        if not valid:
            raise RunFailure("no input gives outputs that float16 can hold")
        self._measured = valid
        self.peaks: Array = np.max([run.peaks for run in valid.values()], axis=0)
        self._work, self._bias = 0.0, 1.0
        self._rounded = {tensor.origin: 1.0 for tensor in self.tensors if tensor.is_rounded}
        self.noisy: set[tuple[int, int]] = set()  # each a feed and an output that is left out

    @property
    def error(self) -> float:
        """With every tensor rounded, as the target does."""
        return self._worst(self._as_deployed)

    @property
    def overflowing(self) -> list[int]:
        return [position for position in self._near_the_limit if self.peaks[position] > LARGEST]

    def ignore_noise(self, limit: Callable[[int, int, bool], float]) -> None:
        """Leave out the outputs that any rounding would move as far. `limit` is by feed, output and discreteness."""
        for (feed, output), (error, is_discrete) in self._as_deployed.items():
            is_overflow = math.isinf(error) and (not is_discrete or self.overflowing)
            if error > TOLERANCE and not is_overflow and error <= limit(feed, output, is_discrete):
                self.noisy.add((feed, output))

    def wide_tensors(self, miss: Miss | None = None) -> list[WideTensor]:
        """Those that are too large or nearly so, and then those whose rounding moves an output the most.

        After a device's `miss` on these feeds, the emulated errors are scaled to match it. The search then ends with
        its first culprits, since the device will judge the next result.
        """
        scales = self._rounded | {position: self._fitting_scale(position) for position in self._near_the_limit}
        if miss and (emulated := max(self._errors([(feed, scales) for feed in self._measured]))):
            self._bias = min(miss.error / emulated, _MOST_BIAS)
        costs: dict[int, float] = {}
        for step, threshold in enumerate(_THRESHOLDS):
            aim = miss.limit if miss else (AIM, _ENOUGH, TOLERANCE, TOLERANCE)[step]
            errors = zip(self._errors([(feed, scales) for feed in self._measured]), self._measured, strict=True)
            if not (beyond := [(feed < self._given, error, feed) for error, feed in errors if error > aim]):
                break
            feed = max(beyond)[-1]  # real inputs come first, since the work may not suffice for all
            found = self._culprits(feed, scales, threshold * TOLERANCE)
            is_for_the_report = self._emulation.lacks_float32  # nothing can be widened, so the first culprits suffice
            needed = list(found) if is_for_the_report else self._with_fewest_products(found, feed, scales, miss)
            costs |= {position: found[position] for position in needed}
            scales = {position: scale for position, scale in scales.items() if position not in costs}
            if self._work > _MOST_WORK or ((miss or is_for_the_report) and costs):
                break
        gravest = (position for position, cost in costs.items() if 2 * cost >= max(costs.values()))
        first, wide = min([*self.overflowing, *gravest], default=None), {*self._near_the_limit, *costs}
        return [
            WideTensor(
                tensor.name,
                scales.get(tensor.origin, EXACT),
                self._fault(at, costs) if at == first else "",
                bool(self.peaks[at] > LARGEST),
            )
            for at, tensor in enumerate(self.tensors)
            if tensor.origin in wide
        ]

    def _with_fewest_products(self, costs: dict[int, float], feed: int, scales: Scales, miss: Miss | None) -> list[int]:
        """A product leaves float16 only if the other culprits, and the costlier products, do not suffice.

        Where a device will judge the result, the much cheaper products wait for its next miss.
        """
        at_products = {tensor.origin for tensor in self.tensors if tensor.is_at_product}
        others = [position for position in costs if position not in at_products]
        least = max(costs.values(), default=0) * _WORTH_A_PRODUCT if miss and miss.can_wait else 0
        products = sorted((at for at in costs if at in at_products and costs[at] >= least), key=lambda at: -costs[at])
        options = [[*others, *products[:count]] for count in range(len(products))]
        errors = self._errors(
            [(feed, {at: one for at, one in scales.items() if at not in option}) for option in options]
        )
        enough = (
            option for option, error in zip(options, errors, strict=True) if error <= (miss.limit if miss else _ENOUGH)
        )
        return next(enough, [*others, *products])

    @cached_property
    def _as_deployed(self) -> _Errors:
        return {
            key: one
            for run in self._run([(feed, self._rounded) for feed in self._measured])
            for key, one in run.items()
        }

    @cached_property
    def _near_the_limit(self) -> list[int]:
        """A mask is meant to be near it."""
        return [at for at in self._rounded if self.peaks[at] * MARGIN > LARGEST and not self.tensors[at].is_mask]

    def _fitting_scale(self, position: int) -> float:
        return float(2.0 ** math.floor(math.log2(LARGEST / _SCALED_MARGIN / float(self.peaks[position]))))

    def _errors(self, trials: Sequence[tuple[int, Scales]]) -> list[float]:
        """For each feed and choice of tensors to round: the error, as the root mean square over the draws."""
        draws = [self._draws(scales) for _, scales in trials]
        runs = self._run([(feed, one) for (feed, _), some in zip(trials, draws, strict=True) for one in some])
        errors = map(self._worst, runs)
        return [self._bias * math.hypot(*itertools.islice(errors, len(some))) / math.sqrt(len(some)) for some in draws]

    def _draws(self, scales: Scales) -> list[Scales]:
        products = [at for at in scales if self._emulation.accumulates and self.tensors[at].op in PRODUCTS]
        return [{**scales, **{at: scales[at] * draw for at in products}} for draw in _DRAWS] if products else [scales]

    def _run(self, trials: Sequence[tuple[int, Scales]]) -> list[_Errors]:
        feeds = [feed for feed, _ in trials]
        self._work += sum(self._measured[feed].work for feed in feeds)
        runs = self._emulation.run([self._feeds[feed] for feed in feeds], [one for _, one in trials]) if feeds else []
        return list(map(self._compare, feeds, runs))

    def _compare(self, feed: int, run: list[Any] | None) -> _Errors:
        found = itertools.starmap(difference, itertools.zip_longest(run or [], self._measured[feed].outputs))
        errors = (((feed, output), (one.error, one.discrete and run is not None)) for output, one in enumerate(found))
        return {key: one for key, one in errors if key not in self.unfit}

    def _worst(self, errors: _Errors) -> float:
        return max((error for key, (error, _) in errors.items() if key not in self.noisy), default=0.0)

    def _culprits(self, feed: int, scales: Scales, threshold: float) -> dict[int, float]:
        """Round one group of tensors at a time, and split the groups that move an output beyond the threshold."""
        found: dict[int, float] = {}
        groups = [sorted(scales)]
        while groups and self._work <= _MOST_WORK:
            parts = [part.tolist() for group in groups for part in np.array_split(group, _PARTS) if part.size]
            errors = self._errors([(feed, {position: scales[position] for position in part}) for part in parts])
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
