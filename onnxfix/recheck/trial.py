"""Compares what a quirk says with what its example does."""

import enum
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnxfix import api
from onnxfix.graph import all_nodes, op_name
from onnxfix.legality import RUNTIMES, Effect, Release, Target
from onnxfix.legality.check import survey
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.recheck.observation import Observation, by_the_standard, observe
from onnxfix.recheck.variations import Variation, typed, variations
from onnxfix.runtimes import Runner
from onnxfix.verification.compare.arrays import difference
from onnxfix.verification.compare.tolerance import precision

_ROUNDING = 1e-4  # as a share of the largest output: kernels differ by less, and faults by more


class Verdict(enum.Enum):
    CURED = "there, and cured by the repair"
    THERE = "there, and cured as far as a dry run shows"
    UNREPAIRED = "there, with no repair"
    ABSENT = "absent, as listed"
    HIDDEN = "not tried: the example has another problem here"
    LIMIT = "not tried: this device may allow more than is guaranteed"
    NEEDS_GPU = "needs a GPU"
    NO_ORACLE = "has nothing to be compared with"
    NOT_SET_OFF = "no example sets it off"
    GONE = "listed, but does not show"
    UNLISTED = "shows, but is not listed"
    UNCURED = "the repair does not cure it"
    MISSED = "a variation shows it, and the tables say nothing"
    VARIED = "variations tried, which show nothing or are repaired"


_DISAGREEMENTS = (Verdict.NOT_SET_OFF, Verdict.GONE, Verdict.UNLISTED, Verdict.UNCURED, Verdict.MISSED)


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""

    @property
    def disagrees(self) -> bool:
        return self.verdict in _DISAGREEMENTS


