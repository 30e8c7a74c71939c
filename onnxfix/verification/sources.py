"""Where the outputs that a result is held to can come from, the most trusted first."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import onnx_ir as ir

from onnxfix.graph import all_nodes, schemas
from onnxfix.graph.nodes import all_values, op_name
from onnxfix.runtime import Environment, RunFailure, Runner
from onnxfix.runtime.machines import Lab, probe
from onnxfix.runtime.rigs import Rig
from onnxfix.targets import Effect, legality
from onnxfix.verification import changes, datasets, extremes, inputs, reference
from onnxfix.verification.pair import Pair
from onnxfix.verification.reference import Reference
from onnxfix.verification.rigging import HOST_PROVIDER, Venue, proofs
from onnxfix.verification.subject import Oracle, Subject
from onnxfix.verification.tolerance import Tolerance, leeway_of, precision

STANDARD_NAME = "ONNX's reference implementation"
_WRONG_UNOPTIMIZED = ("quirk", "names", "stale-shape")  # kinds of problem that can reach the reference
# The reference implementation is written in Python.
_MOST_NODES, _MOST_BYTES, _MOST_SECONDS = 300, 32 << 20, 30


class Sources:
    def __init__(self, pair: Pair, lab: Lab, original: Subject, result: Subject, stand_in: Subject | None) -> None:
        self._pair, self._lab, self._original, self._result = pair, lab, original, result
        self._subject, options = stand_in or original, lab.options
        self._generator = inputs.Generator(self._subject.model, options.shapes, options.seed, pair.frozen_shapes)
        graph = self._subject.model.graph
        self._samples = datasets.samples(options.inputs, graph) if options.inputs is not None else []
        self.reasons: list[str] = []  # why each source that was tried gave nothing

    @cached_property
    def _given(self) -> list[inputs.Feed]:
        return [self._generator.feed(inputs.ROUNDS[0][0], sample.feed) for sample in self._samples]

    @cached_property
    def expected(self) -> Reference | None:
        if not (self._samples and all(sample.expected for sample in self._samples)):
            return None
        return Reference(self._given, [s.expected or [] for s in self._samples], stand_in="the expected outputs")

    def references(self) -> Iterator[Reference]:
        """Each but the last has a `doubt`, so that the next is asked if the result differs from it."""
        suspect = []
        for runner in self._lab.at_hand([version for _, version in proofs(self._pair.target, self._lab)]):
            if flaw := self._flaw_of(runner):
                suspect.append((runner, flaw))
            elif found := self._in_release(runner):
                if self.expected and self.misses_expected(found):
                    yield replace(self.expected, doubt="the original misses them too")
                yield found
                return
        if self.expected:
            yield self.expected
            return
        if (oracle := self.standard(self._subject)) and (found := self._from(self._subject, oracle, STANDARD_NAME)):
            yield replace(found, stand_in=STANDARD_NAME, doubt=f"the result differs from {STANDARD_NAME}")
        for runner, flaw in suspect[:1]:
            if found := self._in_release(runner):
                yield replace(found, doubt=f"the original is no reference, since {flaw}")

    def rival_of(self, found: Reference) -> Reference | None:
        """What the standard says on the same inputs, for when a release may have miscomputed the original."""
        if found.runner and (oracle := self.standard(self._subject)):
            with contextlib.suppress(RunFailure):
                rival = reference.on_given_inputs(self._subject, oracle, found.feeds)
                return replace(rival, stand_in=STANDARD_NAME)
        return None

    def last_resort(self) -> Reference:
        """With nothing to compare with, the result still has to run, and alike in every release."""
        if self._result is not self._original:
            for runner in self._lab.at_hand():
                if not self._is_known_to_fail(runner) and (found := self._from(self._result, _unoptimized(runner), "")):
                    return replace(
                        found, runner=runner, feeds=found.usual, outputs=found.outputs[: len(found.usual)], extremes=0
                    )
                break
        return Reference(self._given, [])

    def misses_expected(self, found: Reference) -> bool:
        assert self.expected
        graph, options = self._subject.model.graph, self._lab.options
        share = precision(changes.live_nodes(graph), is_optimized=True)
        tolerance = Tolerance(share, options.atol, options.rtol).for_a_file()
        runs = zip(found.outputs, self.expected.outputs, strict=True)
        return not all(all(map(tolerance.accepts, got, want, map(leeway_of, graph.outputs))) for got, want in runs)

    def standard(self, subject: Subject) -> Oracle | None:
        """If the model is one that it can run in little time."""
        if subject.is_random or not (is_standard(subject) and is_small(subject)):
            return None
        timeout = min(_MOST_SECONDS, self._lab.options.timeout)
        return self._lab.machines.once(STANDARD_NAME, lambda: Runner(Environment(), timeout=timeout)).evaluate

    def may_miscompute(self, runner: Runner, tensor: str) -> bool:
        """Whether a known fault of the release can be behind this tensor of the original."""
        runtime, model = Venue(HOST_PROVIDER, Rig(runner)).runtime, self._original.model
        found = legality.survey(model, self._pair.target, also=[HOST_PROVIDER])
        faulty = {node for node, problem in found if problem.effect == Effect.WRONG and runtime in problem.runtimes}
        shared = {value.name for node in self._result.model.graph for value in node.outputs}
        starts = [node for node in model.graph if not faulty.isdisjoint(all_nodes([node]))]
        reached = changes.downstream(model.graph, starts, lambda value: value.name in shared)
        return not faulty or any(value.name == tensor for value in reached)

    def _in_release(self, runner: Runner) -> Reference | None:
        for premise in self._pair.premises if self._subject is self._original else ():
            with contextlib.suppress(RunFailure):
                if premise.probe and probe(runner, premise.probe):
                    continue
            self.reasons.append(f"the original is no reference: {premise.text}")
            return None
        found = self._from(self._subject, _unoptimized(runner), f"the CPU in ORT {runner.version}")
        stand_in = None if self._subject is self._original else "the --reference model"
        return found and replace(found, runner=runner, stand_in=stand_in)

    def _from(self, subject: Subject, oracle: Oracle, where: str) -> Reference | None:
        try:
            if self._given:
                return reference.on_given_inputs(subject, oracle, self._given)
            vary = partial(
                extremes.recipes,
                rewritten=self._rewritten,
                free_sizes=self._generator.has_free_sizes,
                is_lossy=self._pair.is_lossy,
            )
            return reference.on_generated_inputs(
                subject, oracle, self._generator, vary if self._rewritten else lambda _: ()
            )
        except RunFailure as failure:
            self.reasons.append(f"the original does not run on {where} ({failure})")
            return None

    @cached_property
    def _rewritten(self) -> list[ir.Node]:
        """On either side."""
        before, after = self._subject.model.graph, self._result.model.graph
        return [*changes.respelled_nodes(after, before), *changes.respelled_nodes(before, after)]

    def _is_known_to_fail(self, runner: Runner) -> bool:
        runtime = Venue(HOST_PROVIDER, Rig(runner)).runtime
        return any(p.effect >= Effect.WRONG and runtime in p.runtimes for p in self._pair.problems_after)

    def _flaw_of(self, runner: Runner) -> str | None:
        """A known fault by which this release may compute the original wrongly."""
        runtime = Venue(HOST_PROVIDER, Rig(runner)).runtime
        for problem in sorted(self._pair.problems_before, key=lambda problem: problem.message):
            is_wrong = problem.effect == Effect.WRONG and problem.kind in _WRONG_UNOPTIMIZED
            if is_wrong and runtime in problem.runtimes and self._subject is self._original:
                return f"ORT {runner.version} gets it wrong ({problem.message})"
        return None


def is_standard(subject: Subject) -> bool:
    return all(schemas.versions(op_name(node)) for node in all_nodes(subject.model.graph))


def is_small(subject: Subject) -> bool:
    weights = sum(value.const_value.nbytes for value in all_values(subject.model.graph) if value.const_value)
    return len(list(all_nodes(subject.model.graph))) <= _MOST_NODES and weights <= _MOST_BYTES


def _unoptimized(runner: Runner) -> Oracle:
    return partial(runner.run, level="none")
