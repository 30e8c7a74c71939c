"""Tries the result on one release: its numbers on the CPU, and its placement and numbers on CUDA."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from onnxfix import kinds
from onnxfix.findings import Occurrence
from onnxfix.runtime import RunFailure, Runner, outputs_of
from onnxfix.targets import EVERYWHERE, Effect, Problem, Runtime, Target
from onnxfix.verification import optimizers
from onnxfix.verification.compare import difference
from onnxfix.verification.judge import Judge, Judgement
from onnxfix.verification.machines import Machine
from onnxfix.verification.subject import Subject
from onnxfix.verification.verdict import Claim, ClaimKind, CudaProfile

NULL_DEVICE = "null device"
_OTHER_KERNELS = 20  # fused, older and GPU kernels round differently from the reference's
_UNFORESEEN = "only the run in the real release showed this"


@dataclass
class Trials:
    original: Subject
    result: Subject
    judge: Judge | None  # None without a reference
    target: Target
    foreseen: Callable[[Runtime], Effect]  # the worst that is known of the result already
    claims: list[Claim] = field(default_factory=list)
    surprises: list[Occurrence] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    mismatch: Judgement | None = None
    is_undecided: bool = False  # outputs differed in a way that a right result's could
    cuda: tuple[CudaProfile | None, CudaProfile | None] = (None, None)

    def on_cpu(self, machine: Machine) -> None:
        """Optimizations off decide whether the rewrites are right; on, whether the deployed session is."""
        if self.judge is None:
            if failure := self._load_failure(machine):
                message = f"ORT {machine.version} refuses to load the model"
                self._surprise(machine.runtime("cpu"), Effect.FAILS, message, failure)
            else:
                self.notes.append(f"The result loads on the CPU (ORT {machine.version}).")
            return
        if self.result.path != self.result.file and (failure := self._load_failure(machine)):
            self._record("matched-cpu", machine, failure)
            return
        slack = 1 if machine.runner is self.judge.reference.runner else _OTHER_KERNELS
        plain = self._run(machine.runner, "cpu", "none", slack)
        optimized = plain if _differs(plain) else self._run(machine.runner, "cpu", "all", _OTHER_KERNELS)
        if _matches(plain) and _is_broken(optimized):
            self._blame_optimizer(machine, "cpu", optimized)
        self._record("matched-cpu", machine, optimized if isinstance(plain, RunFailure) else plain)

    def on_gpu(self, machine: Machine, gpu: str) -> None:
        after = self.place(machine, gpu)
        if after is None or self.judge is None:
            return
        if self.result.is_random:
            text = "not compared on CUDA: its random operators draw other numbers there"
            self.claims.append(Claim("matched-cuda", machine.version, None, text, gpu))
        else:
            outcome = self._run(machine.runner, "cuda", "all", _OTHER_KERNELS)
            if _is_broken(outcome) and _matches(plain := self._run(machine.runner, "cuda", "none", _OTHER_KERNELS)):
                self._blame_optimizer(machine, "cuda", outcome)
                outcome = plain
            self._record("matched-cuda", machine, outcome, gpu)
            self._compare_on_gpu(machine)
        self.cuda = self._timed(machine, self.original, self.cuda[0]), self._timed(machine, self.result, after)

    def place(self, machine: Machine, device: str) -> CudaProfile | None:
        """Create real CUDA sessions for both models, and see where their nodes go."""
        where = f"ORT {machine.version}, {device}" + (", nothing computed" if device == NULL_DEVICE else "")
        before = None
        with contextlib.suppress(RunFailure):
            before = _profile(machine, self.original)
        try:
            after = _profile(machine, self.result)
        except RunFailure as failure:
            text = f"does not load on CUDA ({where}): {failure}"
            self.claims.append(Claim("placed-cuda", machine.version, False, text, device))
            self._surprise(machine.runtime("cuda"), Effect.FAILS, "the model does not load on CUDA", failure)
            return None
        self.cuda = before, after
        stranded = ", ".join(f"{count} {op}" for op, count in after.stranded.items())
        text = f"leaves {stranded} on the CPU ({where})" if stranded else f"placed on CUDA ({where})"
        self.claims.append(Claim("placed-cuda", machine.version, not stranded, text, device))
        if stranded:
            self._surprise(machine.runtime("cuda"), Effect.STRANDED, f"CUDA leaves {stranded} on the CPU")
        return after

    def _run(self, runner: Runner, provider: str, level: str, slack: float) -> Judgement | RunFailure:
        assert self.judge
        try:
            return self.judge.run(runner, provider, level, slack)
        except RunFailure as failure:
            return failure

    def _record(
        self, kind: ClaimKind, machine: Machine, outcome: Judgement | RunFailure, gpu: str | None = None
    ) -> None:
        provider, place = ("cuda", "CUDA") if gpu else ("cpu", "the CPU")
        where = ", ".join(filter(None, [f"ORT {machine.version}", gpu]))
        if isinstance(outcome, Judgement) and outcome.matches:
            error = outcome.error if outcome.error <= (outcome.tolerance or math.inf) else None
            remarks = filter(None, [where, None if error is None else f"max error {error:.0e}".replace("0e+00", "0")])
            text = f"outputs match on {place} ({', '.join(remarks)}{'; ' * bool(outcome.detail)}{outcome.detail})"
            self.claims.append(Claim(kind, machine.version, True, text, gpu, error, outcome.tolerance))
            return
        if isinstance(outcome, Judgement) and outcome.doubt:
            text = f"not comparable on {place} ({where}): {outcome.doubt}"
            self.claims.append(Claim(kind, machine.version, None, text, gpu))
            self.is_undecided = True
            return
        cause = outcome.detail if isinstance(outcome, Judgement) else str(outcome)
        # A fault that the report already lists is no news, unless the original ran where the result does not.
        is_reference = self.judge is not None and machine.runner is self.judge.reference.runner and not gpu
        runtime = machine.runtime(provider)
        excused = not is_reference or (isinstance(outcome, RunFailure) and runtime not in self.target.runtimes)
        if excused and self.foreseen(runtime) >= Effect.WRONG:
            self.claims.append(Claim(kind, machine.version, None, f"not comparable on {place} ({where}): {cause}", gpu))
        elif isinstance(outcome, Judgement):
            error = outcome.error if math.isfinite(outcome.error) else None
            text = f"outputs differ on {place} ({where}): {cause}"
            self.claims.append(Claim(kind, machine.version, False, text, gpu, error, outcome.tolerance))
            self.mismatch = self.mismatch or outcome
        else:
            self.claims.append(Claim(kind, machine.version, False, f"does not run on {place} ({where}): {cause}", gpu))
            if is_reference:
                self.mismatch = self.mismatch or Judgement(False, math.inf, None, cause, ran=False)
            else:
                self._surprise(runtime, Effect.FAILS, f"the model does not run on {place}", outcome)

    def _load_failure(self, machine: Machine) -> RunFailure | None:
        """Why the file itself does not load on the CPU, unless only the optimizer is at fault."""

        def failure(level: str) -> RunFailure | None:
            try:
                machine.runner.place(self.result.file, "cpu", level=level)
            except RunFailure as error:
                return error
            return None

        if (optimized := failure("all")) and failure("none") is None:
            self._blame_optimizer(machine, "cpu", optimized)
            return None
        return optimized

    def _blame_optimizer(self, machine: Machine, provider: str, outcome: Judgement | RunFailure) -> None:
        def works(level: str, disabled: list[str]) -> bool:
            try:
                if self.judge is None:
                    return machine.runner.run(self.result.file, [], provider, level=level, disabled=disabled) == []
                return self.judge.run(machine.runner, provider, level, _OTHER_KERNELS, disabled=disabled).matches
            except RunFailure:
                return False

        message = f"ORT {machine.version}'s optimizer breaks the model, which works with optimizations off"
        effect, error = (
            (Effect.WRONG, outcome.detail) if isinstance(outcome, Judgement) else (Effect.FAILS, str(outcome))
        )
        problem = Problem(
            "optimizer-bug", message, effect, frozenset([machine.runtime(provider)]), error, is_observed=True
        )
        advice = optimizers.way_around(works)
        if self.target.minds(problem):
            self.surprises.append(Occurrence(problem, "", reason=f"onnxfix knows no respelling; {advice}"))
        else:
            self.notes.append(f"{message} ({error}). On that release, {advice}.")

    def _surprise(self, runtime: Runtime, effect: Effect, message: str, failure: RunFailure | None = None) -> None:
        is_target = runtime in self.target.runtimes
        # Where the CPU of another release fails with no kernel missing, the model itself is at fault.
        if (is_target or runtime.provider == "cpu") and self.foreseen(runtime) < effect:
            kind = kinds.recognise(str(failure)) if failure else "no-cuda-kernel"
            affected = frozenset([runtime]) if is_target else EVERYWHERE
            problem = Problem(kind or "quirk", message, effect, affected, str(failure or ""), is_observed=True)
            self.surprises.append(Occurrence(problem, "", reason=_UNFORESEEN))

    def _compare_on_gpu(self, machine: Machine) -> None:
        """Where the original loads on CUDA too, say how far the two are apart there."""
        assert self.judge
        feeds = self.judge.reference.feeds
        with contextlib.suppress(RunFailure):
            before, after = (machine.runner.run(s.path, feeds, "cuda") for s in (self.original, self.result))
            gap = max(difference(outputs_of(b), outputs_of(a)).error for a, b in zip(before, after, strict=True))
            self.notes.append(f"On CUDA, the result is within {gap:.0e} of the original on CUDA.")

    def _timed(self, machine: Machine, subject: Subject, profile: CudaProfile | None) -> CudaProfile | None:
        assert self.judge
        with contextlib.suppress(RunFailure):
            if profile:
                seconds = machine.runner.latency(subject.file, self.judge.reference.feeds[0], "cuda")
                return replace(profile, latency_ms=1000 * seconds)
        return profile


def _profile(machine: Machine, subject: Subject) -> CudaProfile:
    placement = machine.runner.place(subject.file, "cuda")
    return CudaProfile(placement.stranded, placement.copies)


def _matches(outcome: Judgement | RunFailure) -> bool:
    return isinstance(outcome, Judgement) and outcome.matches


def _is_broken(outcome: Judgement | RunFailure) -> bool:
    """Beyond doubt, and not just by a tolerance of the user's that is tighter than onnxfix's own."""
    if isinstance(outcome, RunFailure):
        return True
    return not (outcome.matches or outcome.doubt) and outcome.error > (outcome.tolerance or 0)


def _differs(outcome: Judgement | RunFailure) -> bool:
    return isinstance(outcome, Judgement) and not outcome.matches
