"""One verification from start to end: find a reference, try each venue, and give a verdict."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from onnxfix import files
from onnxfix.errors import DamagedFunction, OnnxfixError
from onnxfix.graph import all_nodes, op_name, stored_tensor
from onnxfix.runtime import RunFailure
from onnxfix.runtime.machines import NO_RUNTIME, Lab
from onnxfix.runtime.rigs import Rig
from onnxfix.targets import PROVIDERS, RELEASES, STANDARD, Effect, Target, table
from onnxfix.targets.problems import worst_effects
from onnxfix.verification import changes, given_sizes, inspection, observations, rigging, witnesses
from onnxfix.verification.inputs import NoInputs
from onnxfix.verification.judge import Judge
from onnxfix.verification.narrow_types import without_bfloat16
from onnxfix.verification.pair import Evidence, Observation, Pair
from onnxfix.verification.reference import Reference
from onnxfix.verification.rigging import HOST_PROVIDER, Absence, Venue
from onnxfix.verification.sources import Sources
from onnxfix.verification.subject import Subject
from onnxfix.verification.trials import Trials
from onnxfix.verification.verdict import Divergence, Verdict, Verification

_STAND_INS = "Pass --reference MODEL, or --inputs with the expected outputs"


def verify(pair: Pair, lab: Lab) -> Evidence:
    with tempfile.TemporaryDirectory(prefix="onnxfix-") as scratch:
        try:
            verifier = _Verifier(pair, lab, Path(scratch))
            evidence = verifier.run()
            if evidence.verification.verdict == "unverified" and pair.result is not pair.original:
                evidence = _in_float32(verifier, evidence)
            is_open = STANDARD in pair.target.runtimes and verifier.foreseen.get(STANDARD) != Effect.FAILS
            if is_open and not pair.target.custom_ops and (objection := inspection.checker_objection(verifier.result)):
                return replace(evidence, observations=[*evidence.observations, Observation(objection)])
        except DamagedFunction as damage:
            return _unverified(str(damage))
    return evidence


def _in_float32(verifier: "_Verifier", evidence: Evidence) -> Evidence:
    """The CPU has few kernels for bfloat16. Whether the rewrites are right shows in float32 too."""
    before, after = (without_bfloat16(subject.fresh_model()) for subject in (verifier.original, verifier.result))
    if before is None or after is None:
        return evidence
    twins = replace(verifier.pair, original=files.read(before), result=files.read(after), problems_after=())
    twins = replace(twins, target=Target.parse(HOST_PROVIDER.name, list(verifier.target.custom_ops)))
    options = replace(verifier.options, inputs=None, prove=False, device=HOST_PROVIDER.name, save_repro=None)
    found, own = verify(twins, replace(verifier.lab, options=options)).verification, evidence.verification
    if found.verdict == "unverified":
        return evidence
    parts = [f"with float32 for bfloat16, {found.summary}", *(c.text for c in own.claims if c.holds is not None)]
    merged = replace(own, verdict=found.verdict, summary="; ".join(parts), divergence=found.divergence)
    return replace(evidence, verification=merged)


def _unverified(why: str) -> Evidence:
    return Evidence(Verification("unverified", f"unverified: {why}"))


class _Verifier:
    def __init__(self, pair: Pair, lab: Lab, scratch: Path) -> None:
        self.pair, self.lab, self.options, self.target = pair, lab, lab.options, pair.target
        self.original = Subject(pair.original, scratch)
        self.result = self.original if pair.result is pair.original else Subject(pair.result, scratch)
        given = self.options.reference
        self.stand_in = None if given is None else Subject(files.read(given, pair.data_root), scratch)
        self.foreseen = worst_effects(pair.problems_after)

    def run(self) -> Evidence:
        if broken := inspection.interface_change(self.original, self.result):
            return Evidence(Verification("failed", f"the interface differs: {broken}"))
        if self.stand_in and len(self.stand_in.model.graph.outputs) != len(self.result.model.graph.outputs):
            raise OnnxfixError("the --reference model has another number of outputs")
        if custom := self.target.custom_ops.intersection(map(op_name, all_nodes(self.result.model.graph))):
            return _unverified(f"only your own library can run {min(custom)}")
        rigging.require(self.lab, self.target)
        if self.options.prove is True and not self.lab.own():
            self.lab.release(table(RELEASES[-1]).version)  # to take the reference from
        places = list(dict.fromkeys(rigging.venues(self.target, self.lab)))
        if (at_hand := next(self.lab.at_hand(), None)) is None:
            return _unverified(NO_RUNTIME)

        self.options.progress("Running the original")
        sources = Sources(self.pair, self.lab, self.original, self.result, self.stand_in)
        trials, lack = self._first_trial(sources, Venue(HOST_PROVIDER, Rig(at_hand)))
        for place in places:
            if isinstance(place, Venue) and trials.mismatch is None and place not in trials.visited:
                self.options.progress(f"Trying the result on {place.provider.title} ({place.rig})")
                trials.in_venue(place)
        for absence in self._absences(places, trials) if trials.mismatch is None else ():
            trials.absent(absence, at_hand.version)
        return self._evidence(trials, sources, lack)

    def _first_trial(self, sources: Sources, newest: Venue) -> tuple[Trials, str | None]:
        """Settle on a reference by trying the result on the CPU. Also says why there is none, if so."""
        doubts = []
        try:
            for reference in sources.references():
                trials = self._tried(reference, newest)
                is_refuted = trials.mismatch or any(
                    fault.effect == Effect.WRONG and not fault.location.way_around for fault in trials.faults
                )
                if not (reference.doubt and is_refuted) or self._is_beyond_doubt(trials, sources):
                    return (is_refuted and self._appeal(trials, sources, newest)) or trials, None
                doubts.append(reference.doubt)
            reference = sources.last_resort()
            lack = f"{[*doubts[-1:], *sources.reasons][0]}. {_STAND_INS}"
        except NoInputs as obstacle:
            reference, lack = Reference([], []), f"{obstacle}. Pass --inputs"
        return self._tried(reference, newest), lack

    def _tried(self, reference: Reference, newest: Venue) -> Trials:
        judge = Judge(reference, self.original, self.result, self.options, self.pair.is_lossy)
        trials = Trials(self.original, judge, self.target, self.foreseen)
        if reference.runner:
            trials.at_home(Venue(HOST_PROVIDER, Rig(reference.runner)))
        if trials.mismatch is None and reference.runner is not newest.rig.runner:
            trials.in_venue(newest)
        return trials

    def _appeal(self, trials: Trials, sources: Sources, newest: Venue) -> Trials | None:
        """A result that agrees with the standard, where the reference plainly does not, outvotes the reference."""
        mismatch, reference = trials.mismatch, trials.judge.reference
        rival = sources.rival_of(reference) if mismatch and mismatch.ran and mismatch.is_broken else None
        if rival is None or trials.judge.agrees_with(rival.outputs) or reference.runner is None:
            return None
        again = self._tried(rival, newest)
        again.notes.append(f"ORT {reference.runner.version} computes something else for the original.")
        return None if again.mismatch or again.faults or again.doubts else again

    def _is_beyond_doubt(self, trials: Trials, sources: Sources) -> bool:
        """A known fault of the reference's release excuses a difference only at the nodes that have it."""
        runner, mismatch = trials.judge.reference.runner, trials.mismatch
        if runner is None or mismatch is None:
            return False
        return not mismatch.ran or bool(
            mismatch.culprit and not sources.may_miscompute(runner, mismatch.culprit.tensor)
        )

    def _absences(self, places: list[Venue | Absence], trials: Trials) -> Iterator[Absence]:
        """What was asked for and could not be tried, and why each device did not compute."""
        absences = [place for place in places if isinstance(place, Absence)]
        yield from (absence for absence in absences if absence.version)
        for provider in PROVIDERS.values():
            rigs = [place.rig for place in places if isinstance(place, Venue) and place.provider is provider]
            reasons = [rig.why_not_run for rig in rigs if rig.why_not_run]
            reasons += [absence.reason for absence in absences if absence.provider is provider and not absence.version]
            is_wanted = any(provider.kernels == wanted.kernels for wanted in self.target.providers)
            if reasons and all(rig.why_not_run for rig in rigs):
                yield Absence(provider, None, reasons[0])
            elif provider.is_portable and provider.fallback and not (is_wanted or rigs):
                yield Absence(provider, None, "it is not a target")

    def _evidence(self, trials: Trials, sources: Sources, lack: str | None) -> Evidence:
        found = [observations.observation_of(fault, trials, self.target) for fault in trials.faults]
        for observation in found:
            if not observation.problem.runtimes:
                advice = f" On that release, {observation.way_around}." if observation.way_around else ""
                trials.notes.append(f"Outside the target, {observation.problem.message}.{advice}")
        faults = [fault for fault, seen in zip(trials.faults, found, strict=True) if seen.problem.runtimes]
        found = [observation for observation in found if observation.problem.runtimes]
        reference = trials.judge.reference
        if reference.stand_in:
            trials.notes.append(f"Compared with {reference.stand_in}, not with the original in ONNX Runtime.")
        if self.options.inputs is not None:
            found += given_sizes.known_faults(self.pair, self.result, reference.usual, trials.tried)
        is_vouched_for = sources.expected and reference.subject and not sources.misses_expected(reference)
        if not (found or lack or trials.mismatch or is_vouched_for) and rigging.proofs(self.target, self.lab):
            found += witnesses.second_opinion(trials, sources, self.lab, self.pair.in_standard_operators)

        verdict, preface = (
            ("failed", None)
            if trials.mismatch or any(f.is_ours for f in faults)
            else self._verdict(trials, sources, lack)
        )
        texts = dict.fromkeys(filter(None, [preface, *(claim.text for claim in trials.claims)]))
        divergence, reproducer = None, {}
        if trials.mismatch and (culprit := trials.mismatch.culprit) and trials.judge.pieces:
            divergence = Divergence(culprit.tensor, self.pair.authors.get(culprit.tensor), culprit.detail)
            reproducer = trials.judge.pieces.reproducer(culprit) if self.options.save_repro else {}
        elif self.options.save_repro and faults and faults[0].location.reproducer:
            reproducer = faults[0].location.reproducer()
        before, after = trials.profiles.get("cuda", (None, None))
        worth = observations.worth(trials.tried, trials.passed, self.target)
        notes = tuple(trials.notes)
        verification = Verification(
            verdict, "; ".join(texts), tuple(trials.claims), divergence, before, after, notes, worth
        )
        return Evidence(verification, found, reproducer, bool(reference.runner and reference.doubt))

    def _verdict(self, trials: Trials, sources: Sources, lack: str | None) -> tuple[Verdict, str | None]:
        """And what the summary begins with."""
        reference = trials.judge.reference
        if lack:
            return "unverified", f"unverified: {lack}"
        if trials.doubts:
            return "inconclusive", "inconclusive, so judge the outputs yourself"
        if not (
            trials.rewrites_match or any(claim.holds and claim.kind.startswith(Rig.verb) for claim in trials.claims)
        ):
            return "unverified", "unverified"
        if reference.subject and sources.expected and sources.misses_expected(reference):
            return "inconclusive", "inconclusive: the result misses the expected outputs, and so does the original"
        if doubt := self._blind_spot(reference):
            return "inconclusive", f"inconclusive: {doubt}. Pass real --inputs"
        return "passed", None

    def _blind_spot(self, reference: Reference) -> str | None:
        """Why a match would also have been a match for a wrong model."""
        graph = self.result.model.graph
        mute = [value for position, value in enumerate(graph.outputs) if not reference.tells_something(position)]
        if 0 < len(mute) < len(graph.outputs) and reference.subject:  # it matters only if a change feeds it
            affected = set(changes.downstream(graph, changes.changed_nodes(graph, reference.subject.model.graph)))
            mute = [value for value in mute if value in affected]
        if mute:
            return f"the output {mute[0].name} is constant, empty or NaN on these inputs"
        rewritten = changes.respelled_nodes(graph, self.original.model.graph) if self.stand_in is None else []
        nested = [node for node in rewritten if node.graph is not graph and stored_tensor(node.outputs[0]) is None]
        if nested and reference.runner:
            with contextlib.suppress(RunFailure), self.result.temporary(self.result.fresh_model()) as named:
                ran = reference.runner.executed(named, reference.feeds)
                if idle := next((n for n in nested if ran.isdisjoint(other.name for other in n.graph or ())), None):
                    return f"no input reached the branch of {op_name(idle)} {idle.name}, so a rewritten node never ran"
        return None
