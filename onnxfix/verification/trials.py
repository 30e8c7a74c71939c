"""Tries the result in one venue after another, and keeps what each showed."""

import contextlib
import math
from dataclasses import dataclass, field, replace

from onnxfix.graph import op_name
from onnxfix.runtime import Placement, RunFailure, outputs_of
from onnxfix.runtime.rigs import Rig
from onnxfix.targets import Effect, Runtime, Target
from onnxfix.verification import changes
from onnxfix.verification.faults import Location, Locator, located
from onnxfix.verification.judge import Judge, Judgement
from onnxfix.verification.rigging import Absence, Venue
from onnxfix.verification.subject import Subject
from onnxfix.verification.verdict import Claim, CudaProfile

_SUCCESS = {"dry-run": "passes a dry run on", "built": "builds an engine for"}
_UNTRIED = {"matched": "run on", "placed": "placed on", "built": "built for"}
_FAILURE = {"matched": "does not run on", "dry-run": "fails a dry run on", "built": "builds no engine for"}


@dataclass
class Fault:
    """What a venue showed, and the tables did not foresee."""

    venue: Venue
    effect: Effect
    error: str
    location: Location
    is_at_load: bool = False
    is_ours: bool = False  # wrong numbers that the original does not give there


@dataclass
class Trials:
    original: Subject
    judge: Judge
    target: Target
    foreseen: dict[Runtime, Effect]  # the worst that the tables know of the result
    claims: list[Claim] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    passed: list[Venue] = field(default_factory=list)
    visited: list[Venue] = field(default_factory=list)
    tried: list[Venue] = field(default_factory=list)  # the model got inputs there, for better or worse
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # outputs differed in a way that a right result's could
    rewrites_match: bool = False
    mismatch: Judgement | None = None  # a rewrite is wrong
    profiles: dict[str, tuple[CudaProfile | None, CudaProfile]] = field(default_factory=dict)  # before and after

    @property
    def result(self) -> Subject:
        return self.judge.result

    def at_home(self, venue: Venue) -> None:
        """With the reference's kernels and no optimizer, only the rewrites can make a difference."""
        plain = self._unless_unloadable(venue.rig, "none") or self.judge.run(venue.rig, "none")
        self.visited.append(venue)
        self.rewrites_match = plain.matches
        if plain.matches and (optimized := self.judge.run(venue.rig, "all")).is_broken:
            self._investigate(venue, optimized)
        elif plain.matches or plain.doubt:
            self._succeeded(venue, plain)
        elif (
            not plain.ran
            and self.foreseen.get(venue.runtime) == Effect.FAILS
            and venue.runtime not in self.target.runtimes
        ):
            self._claim(venue, None, f"not comparable on {venue.provider.title} ({venue.rig}): {plain.detail}")
        else:
            self._failed(venue, plain)
            self.mismatch = plain

    def in_venue(self, venue: Venue) -> None:
        rig = venue.rig
        self.visited.append(venue)
        if venue.provider.fallback and not self._place(venue):
            return
        if rig.computes and rig.device and self.result.is_random:
            self._claim(venue, None, f"not compared on {venue.provider.title}: it draws other random numbers there")
        else:
            seen = self._unless_unloadable(rig, "all") or self.judge.run(rig, "all")
            if seen.is_blind and rig.has_optimizer:
                self._beyond_read_backs(venue)
            elif seen.matches or seen.doubt:
                self._succeeded(venue, seen)
            else:
                self._investigate(venue, seen)
        if (profiles := self.profiles.get(venue.provider.kernels)) and rig.timer and self.judge.reference.feeds:
            before, after = profiles
            self.profiles[venue.provider.kernels] = (
                before and self._timed(rig, self.original, before),
                self._timed(rig, self.result, after),
            )

    def absent(self, absence: Absence, at_hand: str) -> None:
        provider, version, reason = absence
        verb = "placed" if version and provider.fallback else provider.verb
        where = f"{provider.title} (ORT {version})" if version and provider.is_in_ort else provider.title
        text = f"not {_UNTRIED[verb]} {where}: {reason}"
        self.claims.append(Claim(f"{verb}-{provider.kernels}", version or at_hand, None, text, provider=provider.name))

    def _unless_unloadable(self, rig: Rig, level: str) -> Judgement | None:
        """Where a copy gives the numbers, the file itself still has to load."""
        if self.result.path != self.result.file and rig.device is None and rig.computes:
            try:
                rig.attempt(self.result.file, [], level)
            except RunFailure as failure:
                return Judgement(False, math.inf, detail=str(failure), ran=False)
        return None

    def _place(self, venue: Venue) -> bool:
        """Create real sessions for both models, and see where their nodes go. False if the result does not load."""
        rig, title = venue.rig, venue.provider.title
        where = str(rig) + ("" if rig.computes else ", nothing computed")
        try:
            placement = rig.place(self.result.named)
        except RunFailure as failure:
            self._claim(venue, False, f"does not load on {title} ({where}): {failure}", "placed")
            self._find(venue, Judgement(False, math.inf, detail=str(failure), ran=False))
            return False
        before, after = None, self._profile(venue, self.result, placement)
        with contextlib.suppress(RunFailure):
            is_same = self.original is self.result
            before = after if is_same else self._profile(venue, self.original, rig.place(self.original.named))
        self.profiles[venue.provider.kernels] = before, after
        stranded = ", ".join(f"{count} {op}" for op, count in after.stranded.items())
        text = f"leaves {stranded} on the CPU ({where})" if stranded else f"placed on {title} ({where})"
        self._claim(venue, not stranded, text, "placed")
        if stranded and not self.foreseen.get(venue.runtime):
            location = located(list(venue.provider.stranded(placement, self.result.model)), self.result.model)
            self.faults.append(Fault(venue, Effect.STRANDED, f"leaves {stranded} on the CPU", location))
        return True

    def _profile(self, venue: Venue, subject: Subject, placement: Placement) -> CudaProfile:
        stranded = Placement(tuple(venue.provider.stranded(placement, subject.model))).stranded
        return CudaProfile(stranded, placement.copies)

    def _beyond_read_backs(self, venue: Venue) -> None:
        seen, location, untried = Locator(self.judge, venue.rig, self.judge.reference.oracle, 0).beyond_read_backs()
        if seen.matches and untried >= len(self.result.model.graph):
            self._claim(
                venue, None, f"no dry run on {venue.provider.title} ({venue.rig}): it reads back from the device"
            )
        elif seen.matches:
            left = f", but for {untried} of {len(self.result.model.graph)} nodes" if untried else ""
            self._succeeded(venue, replace(seen, detail=f"in pieces between its read-backs{left}"))
        else:
            self._failed(venue, seen)
            if self.foreseen.get(venue.runtime, Effect.HINT) < Effect.WRONG:
                self.faults.append(Fault(venue, Effect.FAILS, seen.detail, location))

    def _investigate(self, venue: Venue, seen: Judgement) -> None:
        title, rig = venue.provider.title, venue.rig
        if self.foreseen.get(venue.runtime, Effect.HINT) >= Effect.WRONG:
            self._claim(venue, None, f"not comparable on {title} ({rig}): {seen.detail}")
        elif not seen.is_broken:  # only by the user's own tolerance
            self._failed(venue, seen)
            self.mismatch = seen
        elif amplifier := self._find(venue, seen).amplifier:
            doubt = f"{seen.detail}, since {op_name(amplifier)} {amplifier.name} amplifies rounding errors"
            shared = "; the original differs there too" if self._original_differs(rig) else ""
            self._succeeded(venue, replace(seen, doubt=doubt + shared))
        else:
            self._failed(venue, seen)

    def _find(self, venue: Venue, seen: Judgement) -> Location:
        if self.foreseen.get(venue.runtime, Effect.HINT) >= Effect.WRONG:
            return Location()
        location = Locator(self.judge, venue.rig, self.judge.reference.oracle, seen.feed).locate(seen)
        if location.amplifier is None:
            fault = Fault(venue, Effect.WRONG if seen.ran else Effect.FAILS, seen.detail, location, seen.feed is None)
            fault.is_ours = seen.ran and not location.way_around and self._is_our_doing(venue.rig, location)
            self.faults.append(fault)
        return location

    def _is_our_doing(self, rig: Rig, location: Location) -> bool:
        if self.original is self.result or not rig.computes:
            return False
        if (differs := self._original_differs(rig)) is not None:
            return not differs
        written = changes.respelled_nodes(self.result.model.graph, self.original.model.graph)
        return not location.suspects or location.suspects[0][0] in written

    def _original_differs(self, rig: Rig) -> bool | None:
        """None if it does not run there."""
        with contextlib.suppress(RunFailure):
            runs = rig.attempt(self.original.path, self.judge.reference.usual, "all")
            return not self.judge.agrees_with(list(map(outputs_of, runs)))
        return None

    def _succeeded(self, venue: Venue, seen: Judgement) -> None:
        title, rig, reference = venue.provider.title, venue.rig, self.judge.reference
        remark = f"; {seen.detail}" if seen.detail else ""
        if seen.doubt:
            self._claim(venue, None, f"not comparable on {title} ({rig}): {seen.doubt}")
            self.doubts.append(seen.doubt)
            return
        self.passed.append(venue)
        self.tried += [venue] if reference.feeds or not rig.has_optimizer else []
        if not reference.feeds and rig.has_optimizer:
            self._claim(venue, None, f"loads on {title} ({rig})")
        elif not rig.computes:
            self._claim(venue, True, f"{_SUCCESS[rig.verb]} {title} ({rig}{remark})")
        elif not reference.outputs or (reference.subject is self.result is not self.original):
            self._claim(venue, None, f"runs on {title} ({rig})")
        else:
            error = seen.error if seen.error <= (seen.tolerance or math.inf) else None
            size = "" if error is None else f", max error {error:.0e}".replace("0e+00", "0")
            self._claim(
                venue,
                True,
                f"outputs match on {title} ({rig}{size}{remark})",
                seen=replace(seen, error=math.inf if error is None else error),
            )

    def _failed(self, venue: Venue, seen: Judgement) -> None:
        self.tried.append(venue)
        what = "outputs differ on" if seen.ran else _FAILURE[venue.rig.verb]
        self._claim(venue, False, f"{what} {venue.provider.title} ({venue.rig}): {seen.detail}", seen=seen)

    def _claim(
        self, venue: Venue, holds: bool | None, text: str, verb: str = "", seen: Judgement | None = None
    ) -> None:
        kind = f"{verb or venue.rig.verb}-{venue.provider.kernels}"
        error, tolerance = (seen.error if math.isfinite(seen.error) else None, seen.tolerance) if seen else (None, None)
        rig = venue.rig
        self.claims.append(Claim(kind, rig.version, holds, text, rig.device, error, tolerance, venue.provider.name))

    def _timed(self, rig: Rig, subject: Subject, profile: CudaProfile) -> CudaProfile:
        with contextlib.suppress(RunFailure):
            if seconds := rig.latency(subject.path, self.judge.reference.feeds[0]):
                return replace(profile, latency_ms=1000 * seconds)
        return profile
