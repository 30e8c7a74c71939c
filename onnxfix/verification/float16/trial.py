"""Tries the result in emulated float16, and says what that means for the target."""

import math
from dataclasses import dataclass

import numpy as np

from onnxfix.legality import Effect, Problem, Release, Trait, float16, releases_with
from onnxfix.legality.float16 import WideTensor
from onnxfix.runtimes import RunFailure, Runner
from onnxfix.verification.claims import Claim, TensorRange
from onnxfix.verification.compare import noise
from onnxfix.verification.float16.emulation import HALF, Emulation
from onnxfix.verification.float16.search import TOLERANCE, Search, number
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.reference.outputs import Reference
from onnxfix.verification.request import Observation, Request

_KIND = "emulated-float16"
_MOST_RANGES = 400  # in a report
_DIFFUSE = "the rounding errors of many nodes add up in float16"


@dataclass(frozen=True)
class Outcome:
    claim: Claim
    observation: Observation | None = None
    wide_tensors: tuple[WideTensor, ...] = ()  # what another repair should keep in float32
    ranges: tuple[TensorRange, ...] = ()


def affected_releases(request: Request) -> frozenset[Release]:
    """A model that is converted has to be right in float16, even for a target that would compute in float32."""
    rounding = request.target.releases & releases_with(Trait.COMPUTES_IN_FLOAT16)
    return rounding or (request.target.releases if request.converts_to_float16 else frozenset())


def plan_conversion(
    request: Request, original: ModelUnderTest, reference: Reference, runner: Runner
) -> tuple[WideTensor, ...]:
    """The tensors of a float32 model that must not become float16. Nothing if its copies do not run."""
    emulation = Emulation(original, runner, accumulates=_accumulates(request), converts=True)
    try:
        return tuple(_search(emulation, original, reference).wide_tensors())
    except RunFailure:
        return ()


def try_result(request: Request, result: ModelUnderTest, reference: Reference, runner: Runner) -> Outcome | None:
    """None if the result holds nothing in float16 between its nodes."""
    emulation = Emulation(result, runner, accumulates=_accumulates(request))
    if not any(tensor.is_rounded for tensor in emulation.tensors):
        return None
    try:
        search = _search(emulation, result, reference)
        wide = search.wide_tensors() if search.error > TOLERANCE else []
    except RunFailure as failure:
        return Outcome(Claim(_KIND, runner.version, None, f"float16 not emulated: {failure}"))
    error = search.error if math.isfinite(search.error) else None
    unfit = (output for feed, output in sorted(search.unfit) if feed < reference.given)
    if search.error <= TOLERANCE and (output := next(unfit, None)) is not None:
        text = f"on your inputs, {result.model.graph.outputs[output].name} is too large for its own type, float16"
        return Outcome(Claim(_KIND, runner.version, None, text), ranges=_ranges(search))
    if search.error <= TOLERANCE:
        claim = Claim(_KIND, runner.version, True, _success(search, reference), None, error, TOLERANCE)
        return Outcome(claim, ranges=_ranges(search))
    first = next((tensor for tensor in wide if tensor.fault), None)
    node = next((tensor.node for tensor in search.tensors if first and tensor.name == first.name), "")
    harm = f"off by {search.error:.2g} of their scale" if error else "NaN, infinite or otherwise wrong"
    claim = Claim(_KIND, runner.version, False, f"in emulated float16, outputs are {harm}", None, error, TOLERANCE)
    problem = Problem(float16.KIND, first.fault if first else _DIFFUSE, Effect.WRONG, affected_releases(request))
    advice = "no float32 region that onnxfix could find cures it" if request.is_repair else "`onnxfix repair` widens it"
    return Outcome(claim, Observation(problem, advice=advice, where=node), tuple(wide), _ranges(search))


def _accumulates(request: Request) -> bool:
    return bool(request.target.releases & releases_with(Trait.ACCUMULATES_IN_FLOAT16))


def _search(emulation: Emulation, model: ModelUnderTest, reference: Reference) -> Search:
    search = Search(emulation, reference.ordinary, [value.dtype == HALF for value in model.model.graph.outputs])
    model_noise = noise.Noise(reference)

    def limit(feed: int, output: int, is_discrete: bool) -> float:
        """On real inputs, only a near tie between two classes is excused."""
        if feed < reference.given and not is_discrete:
            return 0
        return noise.FACTOR * max((float(one[feed, output]) for one in model_noise.estimates(noise.FLOAT16)), default=0)

    search.ignore_noise(limit)
    return search


def _success(search: Search, reference: Reference) -> str:
    sizes = [peak for peak, one in zip(search.peaks, search.tensors, strict=True) if one.is_rounded and not one.is_mask]
    facts = [f"max error {search.error:.0e}".replace("0e+00", "0")]
    facts += ["beside outputs that any rounding moves"] * search.is_noisy
    facts += [f"largest value {number(largest)}"] if (largest := float(np.nanmax([0, *sizes]))) else []
    advice = "" if reference.given else "; only generated inputs were seen, and real --inputs would tell more"
    return f"right in emulated float16 ({', '.join(facts)}{advice})"


def _ranges(search: Search) -> tuple[TensorRange, ...]:
    """Of a long graph, the largest tensor in each stretch."""
    pairs = zip(search.tensors, search.peaks.tolist(), strict=True)
    known = [TensorRange(one.name, one.op, peak, one.is_rounded) for one, peak in pairs if peak > 0 and not one.is_mask]
    length = math.ceil(len(known) / _MOST_RANGES) or 1
    return tuple(max(known[at : at + length], key=lambda one: one.peak) for at in range(0, len(known), length))