class Trial:
    """Runs one quirk's example. The `oracle` gives the expected outputs of non-standard operators."""

    def __init__(self, quirk: Quirk, example: Example | Variation, oracle: Runner | None) -> None:
        self.quirk, self._oracle = quirk, oracle
        if isinstance(example, Variation):
            self._model, self._feeds, self._stated = example.model, example.feeds, None
        else:
            self._model, self._feeds, self._stated = example.model(), example.feeds(), example.expected()
        self._typed, self._is_variation = typed(self._model), isinstance(example, Variation)

    @cached_property
    def _listed(self) -> frozenset[Release]:
        return listed_for_example(self.quirk)

    @cached_property
    def _variations(self) -> list[tuple[str, "Trial"]]:
        return [(one.name, Trial(self.quirk, one, self._oracle)) for one in variations(self._model, self._feeds)]

    def varied(self, release: Release, runner: Runner | None, *, repairs: bool) -> Iterator[Outcome]:
        """An outcome for each variation. Without `repairs`, only those that the tables call legal are run."""
        for name, trial in self._variations:
            outcome = trial.outcome_as_variation(release, runner, repairs=repairs)
            yield outcome._replace(detail=f"{name}: {outcome.detail}" if outcome.detail else name)

    def outcome_as_variation(self, release: Release, runner: Runner | None, *, repairs: bool) -> Outcome:
        """A variation may lack the fault. If it has it, the tables must predict it and the repair must fix it."""
        target = Target.parse(str(release))
        is_found = any(target.strict & p.releases and p.effect >= Effect.WRONG for _, p in survey(self._typed, target))
        if is_found and not repairs:
            return Outcome(Verdict.VARIED)
        seen = observe(runner, self._model, self._feeds)
        if not (symptom := seen.failure or self._mismatch(seen)):
            return Outcome(Verdict.VARIED)
        if not is_found:
            return Outcome(Verdict.MISSED, symptom)
        return self._check_repair(release, runner) or Outcome(Verdict.VARIED)

    def outcome(self, release: Release, runner: Runner | None) -> Outcome:
        is_listed = release in self._listed
        if self.quirk.basis == Basis.SPECIFICATION:
            return Outcome(Verdict.LIMIT)
        if self._is_hidden(release):
            return Outcome(Verdict.HIDDEN)
        seen = observe(runner, self._model, self._feeds)
        symptom = _stranding(seen) if self.quirk.effect == Effect.STRANDED else seen.failure or self._mismatch(seen)
        if not symptom and (doubt := self._doubt(seen, is_listed)):
            after_repair = self._check_repair(release, runner) if is_listed else None
            return after_repair if after_repair and after_repair.disagrees else Outcome(doubt)
        if not is_listed:
            return Outcome(Verdict.UNLISTED, symptom) if symptom else Outcome(Verdict.ABSENT)
        if not symptom:
            return Outcome(Verdict.GONE)
        cured = Verdict.CURED if runner and runner.computes else Verdict.THERE
        return self._check_repair(release, runner) or Outcome(cured)

    def _is_hidden(self, release: Release) -> bool:
        """Whether another problem could mask this quirk, or the node runs on the fallback's kernel instead."""
        found = (problem for _, problem in survey(self._typed, Target.parse(str(release))))
        own = self.quirk.message if release in self.quirk.on else None  # elsewhere, another quirk may reuse it
        others = {problem.effect for problem in found if release in problem.releases and problem.message != own}
        if others & {Effect.FAILS, Effect.STRANDED}:
            return True
        if self.quirk.effect == Effect.STRANDED:
            return RUNTIMES[release.runtime].fallback is None
        return Effect.WRONG in others and release not in self._listed

    def _doubt(self, seen: Observation, is_listed: bool) -> Verdict | None:
        """Why a trial that showed nothing does not prove the fault absent."""
        if self.quirk.effect == Effect.STRANDED:
            return Verdict.NEEDS_GPU if seen.is_stranded is None else None
        if seen.outputs is not None:
            return None if self._expected else Verdict.NO_ORACLE
        is_the_hosts_refusal = self.quirk.effect == Effect.FAILS and self.quirk.basis == Basis.MEASURED
        # Where the CPU kernel refuses a node, a GPU kernel may skip that check and give wrong numbers.
        follows_the_cpu = any(not RUNTIMES[release.runtime].fallback for release in self.quirk.on)
        is_settled = is_the_hosts_refusal and seen.shapes is not None and not (follows_the_cpu and is_listed)
        return None if is_settled else Verdict.NEEDS_GPU

    def _check_repair(self, release: Release, runner: Runner | None) -> Outcome | None:
        """Repair the example and run it again. None if the repair works."""
        result = api.repair(self._model, target=str(release), verify=False)
        is_no_finding = self.quirk.only_with or self.quirk.effect == Effect.HINT
        if not result.ok or (is_no_finding and not result.changed):
            return Outcome(Verdict.UNREPAIRED)
        seen = observe(runner, result.model, self._feeds)
        if self._is_variation:  # a size that is computed at run time has to be read back, whatever the repair
            seen = replace(seen, is_stranded=None)
        return Outcome(Verdict.UNCURED, symptom) if (symptom := self.symptom(seen)) else None

    def symptom(self, seen: Observation) -> str | None:
        return seen.failure or _stranding(seen) or self._mismatch(seen)

    def _mismatch(self, seen: Observation) -> str | None:
        """How the outputs differ from the first expected ones, if they agree with none."""
        found = [self._difference(seen, expected) for expected in self._expected]
        return found[0] if found and all(found) else None

    def _difference(self, seen: Observation, expected: list[Any]) -> str | None:
        shapes = [list(np.shape(output)) for output in expected]
        if seen.shapes is not None and seen.shapes != shapes:
            return f"the shapes are {seen.shapes}, not {shapes}"
        if seen.outputs is None:
            return None
        found = difference(seen.outputs, expected)
        if found.error <= max(precision(self._typed.graph), _ROUNDING):
            return None
        return f"an output {found.detail or f'is off by {found.absolute:.3g}'}"

    @cached_property
    def _expected(self) -> list[list[Any]]:
        """The acceptable outputs: those of ONNX's evaluator, and of the oracle unless it has this quirk."""
        if self._stated:
            return [self._stated]
        found = [by_the_standard(self._model, self._feeds)]
        if self._oracle and (self.quirk.kind == OPTIMIZER_BUG or self._oracle.release not in self.quirk.on):
            found.append(observe(self._oracle, self._model, self._feeds).outputs)
        return [outputs for outputs in found if outputs is not None]


def listed_for_example(quirk: Quirk) -> frozenset[Release]:
    """The releases in which the quirk says that its own example has the fault."""
    nodes = all_nodes(typed(quirk.example.model()).graph) if quirk.example else ()
    found = (quirk.problem(node) for node in nodes if op_name(node) in quirk.anchors)
    return frozenset().union(*(problem.releases for problem in found if problem))


def _stranding(seen: Observation) -> str | None:
    return "a node is stranded" if seen.is_stranded else None
