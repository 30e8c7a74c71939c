"""One verification from start to end: choose a reference, try each runner, and collect the evidence."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from onnxfix.errors import DamagedFunction, OnnxfixError
from onnxfix.graph import all_nodes, op_name
from onnxfix.legality import RUNTIMES, Effect, Problem
from onnxfix.legality.float16 import WideTensor, lacks_float32
from onnxfix.legality.kinds import UNSUPPORTED
from onnxfix.legality.problems import worst_effects
from onnxfix.runtimes import RunFailure
from onnxfix.runtimes.pool import Pool
from onnxfix.verification import observations, second_opinion, static_checks, verdict
from onnxfix.verification.claims import Divergence, Verification
from onnxfix.verification.compare.comparer import Comparer
from onnxfix.verification.float16 import trial as float16_trial
from onnxfix.verification.inputs.generator import NoInputs
from onnxfix.verification.lineup import Absence, Lineup
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.reference.choice import References
from onnxfix.verification.reference.outputs import Reference
from onnxfix.verification.request import Evidence, Observation, Request, Unexplained
from onnxfix.verification.trials import Trials

_NO_REFERENCE = "Pass --reference MODEL, or --inputs with the expected outputs"
_WRONG_EXPECTATIONS = "check that they belong to this model and these inputs, or allow more with --atol and --rtol"


def verify(request: Request, pool: Pool) -> Evidence:
    with tempfile.TemporaryDirectory(prefix="onnxfix-") as folder:
        scratch = Path(folder)
        original = ModelUnderTest(request.original, scratch)
        result = original if request.result is request.original else ModelUnderTest(request.result, scratch)
        models = [original, result]
        if pool.options.reference is not None:
            models.append(ModelUnderTest(request.read_reference(pool.options.reference), scratch))
        try:
            if broken := static_checks.interface_change(original, result):
                return Evidence(Verification("failed", f"the interface differs: {broken}"))
            if len(models[-1].model.graph.outputs) != len(result.model.graph.outputs):
                raise OnnxfixError("the --reference model has another number of outputs")
            custom = request.target.custom_ops.intersection(map(op_name, all_nodes(result.model.graph)))
            if custom and not request.target.needs_a_trial:
                return _unverified(f"only your own library can run {min(custom)}")
            return _Verifier(request, pool, models, scratch).run()
        except DamagedFunction as damage:
            return _unverified(str(damage))


def _unverified(why: str) -> Evidence:
    return Evidence(Verification("unverified", f"unverified: {why}"))


class _Verifier:
    def __init__(self, request: Request, pool: Pool, models: list[ModelUnderTest], scratch: Path) -> None:
        self.request, self.pool, self.options, self.target = request, pool, pool.options, request.target
        self.original, self.result = models[:2]
        self.lineup = Lineup(request.target, pool, self.result)
        self.references = References(request, pool, self.lineup, models, scratch)

    def run(self) -> Evidence:
        self.options.progress("Running the original")
        if self.lineup.named and not self.references.expected:
            second_opinion.warm_up(self.result, self.pool)
        trials, lack = self._settle_reference()
        if not self._awaits_probes(trials) and (wide := self._try_float16(trials)):
            return Evidence(Verification("unverified", ""), wide_tensors=wide)
        for runner in self.lineup.runners:
            if trials.mismatch is None and runner not in trials.visited:
                trials.run_in(runner)
        for absence in self._absences(trials) if trials.mismatch is None else ():
            trials.absent(absence)
        return self._evidence(trials, lack)

    def _awaits_probes(self, trials: Trials) -> bool:
        """Whether a provider declines some nodes. The model then changes, so a float16 search would be in vain."""
        providers = [one for one in self.lineup.runners if one.release in trials.unasked and one.runtime.has_fallback]
        for runner in providers if trials.mismatch is None else ():
            trials.run_in(runner)
        return any(fault.runner in providers and fault.effect != Effect.WRONG for fault in trials.faults)

    def _try_float16(self, trials: Trials) -> tuple[WideTensor, ...]:
        """Returns the tensors that another repair should keep in float32, if one is worth making."""
        request, reference, plans = self.request, trials.reference, self.target.wide_tensors
        releases = float16_trial.affected_releases(request)
        runner = next(filter(None, [reference.runner, *self.lineup.installed_references]), None)
        refusals = (one for one in request.problems_after if one.kind == UNSUPPORTED and one.effect == Effect.FAILS)
        is_futile = lacks_float32(releases) and any(releases <= one.releases for one in refusals)
        if not (releases and runner and reference.ordinary) or is_futile:
            return ()
        trial = float16_trial.Trial(request, reference, runner, self.lineup.runners)
        if request.is_repair and request.converts_to_float16 and not plans:
            self.options.progress("Measuring the original for float16")
            if wide := trial.plan_conversion(self.original):
                return wide
        outcome = None if trials.mismatch else trial.judge(self.result, self.options.progress)
        if outcome is None:
            return ()
        trials.claims.append(outcome.claim)
        trials.ranges = outcome.ranges
        if outcome.observation:
            trials.observations.append(outcome.observation)
            trials.predicted |= {one: max(Effect.WRONG, trials.predicted.get(one, Effect.HINT)) for one in releases}
        known = {tensor[:2] for plan in plans for tensor in plan}
        curable = (tensor for tensor in outcome.wide_tensors if tensor.scale or not lacks_float32(releases))
        is_news = any(tensor[:2] not in known for tensor in curable)
        return outcome.wide_tensors if request.is_repair and is_news and len(plans) < float16_trial.MOST_PLANS else ()

    def _settle_reference(self) -> tuple[Trials, str | None]:
        """Try the result against each candidate until one can be trusted. Also says why there is none, if so."""
        doubts = []
        try:
            for reference in self.references.candidates():
                trials = self._tried(reference)
                is_refuted = trials.mismatch or any(
                    fault.effect == Effect.WRONG and not fault.location.workaround for fault in trials.faults
                )
                if not (reference.doubt and is_refuted) or self._is_beyond_doubt(trials):
                    return (is_refuted and self._retry_with_evaluator(trials)) or trials, None
                doubts.append(reference.doubt)
            reference = self.references.last_resort()
            absent = (absence.reason for absence in self.lineup.absences if absence.runtime.is_reference)
            reasons = [*doubts[-1:], *self.references.obstacles]
            lack = f"{reasons[0]}. {_NO_REFERENCE}" if reasons and self.lineup.installed_references else next(absent)
        except NoInputs as obstacle:
            reference, lack = Reference(), f"{obstacle}. Pass --inputs"
        return self._tried(reference), lack

    def _tried(self, reference: Reference) -> Trials:
        """Check the rewrites, and run the result on the kernels that are most like the reference's."""
        comparer = Comparer(reference, self.original, self.result, self.options, self.request.is_lossy)
        predicted = worst_effects(self.request.problems_after)
        generator, deadline = self.references.generator, self.request.deadline
        trials = Trials(self.original, comparer, self.target, predicted, generator, deadline, self.options.progress)
        if self.request.may_probe:
            probed = frozenset(runner.release for runner in self.lineup.runners if runner.runtime.is_probed)
            trials.unasked = probed - {knowledge.release for knowledge in self.target.knowledge if knowledge.is_live}
        cpus = [*filter(None, [reference.runner]), *self.lineup.installed_references]
        if reference.runner or (reference.oracle and not cpus):
            self.options.progress("Comparing the result with the original")
            trials.check_rewrites()
        for runner in dict.fromkeys(cpus[:2]):
            if trials.mismatch is None:
                trials.run_in(runner)
        return trials

    def _retry_with_evaluator(self, trials: Trials) -> Trials | None:
        """Retry against ONNX's evaluator, which replaces the reference if it agrees with the result instead."""
        mismatch, reference = trials.mismatch, trials.reference
        is_plain = mismatch and mismatch.ran and mismatch.is_broken
        rival = self.references.by_the_standard(reference) if is_plain else None
        if rival is None or rival.oracle is None or trials.comparer.agrees_with(rival.outputs, rival.oracle):
            return None
        again = self._tried(rival)
        again.notes.append(f"{reference.runner} computes something else for the original.")
        return None if again.mismatch or again.faults or not again.was_compared else again

    def _is_beyond_doubt(self, trials: Trials) -> bool:
        """Whether the mismatch is real: the reference release's known faults do not explain it."""
        reference, mismatch = trials.reference, trials.mismatch
        if reference.runner is None or reference.oracle is None or mismatch is None:
            return False
        if not mismatch.ran:
            return True
        if (faulty := self.references.miscomputed_tensors(reference.runner)) is not None:
            with contextlib.suppress(RunFailure):
                culprits = trials.comparer.culprits(reference.oracle, [mismatch.feed or 0])
                if culprit := next((culprit for culprit in culprits if culprit.tensor not in faulty), None):
                    trials.mismatch = replace(mismatch, culprit=culprit)
                    return True
        return False

    def _absences(self, trials: Trials) -> Iterator[Absence]:
        """What was asked for and could not be tried, and why each device did not compute."""
        absences, runners = self.lineup.absences, [*self.lineup.runners, *trials.visited]
        yield from (absence for absence in absences if absence.version)
        for runtime in RUNTIMES.values():
            own = [runner for runner in runners if runner.runtime is runtime]
            reasons = [runner.why_not_run for runner in own if runner.why_not_run]
            reasons += [absence.reason for absence in absences if absence.runtime is runtime and not absence.version]
            if reasons and all(runner.why_not_run for runner in own):
                yield Absence(runtime, None, reasons[0])

    def _observations(self, trials: Trials, lack: str | None) -> tuple[list[Observation], bool]:
        """What keeps the target from being met, and whether a rewrite is to blame for it."""
        found, is_ours = list(trials.observations), False
        for fault in trials.faults:
            seen = observations.observation_of(fault, trials)
            if seen.problem.releases:
                found.append(seen)
                is_ours |= fault.is_ours
            else:
                advice = f" On that release, {seen.workaround}." if seen.workaround else ""
                trials.notes.append(f"Outside the target, {seen.problem.message}.{advice}")
        for runner in trials.passed:
            if not runner.runtime.basis and runner not in trials.tried:
                problem = Problem("quirk", f"the model was not tried in {runner}", releases=frozenset([runner.release]))
                found.append(Observation(problem, advice=lack))
        references = self.references
        found += static_checks.quirks_at_given_sizes(self.request, self.result, references.given, trials.tried)
        if self._misses_expected(trials):
            problem = Problem("quirk", verdict.MISSES_EXPECTED, Effect.WRONG, self.target.releases, is_observed=True)
            found.append(Observation(problem, advice=_WRONG_EXPECTATIONS))
        elif not (found or lack or trials.mismatch or references.expected) and self.lineup.named:
            self.options.progress("Asking another implementation for a second opinion")
            disputes = second_opinion.disputes(trials, references, self.request.in_standard_operators)
            found += [dispute for dispute in disputes if dispute.problem.releases]
        return [*found, *static_checks.checker_objections(self.request, self.result)], is_ours

    def _misses_expected(self, trials: Trials) -> bool:
        is_comparable = self.references.expected and trials.reference.model and not trials.mismatch
        return bool(is_comparable and self.references.misses_expected(trials.reference))

    def _evidence(self, trials: Trials, lack: str | None) -> Evidence:
        reference = trials.reference
        found, is_ours = self._observations(trials, lack)
        if reference.stand_in:
            trials.notes.append(f"Compared with {reference.stand_in}, not with the original in ONNX Runtime.")
        if reference.left_out:
            trials.notes.append(
                f"To bound time and memory, {reference.left_out} of the usual generated inputs were left out."
            )
        has_failed = bool(trials.mismatch or is_ours)
        outcome, preface = verdict.reach(
            trials, lack, has_failed=has_failed, misses_expected=self._misses_expected(trials)
        )
        summary = "; ".join(dict.fromkeys(filter(None, [preface, *(claim.text for claim in trials.claims)])))
        divergence, reproducer = None, {}
        if trials.mismatch and (culprit := trials.mismatch.culprit):
            divergence = Divergence(culprit.tensor, self.request.authors.get(culprit.tensor), culprit.detail)
            reproducer = trials.comparer.rewrites.reproducer(culprit) if self.options.save_repro else {}
        elif self.options.save_repro:
            makers = filter(None, (fault.location.reproducer for fault in trials.faults))
            reproducer = next((make() for make in makers), {})
        named = (one for one in self.lineup.absences if (one.runtime, one.version) in self.lineup.named)
        verification = Verification(
            outcome,
            summary,
            tuple(trials.claims),
            divergence,
            tuple(trials.devices.values()),
            tuple(trials.notes),
            observations.worth(trials),
            tuple(f"{absence.runtime.name}@{absence.version}" for absence in named),
            trials.ranges,
            reference.given,
        )
        failed_in = frozenset(runner.release for runner in trials.failed)
        evidence = Evidence(verification, found, failed_in, trials.was_compared, reproducer)
        probed = [runner for runner in trials.tried if runner.runtime.is_probed]
        unmet = {runner.release: seen for runner, seen in trials.unmet.items() if runner.runtime.is_probed}
        return replace(
            evidence,
            upholds_original=self._upholds_original(trials),
            to_probe=list(self._unexplained(trials)),
            met=frozenset(runner.release for runner in probed).difference(unmet),
            unmet=unmet,
        )

    def _unexplained(self, trials: Trials) -> Iterator[Unexplained]:
        reference = trials.reference
        oracle = next(filter(None, [reference.runner, *self.lineup.installed_references]), None)
        for runner, seen in trials.unmet.items():
            if runner.release in trials.unasked:
                yield Unexplained(runner, [*reference.feeds, {}][seen.feed or 0], oracle and oracle.unoptimized())

    def _upholds_original(self, trials: Trials) -> bool:
        """If another form of a disputed node changes nothing in the disputed release, that release was right."""
        if trials.reference.runner and trials.reference.doubt:
            return True
        disputed = {release for seen in self.target.observed for release in seen.problem.releases}
        runners = [runner for runner in trials.passed if runner.runtime.is_reference and runner.release in disputed]
        return bool(runners) and all(map(trials.original_is_right, runners))
