"""Chooses the source of the reference outputs, trying the most trusted first."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfix.graph import all_nodes
from onnxfix.graph.extraction import needed_nodes
from onnxfix.legality import Effect, check, float16
from onnxfix.legality.problems import worst_effects
from onnxfix.runtimes import RunFailure, Runner, outputs_of
from onnxfix.runtimes.pool import Pool
from onnxfix.runtimes.runner import Feed
from onnxfix.verification import changes, rules
from onnxfix.verification.compare.tolerance import Tolerance, leeway_of, precision
from onnxfix.verification.inputs import given, magnitudes
from onnxfix.verification.inputs.generator import ROUNDS, Generator
from onnxfix.verification.lineup import Lineup
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.reference import evaluator
from onnxfix.verification.reference.outputs import Reference, Sampler
from onnxfix.verification.request import Request

_WRONG_UNOPTIMIZED = ("quirk", "names")  # the kinds that occur even with the optimizer off


class References:
    def __init__(
        self, request: Request, pool: Pool, lineup: Lineup, models: Sequence[ModelUnderTest], scratch: Path
    ) -> None:
        """`models` are the original, the result, and the user's `--reference` if there is one."""
        self._request, self._pool, self._lineup, self._models, self._scratch = request, pool, lineup, models, scratch
        self._original, self._result, *stand_in = models
        self._model, options = (stand_in or models)[0], pool.options
        self.generator = Generator(self._model, options.shapes, options.seed, request.frozen_shapes)
        self._samples = given.samples(options.inputs, self._model.model.graph, request.narrowing)
        self.obstacles: list[str] = []  # why each source that was tried gave nothing

    @cached_property
    def given(self) -> list[Feed]:
        return [self.generator.feed(ROUNDS[0][0], sample.feed) for sample in self._samples]

    @cached_property
    def expected(self) -> Reference | None:
        if not (self._samples and all(sample.expected for sample in self._samples)):
            return None
        outputs, count = [sample.expected or [] for sample in self._samples], len(self._samples)
        return Reference(self.given, outputs, count, count, stand_in="the expected outputs")

    def candidates(self) -> Iterator[Reference]:
        """The possible references, best first. If the result differs from one with a `doubt`, the next is used."""
        faulty = []
        for runner in self._lineup.reference_runners():
            if flaw := self._flaw_of(runner):
                faulty.append((runner, flaw))
            elif found := self._in_runtime(runner):
                if self.expected and self.misses_expected(found):
                    yield replace(self.expected, doubt="the original misses them too")
                yield found
                return
        if self.expected:
            yield self.expected
            return
        if (oracle := self.standard(self._model)) and (found := self._sampled(self._model, oracle, evaluator.NAME)):
            is_unreliable = any(map(evaluator.miscomputes, self._model.model.graph))
            doubt = f"{evaluator.NAME} is known to miscompute the original" if is_unreliable else None
            yield replace(found, stand_in=evaluator.NAME, doubt=doubt)
        for runner, flaw in faulty[:1]:
            if found := self._in_runtime(runner):
                yield replace(found, doubt=f"the original is no reference, since {flaw}")

    def by_the_standard(self, found: Reference) -> Reference | None:
        """What ONNX's evaluator gives on the same inputs, for when a runtime may have miscomputed the original."""
        if found.runner and (oracle := self.standard(self._model)):
            with contextlib.suppress(RunFailure):
                rival = replace(found.recomputed(oracle), runner=None, stand_in=evaluator.NAME, doubt=None)
                return rival if all(map(rules.may_overrule, rival.outputs, found.outputs)) else None
        return None

    def last_resort(self) -> Reference:
        """Use the result as its own reference, so that it still has to run and agree across runtimes."""
        for runner in self._lineup.installed_references if self._result is not self._original else ():
            is_sound = worst_effects(self._request.problems_after).get(runner.release, Effect.HINT) < Effect.WRONG
            if is_sound and (found := self._sampled(self._result, self.oracle(runner), None)):
                return replace(found, runner=runner)
        return Reference(self.given, [], len(self.given), len(self.given))

    def misses_expected(self, found: Reference) -> bool:
        assert self.expected
        graph, options = self._model.model.graph, self._pool.options
        share = precision(needed_nodes(graph.outputs), is_optimized=True)
        tolerance = Tolerance(share, options.atol, options.rtol).for_a_file()
        runs = zip(found.outputs, self.expected.outputs, strict=False)
        return not all(all(map(tolerance.accepts, got, want, map(leeway_of, graph.outputs))) for got, want in runs)

    def oracle(self, runner: Runner) -> Runner:
        return rules.oracle_from(runner, self._scratch, *self._models)

    def standard(self, model: ModelUnderTest) -> Runner | None:
        return self.oracle(evaluator.Evaluator(self._pool)) if evaluator.can_run(model) else None

    def miscomputed_tensors(self, runner: Runner) -> set[str | None] | None:
        """The tensors that the runner's known faults affect, up to one that both models have. None if unknown."""
        model = self._original.model
        found = check.survey(model, self._request.target, also=[runner.runtime])
        faulty = {node for node, p in found if p.effect == Effect.WRONG and runner.release in p.releases}
        shared = {value.name for node in self._result.model.graph for value in node.outputs}
        starts = [node for node in model.graph if not faulty.isdisjoint(all_nodes([node]))]
        reached = changes.downstream(model.graph, starts, lambda value: value.name in shared)
        return {value.name for value in reached} if faulty else None

    def _in_runtime(self, runner: Runner) -> Reference | None:
        for premise in self._request.premises if self._model is self._original else ():
            if not (premise.probe and self._holds(premise.probe, runner)):
                self.obstacles.append(f"the original is no reference: {premise.text}")
                return None
        found = self._sampled(self._model, self.oracle(runner), f"{runner.runtime.title} in {runner}")
        stand_in = None if self._model is self._original else "the --reference model"
        return found and replace(found, runner=runner, stand_in=stand_in)

    def _holds(self, probe: str, runner: Runner) -> bool:
        (path := self._scratch / "probe.onnx").write_bytes(onnx.parser.parse_model(probe).SerializeToString())
        with contextlib.suppress(RunFailure):
            return bool(outputs_of(runner.unoptimized().run(path, [{}])[0] or [False])[0])
        return False

    def _sampled(self, model: ModelUnderTest, oracle: Runner, where: str | None) -> Reference | None:
        rewritten = self._rewritten if model is self._model else ()
        try:
            sampler = Sampler(model, oracle, self.generator, self._tries_large)
            is_slow = where == evaluator.NAME
            return sampler.reference(self.given, rewritten, is_lossy=self._request.is_lossy, is_slow=is_slow)
        except RunFailure as failure:
            self.obstacles += [f"the original does not run on {where} ({failure})"] if where else []
            return None

    @property
    def _tries_large(self) -> bool:
        """Only real inputs show their own scale. A target with float32 guards its sums and angles without a run."""
        suggested, is_unguarded = self.generator.magnitudes, float16.lacks_float32(self._request.target.releases)
        return not self.given and (magnitudes.AUDIO in suggested or (is_unguarded and bool(suggested)))

    @cached_property
    def _rewritten(self) -> list[ir.Node]:
        """The nodes of either model that the other one lacks."""
        before, after = self._model.model.graph, self._result.model.graph
        return (
            []
            if before is after
            else [*changes.respelled_nodes(after, before), *changes.respelled_nodes(before, after)]
        )

    def _flaw_of(self, runner: Runner) -> str | None:
        """A known fault by which this runtime may compute the original wrongly."""
        for problem in sorted(self._request.problems_before, key=lambda problem: problem.message):
            is_wrong = problem.effect == Effect.WRONG and problem.kind in _WRONG_UNOPTIMIZED
            if is_wrong and runner.release in problem.releases and self._model is self._original:
                return f"{runner} gets it wrong ({problem.message})"
        return None
