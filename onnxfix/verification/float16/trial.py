"""Tries the result in emulated float16, and says what that means for the target."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxfix.legality import Effect, Problem, Release, Trait, float16, releases_with
from onnxfix.legality.float16 import WideTensor
from onnxfix.runtimes import RunFailure, Runner
from onnxfix.verification.claims import Claim, TensorRange
from onnxfix.verification.compare import noise
from onnxfix.verification.compare.arrays import difference
from onnxfix.verification.float16.emulation import HALF, Emulation
from onnxfix.verification.float16.search import AIM, TOLERANCE, Miss, Search, number
from onnxfix.verification.inputs.magnitudes import IF_SMALLER
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.reference.outputs import Reference
from onnxfix.verification.request import Observation, Request

_KIND = "emulated-float16"
MOST_PLANS = 7  # each costs another repair
_BOLD_PLANS = 4  # the later ones spare no product, and ask for no margin
_FAR_OFF = 4 * TOLERANCE  # a few products are unlikely to cure such a miss
_MOST_RANGES = 400  # in a report
_DIFFUSE = "the rounding errors of many nodes add up in float16"
_ONLY_GENERATED = "; only generated inputs were seen, and real --inputs would tell more"
_ADVICE = {  # by whether the target lacks float32, and whether a repair was tried
    (False, False): "`onnxfix repair` widens it",
    (False, True): "no float32 region that onnxfix could find cures it",
    (True, False): "the target has no float32; `onnxfix repair` scales it where that is exact",
    (True, True): "the target has no float32, and no exact scaling cures it",
}


@dataclass(frozen=True)
class Outcome:
    claim: Claim
    observation: Observation | None = None
    wide_tensors: tuple[WideTensor, ...] = ()  # what another repair should keep in float32
    ranges: tuple[TensorRange, ...] = ()


def affected_releases(request: Request) -> frozenset[Release]:
    return float16.affected_releases(request.target.releases, converts=request.converts_to_float16)


class Trial:
    """Where a target really computes, its own run shows what its sums lose. Elsewhere the emulation estimates that."""

    def __init__(self, request: Request, reference: Reference, cpu: Runner, runners: Sequence[Runner]) -> None:
        self._request, self._reference, self._cpu = request, reference, cpu.unoptimized()
        self._noise, releases = noise.Noise(reference), request.target.releases
        self._lacks_float32 = float16.lacks_float32(releases)
        rounding = releases & releases_with(Trait.COMPUTES_IN_FLOAT16)
        is_comparable = reference.outputs and not (reference.model and reference.model.is_random)
        self._devices = [one for one in runners if is_comparable and one.computes and one.release in rounding]
        self._accumulating = {release.runtime for release in releases & releases_with(Trait.ACCUMULATES_IN_FLOAT16)}
        self._estimates = bool(self._accumulating - {device.runtime.name for device in self._devices})

    def plan_conversion(self, original: ModelUnderTest) -> tuple[WideTensor, ...]:
        """The tensors of a float32 model that must not become float16. Nothing if its copies do not run."""
        if not self._lacks_float32:
            with contextlib.suppress(RunFailure):
                emulation = Emulation(original, self._cpu, accumulates=self._estimates, converts=True)
                return tuple(self._search(emulation, original).wide_tensors())
        return ()

    def judge(self, result: ModelUnderTest, progress: Callable[[str], None]) -> Outcome | None:
        """None if the result holds nothing in float16 between its nodes."""
        emulation = Emulation(result, self._cpu, accumulates=self._estimates, lacks_float32=self._lacks_float32)
        if not any(tensor.is_rounded for tensor in emulation.tensors):
            return None
        progress("Trying the result in emulated float16")
        try:
            search = self._search(emulation, result)
            if search.error > TOLERANCE:
                return self._failure(search)
            return Outcome(self._claim(search, result), None, self._for_devices(result, search), _ranges(search))
        except RunFailure as failure:
            return Outcome(Claim(_KIND, self._cpu.version, None, f"float16 not emulated: {failure}"))

    def _claim(self, search: Search, result: ModelUnderTest) -> Claim:
        unfit = (output for feed, output in sorted(search.unfit) if feed < self._reference.given)
        if (output := next(unfit, None)) is not None:
            text = f"on your inputs, {result.model.graph.outputs[output].name} is too large for its own type, float16"
            return Claim(_KIND, self._cpu.version, None, text)
        return Claim(_KIND, self._cpu.version, True, _success(search, self._reference), None, search.error, TOLERANCE)

    def _failure(self, search: Search) -> Outcome:
        wide = search.wide_tensors()
        error = search.error if math.isfinite(search.error) else None
        first = next((tensor for tensor in wide if tensor.fault), None)
        node = next((tensor.node for tensor in search.tensors if first and tensor.name == first.name), "")
        harm = f"off by {search.error:.2g} of their scale" if error else "NaN, infinite or otherwise wrong"
        text = f"in emulated float16, outputs are {harm}"
        problem = Problem(
            float16.KIND, first.fault if first else _DIFFUSE, Effect.WRONG, affected_releases(self._request)
        )
        advice = _ADVICE[self._lacks_float32, self._request.is_repair]
        if self._reference.large is not None:
            advice += f"; {IF_SMALLER}"
        observation = Observation(problem, advice=advice, where=node)
        claim = Claim(_KIND, self._cpu.version, False, text, None, error, TOLERANCE)
        return Outcome(claim, observation, tuple(wide), _ranges(search))

    def _for_devices(self, result: ModelUnderTest, search: Search) -> tuple[WideTensor, ...]:
        """Search again, with the estimate, if a real run misses. The device's own trial reports a miss that stays."""
        if not self._request.is_repair or self._lacks_float32:
            return ()
        misses = [miss for device in self._devices for miss in self._misses(device, result, search)]
        if not misses:
            return ()
        miss, emulation = max(misses), Emulation(result, self._cpu, accumulates=bool(self._accumulating))
        return tuple(Search(emulation, [self._reference.feeds[miss.feed]], _halves(result)).wide_tensors(miss))

    def _misses(self, device: Runner, result: ModelUnderTest, search: Search) -> Iterator[Miss]:
        """A model that is changed anyway also needs a margin on the user's inputs, for those that were not seen."""
        request, reference = self._request, self._reference
        needs_margin = request.converts_to_float16 or bool(request.target.wide_tensors)
        is_early = len(request.target.wide_tensors) < _BOLD_PLANS
        with contextlib.suppress(RunFailure):
            for feed, run in enumerate(device.run(result.runnable, reference.ordinary)):
                limit = AIM if needs_margin and is_early and feed < reference.given else TOLERANCE
                differences = map(difference, run if isinstance(run, list) else (), reference.outputs[feed])
                for output, found in enumerate(differences):
                    if found.error <= limit or (feed, output) in search.noisy | search.unfit:
                        continue
                    if (needs_margin and not found.discrete) or found.error > self._excused(
                        feed, output, found.discrete
                    ):
                        yield Miss(found.error, limit, feed, is_early and found.error < _FAR_OFF)

    def _search(self, emulation: Emulation, model: ModelUnderTest) -> Search:
        search = Search(emulation, self._reference.ordinary, _halves(model), self._reference.given)
        search.ignore_noise(self._excused)
        return search

    def _excused(self, feed: int, output: int, is_discrete: bool) -> float:
        """What the model's own noise explains. On real inputs, that is only a near tie between two classes."""
        if feed < self._reference.given and not is_discrete:
            return 0
        return noise.FACTOR * max((float(one[feed, output]) for one in self._noise.estimates(noise.FLOAT16)), default=0)


def _halves(model: ModelUnderTest) -> list[bool]:
    return [value.dtype == HALF for value in model.model.graph.outputs]


def _success(search: Search, reference: Reference) -> str:
    sizes = [peak for peak, one in zip(search.peaks, search.tensors, strict=True) if one.is_rounded and not one.is_mask]
    facts = [f"max error {search.error:.0e}".replace("0e+00", "0")]
    facts += ["beside outputs that any rounding moves"] * bool(search.noisy)
    facts += [f"largest value {number(largest)}"] if (largest := float(np.nanmax([0, *sizes]))) else []
    advice = "" if reference.given else _ONLY_GENERATED
    return f"right in emulated float16 ({', '.join(facts)}{advice})"


def _ranges(search: Search) -> tuple[TensorRange, ...]:
    """Of a long graph, the largest tensor in each stretch."""
    pairs = zip(search.tensors, search.peaks.tolist(), strict=True)
    known = [TensorRange(one.name, one.op, peak, one.is_rounded) for one, peak in pairs if peak > 0 and not one.is_mask]
    length = math.ceil(len(known) / _MOST_RANGES) or 1
    return tuple(max(known[at : at + length], key=lambda one: one.peak) for at in range(0, len(known), length))
