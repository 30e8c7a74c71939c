"""Tries the result in one runner after another, and keeps what each showed."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from onnxfix.legality import Effect, Release, Target
from onnxfix.legality.target import cpu_beside
from onnxfix.runtimes import Placement, RunFailure, Runner, outputs_of
from onnxfix.runtimes.install.tools import Deadline
from onnxfix.verification import changes, rules
from onnxfix.verification.claims import NOT_DONE, Claim, DeviceProfile, DeviceReport, TensorRange
from onnxfix.verification.compare.comparer import Comparer, Comparison
from onnxfix.verification.inputs.generator import Generator, NoInputs
from onnxfix.verification.lineup import Absence
from onnxfix.verification.locate.locator import Location, Locator, stranded_nodes
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.reference.outputs import Reference, Sampler
from onnxfix.verification.request import Observation

_SUCCESS = {"dry-run": "passes a dry run on", "built": "builds an engine for", "accepted": "is accepted by"}
_UNTRIED = {"matched": "run on", "placed": "placed on", "built": "built for"}
_FAILURE = {"matched": "does not run on", "dry-run": "fails a dry run on", "built": "builds no engine for"}
_FAILURE |= {"accepted": "is refused by"}


@dataclass
class Fault:
    """What a runner showed, and the tables did not predict."""

    runner: Runner
    effect: Effect
    error: str
    location: Location
    is_at_load: bool = False
    is_harm: bool = False  # the original is right in this runner
    is_ours: bool = False  # wrong numbers that a rewrite has caused
    is_amplified: bool = False  # no node is wrong, but the model magnifies their rounding errors
    lacks_valid_input: bool = False  # nothing has ever run the model, so the inputs may be at fault


@dataclass
class Trials:
    original: ModelUnderTest
    comparer: Comparer
    target: Target
    predicted: dict[Release, Effect]  # the worst effect that the tables predict for the result
    generator: Generator
    deadline: Deadline
    progress: Callable[[str], None]
    claims: list[Claim] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    visited: list[Runner] = field(default_factory=list)
    passed: list[Runner] = field(default_factory=list)
    failed: list[Runner] = field(default_factory=list)
    tried: list[Runner] = field(default_factory=list)  # the runners that were fed inputs, pass or fail
    notes: list[str] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    rewrites: Comparison | None = None  # the result against the original, both in the oracle
    mismatch: Comparison | None = None  # a rewrite is wrong
    devices: dict[str, DeviceReport] = field(default_factory=dict)
    observations: list[Observation] = field(default_factory=list)  # from the float16 emulation
    ranges: tuple[TensorRange, ...] = ()
    unasked: frozenset[Release] = frozenset()  # the probes of these will find the faults, so none is located here
    unmet: dict[Runner, Comparison] = field(default_factory=dict)

    @property
    def result(self) -> ModelUnderTest:
        return self.comparer.result

    @property
    def reference(self) -> Reference:
        return self.comparer.reference

    @property
    def was_compared(self) -> bool:
        """Whether the result's outputs have matched those of something other than itself."""
        is_own = self.reference.model is self.result is not self.original
        matched = (self.rewrites and self.rewrites.matches) or any(runner.computes for runner in self.passed)
        return bool(matched and self.reference.outputs and not is_own)

    def has_time_for(self, step: str) -> bool:
        """The runs that decide the verdict are always made. Other steps are left out at the time limit."""
        if not self.deadline.left:
            self.notes.append(f"The time limit of {self.deadline.seconds:g} s left out {step}.")
        return bool(self.deadline.left)

    def check_rewrites(self) -> None:
        oracle, seen = self.reference.oracle, self.comparer.in_oracle
        assert oracle
        if seen.matches:
            self.rewrites = seen
            self.blind_spots += filter(None, [seen.blind_spot])
        elif seen.ran or (self.reference.runner and self.predicted.get(oracle.release) != Effect.FAILS):
            self._failed(oracle, seen)
            self.mismatch = seen

    def run_in(self, runner: Runner) -> None:
        self.progress(f"Trying the result on {runner.runtime.title} ({runner})")
        self.visited.append(runner)
        if (placement := self._place(runner) if runner.runtime.has_fallback else Placement()) is None:
            return
        is_unmet = runner.release in self.unasked or self._is_predicted(runner)
        is_spoiled = self.observations and runner.rounds_float32 and runner.release not in self.unasked
        if runner.runtime.is_probed and is_unmet and (placement.stranded or is_spoiled):  # a run can take minutes
            self.tried.append(runner)
            self.failed.append(runner)
            return
        seen = self.comparer.run(runner)
        if seen.matches and not self.reference.feeds and runner.is_fed:
            self._without_reference(runner)
        elif seen.is_incomplete and runner.verb == "dry-run":
            self._beyond_read_backs(runner, placement)
        elif runner is self.reference.runner and self.rewrites and not seen.is_broken:
            # The rewrites have already met the oracle's tighter tolerance, or the user's own.
            self._succeeded(runner, self.rewrites if self.rewrites.tolerance or not seen.matches else seen)
        elif seen.matches:
            self._succeeded(runner, seen)
        elif not seen.is_broken:
            self._failed(runner, seen)
            self.mismatch = seen
        else:
            self._failed(runner, seen)
            self._investigate(runner, seen)
        self._time(runner)

    def absent(self, absence: Absence) -> None:
        runtime, version, reason = absence
        verb = "placed" if version and runtime.places_without_device else runtime.verb
        where = f"{runtime.title} ({runtime.product} {version})" if version else runtime.title
        text = f"not {_UNTRIED[verb]} {where}: {reason}"
        version = version or next((runner.version for runner in self.visited), "")
        kind = f"{verb}-{runtime.kernels}"
        self.claims.append(Claim(kind, version, None, text, provider=runtime.name, result=f"{NOT_DONE}: {reason}"))

    def _place(self, runner: Runner) -> Placement | None:
        """Create real sessions for both models, and see where their nodes go. None if the result does not load."""
        title, where = runner.runtime.title, str(runner) + ("" if runner.computes else ", nothing computed")
        earlier = None
        # The original comes first, so that the result's session stays open. Compiling it only to count is too slow.
        if self.original is not self.result and not runner.runtime.is_probed:
            with contextlib.suppress(RunFailure):
                earlier = runner.place(self.original.named, self.original.model.graph)
        try:
            placement = runner.place(self.result.named, self.result.model.graph)
        except RunFailure as failure:
            self._claim(
                runner, False, f"does not load on {title} ({where}): {failure}", f"does not load: {failure}", "placed"
            )
            self.failed.append(runner)
            self.tried += [runner] * runner.runtime.is_probed
            self.unmet[runner] = Comparison.failure(failure)
            self._investigate(runner, self.unmet[runner])
            return None
        earlier = placement if self.original is self.result else earlier
        before = earlier and DeviceProfile(earlier.by_operator, earlier.copies)
        after = DeviceProfile(placement.by_operator, placement.copies)
        self.devices[runner.runtime.kernels] = DeviceReport(runner.runtime.kernels, before, after)
        stranded = ", ".join(f"{count} {op}" for op, count in after.stranded.items())
        text = f"leaves {stranded} on the CPU ({where})" if stranded else f"placed on {title} ({where})"
        parts = f", in {placement.partitions} partition{'s' * (placement.partitions > 1)}" * bool(placement.partitions)
        result = f"leaves {stranded} on the CPU" if stranded else "no work falls to the CPU"
        self._claim(runner, not stranded, text := text + parts, result + parts, "placed")
        if stranded:
            self.unmet[runner] = Comparison.failure(text)
        if stranded and not self.predicted.get(runner.release):
            location = stranded_nodes(placement, self.result.model.graph)
            self.faults.append(Fault(runner, Effect.STRANDED, f"leaves {stranded} on the CPU", location))
        return placement

    def _without_reference(self, runner: Runner) -> None:
        """Nothing else has run the model, so this runner has to take some generated input."""
        try:
            Sampler(self.result, runner, self.generator).first_accepted()
        except NoInputs:
            self.passed.append(runner)
            self._claim(
                runner, None, f"loads on {runner.runtime.title} ({runner})", "it loads, but had no input to run on"
            )
        except RunFailure as failure:
            self._failed(runner, Comparison.failure(failure))
            if not self._is_predicted(runner):
                self.faults.append(Fault(runner, Effect.FAILS, str(failure), Location(), lacks_valid_input=True))
        else:
            self._succeeded(runner, Comparison(True))

    def _beyond_read_backs(self, runner: Runner, placement: Placement) -> None:
        locator = Locator(self.comparer, runner, self.reference.oracle, 0)
        seen, location, untried = locator.beyond_read_backs(placement.read_backs)
        if seen.matches and untried >= len(self.result.model.graph):
            why = "it reads back from the device"
            self._claim(runner, None, f"no dry run on {runner.runtime.title} ({runner}): {why}", f"{NOT_DONE}: {why}")
        elif seen.matches:
            left = f", but for {untried} of {len(self.result.model.graph)} nodes" if untried else ""
            self._succeeded(runner, replace(seen, detail=f"in pieces between its read-backs{left}"))
        else:
            self._failed(runner, seen)
            if not self._is_predicted(runner):
                self.faults.append(Fault(runner, Effect.FAILS, seen.detail, location))

    def _is_predicted(self, runner: Runner) -> bool:
        """Whether the tables predict a failure in this release. Their finding then explains what the run showed."""
        return self.predicted.get(runner.release, Effect.HINT) >= Effect.WRONG

    def _investigate(self, runner: Runner, seen: Comparison) -> None:
        if runner.release in self.unasked or seen.is_amplified:
            effect = Effect.WRONG if seen.ran else Effect.FAILS
            self.faults.append(Fault(runner, effect, seen.detail, Location(), is_amplified=seen.is_amplified))
            return
        is_beside = runner.release in set(map(cpu_beside, self.target.releases)) - self.target.releases
        if self._is_predicted(runner) and not is_beside:
            return
        is_changed = self.original is not self.result and runner.computes
        was_right = self.original_is_right(runner) if is_changed else None
        if self._is_predicted(runner) and not was_right:
            return
        location = Location()
        if self.has_time_for(f"the search for the node that fails in {runner}"):
            self.progress(f"Looking for the node that fails on {runner.runtime.title} ({runner})")
            location = Locator(self.comparer, runner, self.reference.oracle, seen.feed).locate(seen)
        fault = Fault(runner, Effect.WRONG if seen.ran else Effect.FAILS, seen.detail, location, seen.feed is None)
        self.faults.append(fault)
        fault.is_harm = bool(was_right)
        is_trusted = self.reference.runner or not self.reference.oracle  # the evaluator has faults of its own
        if was_right is None and is_changed and is_trusted:
            written = changes.respelled_nodes(self.result.model.graph, self.original.model.graph)
            was_right = not location.suspects or location.suspects[0][0] in written
        fault.is_ours = bool(was_right and seen.ran and not location.workaround)

    def original_is_right(self, runner: Runner) -> bool | None:
        """Whether the original's outputs match the reference in this runner. None if it does not run there."""
        with contextlib.suppress(RunFailure):
            runs = rules.run_as_deployed(runner, self.original, self.reference.ordinary)
            return self.comparer.agrees_with(list(map(outputs_of, runs)), runner)
        return None

    def _succeeded(self, runner: Runner, seen: Comparison) -> None:
        title, reference = runner.runtime.title, self.reference
        remark = f"; {seen.detail}" if seen.detail else ""
        self.passed.append(runner)
        self.tried.append(runner)
        self.blind_spots += filter(None, [seen.blind_spot])
        remark += "; at float16's tolerance" * runner.rounds_float32
        remark += "; it gives no outputs, so the numbers were compared on the CPU" * (runner.verb == "accepted")
        if not runner.computes:
            self._claim(runner, True, f"{_SUCCESS[runner.verb]} {title} ({runner}{remark})", f"succeeds{remark}")
        elif not reference.outputs or reference.model is self.result is not self.original:
            self._claim(runner, None, f"runs on {title} ({runner})", "runs, with nothing to compare")
        else:
            error = seen.error if seen.error <= (seen.tolerance or math.inf) else math.inf
            size = f", max error {error:.0e}".replace("0e+00", "0") if math.isfinite(error) else ""
            text = f"outputs match on {title} ({runner}{size}{remark})"
            self._claim(runner, True, text, f"outputs match{size}{remark}", seen=replace(seen, error=error))

    def _failed(self, runner: Runner, seen: Comparison) -> None:
        self.tried.append(runner)
        self.failed.append(runner)
        self.unmet[runner] = seen
        what = "outputs differ on" if seen.ran else _FAILURE[runner.verb]
        is_aside = self._is_predicted(runner) and runner.release not in self.target.releases
        where = f"{runner}, which is not a target" if is_aside else runner
        result = f"{'outputs differ' if seen.ran else 'fails'}: {seen.detail}"
        self._claim(runner, False, f"{what} {runner.runtime.title} ({where}): {seen.detail}", result, seen=seen)

    def _claim(
        self, runner: Runner, holds: bool | None, text: str, result: str, verb: str = "", seen: Comparison | None = None
    ) -> None:
        kind = f"{verb or runner.verb}-{runner.runtime.kernels}"
        error, tolerance = (seen.error if math.isfinite(seen.error) else None, seen.tolerance) if seen else (None, None)
        claim = Claim(kind, runner.version, holds, text, runner.device, error, tolerance, runner.runtime.name, result)
        self.claims.append(claim)

    def _time(self, runner: Runner) -> None:
        def timed(model: ModelUnderTest, profile: DeviceProfile) -> DeviceProfile:
            with contextlib.suppress(RunFailure):
                if seconds := runner.latency(model.runnable, self.reference.feeds[0]):
                    return replace(profile, latency_ms=1000 * seconds)
            return profile

        if (report := self.devices.get(runner.runtime.kernels)) and self.reference.feeds:
            before = report.before and timed(self.original, report.before)
            self.devices[report.runtime] = replace(report, before=before, after=timed(self.result, report.after))
