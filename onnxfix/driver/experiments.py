"""Repair by experiment: a node that fails in a trial becomes illegal, and the planner tries other rewrites of it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import onnx_ir as ir

from onnxfix.driver.job import ConversionRefused, Job
from onnxfix.driver.probing import informed_by, probers_for
from onnxfix.errors import owning_up, trace
from onnxfix.findings import Occurrence
from onnxfix.legality import Target, float16
from onnxfix.legality.kinds import UNSUPPORTED
from onnxfix.legality.observed import Observed
from onnxfix.options import names_in
from onnxfix.runtimes.install.tools import Deadline
from onnxfix.runtimes.pool import Pool
from onnxfix.verification import rules
from onnxfix.verification.request import Evidence, Observation

MOST_TRIALS = 16
MOST_SECONDS = 600  # after which no further trial begins
_UNLOCATED = "only the run in the real release showed this"
_WORSE = "the repair that onnxfix found fails on an input that works without it, and was not kept"
_UNSETTLED = "nothing at hand tells which is right; pass --inputs with the expected outputs"

_Place = tuple[str, tuple[str, ...]]  # a node of the original, and the operators that failed in its place


@dataclass
class Attempt:
    job: Job
    evidence: Evidence
    publish: Callable[[], list[Path]] | None = None
    files: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # holds the temporary files
    dead_ends: dict[_Place, str] = field(default_factory=dict)  # why no other form was left to try
    is_upheld: bool = False  # in a dispute, another form of the node has agreed with the runtime

    @cached_property
    def suspects(self) -> dict[_Place, Observed]:
        pairs = ((seen, nodes) for seen in self.evidence.observations for nodes in seen.suspects)
        return {self._place(nodes): Observed.of(seen.problem, nodes) for seen, nodes in pairs}

    @property
    def target(self) -> Target:
        return rules.without_excuses(self.job.target, self.evidence)

    @property
    def is_hopeless(self) -> bool:
        """Whether float16 spoils the result on a target that has nothing else. No other form of a node cures that."""
        spoiled = (seen.problem for seen in self.evidence.observations if seen.problem.kind == float16.KIND)
        return any(float16.lacks_float32(problem.releases) for problem in spoiled)

    def unrefuted(self, occurrences: Iterable[Occurrence]) -> list[Occurrence]:
        return [one for one in rules.without_refuted(occurrences, self.evidence) if self.job.target.minds(one.problem)]

    def places_of(self, observations: Iterable[Observation]) -> list[_Place]:
        return [self._place(nodes) for seen in observations for nodes in seen.suspects]

    @property
    def occurrences(self) -> Iterator[Occurrence]:
        """The observed problems that remain, for the report."""
        for seen in self.evidence.observations:
            if seen.is_dispute and self.is_upheld:
                continue
            places = self.places_of([seen])
            yield from (Occurrence(seen.problem, place[0], reason=self._reason(seen, place)) for place in places)
            if not seen.suspects:
                yield Occurrence(seen.problem, seen.where, reason=self._reason(seen, None))

    def _place(self, nodes: tuple[ir.Node, ...]) -> _Place:
        name = next((value.name for value in nodes[-1].outputs if value.name), "")
        return self.job.log.labels.get(name, name), tuple(node.op_type for node in nodes)

    def _reason(self, seen: Observation, place: _Place | None) -> str:
        if seen.is_dispute or seen.advice:
            return seen.advice or _UNSETTLED
        parts = [self.dead_ends.get(place, _UNLOCATED) if place else _UNLOCATED]
        parts += [f"to avoid it, {seen.workaround}"] if seen.workaround else []
        parts += ["--save-repro DIR writes a reproducer"] if place and not seen.workaround else []
        return "; ".join(parts)


def experiment(job: Job, attempt: Callable[[Job], Attempt], pool: Pool, deadline: Deadline) -> Attempt:
    """Return the attempt that fixes the most faults, and delete the other attempts' files."""
    attempt = partial(_with_wide_tensors, attempt)
    with owning_up(job.options.debug), informed(plain := attempt(job), attempt, pool, deadline) as first:
        best = first if first.is_hopeless else _best_attempt(first, attempt, deadline)
    if first is plain or not _fails_sooner(best.evidence, plain.evidence):
        return best
    best.files.close()
    plain = attempt(job)  # its files were deleted
    observations = [replace(seen, advice=_WORSE) for seen in plain.evidence.observations]
    return replace(plain, evidence=replace(plain.evidence, observations=observations))


def _fails_sooner(latest: Evidence, earlier: Evidence) -> bool:
    """Whether a probed runtime now fails on a feed that it got right before."""
    right = {release: seen.right_feeds for release, seen in earlier.unmet.items()}
    return any(one in earlier.met or (seen.feed or 0) < right.get(one, 0) for one, seen in latest.unmet.items())


@contextlib.contextmanager
def informed(first: Attempt, attempt: Callable[[Job], Attempt], pool: Pool, deadline: Deadline) -> Iterator[Attempt]:
    """If the whole model has failed in a runtime that is probed, ask about its nodes, and make a new attempt."""
    latest = first
    with contextlib.ExitStack() as stack:
        while latest.evidence.to_probe:  # a repair for one runtime can fail in another that was content before
            latest.files.close()
            probers = stack.enter_context(probers_for(latest.job, latest.evidence, pool, deadline))
            latest = attempt(informed_by(probers, latest.job))
            is_unexplained = latest.evidence.observations and not latest.is_hopeless
            if [prober for prober in probers if is_unexplained and prober.doubt_memory()]:
                latest.files.close()
                latest = attempt(informed_by(probers, latest.job))
        yield latest


def _with_wide_tensors(attempt: Callable[[Job], Attempt], job: Job) -> Attempt:
    """Repair again for as long as emulated float16 asks for more tensors in float32."""
    while wide := (latest := attempt(job)).evidence.wide_tensors:
        latest.files.close()
        trace(f"keeping {len(wide)} tensors in float32: {', '.join(tensor.name for tensor in wide)}")
        job = Job.run(job.source, job.options, replace(job.target, wide_tensors=(*job.target.wide_tensors, wide)))
    return latest


def _best_attempt(first: Attempt, attempt: Callable[[Job], Attempt], deadline: Deadline) -> Attempt:
    best = latest = first
    job = best.job
    illegal: dict[_Place, Observed] = {}
    # The runtime has refused every form of these already, one node at a time.
    refused = {one.where: one.reason or "" for one in job.log.remaining if _is_refused_alone(one, job.target)}
    dead_ends = {place: refused[place[0]] for place in first.suspects if place[0] in refused}
    deadline = Deadline(min(deadline.left, MOST_SECONDS))
    try:
        for trials in range(1, MOST_TRIALS + 1):
            fresh = {place: seen for place, seen in latest.suspects.items() if place not in dead_ends}
            if trials == MOST_TRIALS or not deadline.left:
                dead_ends |= dict.fromkeys([*fresh, *illegal], f"onnxfix gave up after {trials} trials")
                break
            for place, seen in fresh.items():
                trace(f"trial {trials}: {seen.problem.message}, at {place[0]}")
                known = illegal.get(place)
                illegal[place] = known.widened(seen) if known else seen.among(list(illegal.values()))
                if illegal[place] == known:
                    dead_ends[place] = "no other form of it helps"
            culprit = _wrong_pass(latest) if trials > 1 else None
            if culprit:
                trace(f"trial {trials}: {culprit} changes the outputs")
                job = replace(job, options=replace(job.options, skip=[*names_in(job.options.skip), culprit]))
            again = _repair_avoiding(job, illegal, dead_ends)
            if again is None or (fresh.keys() <= dead_ends.keys() and not culprit):
                break
            earlier, latest = latest, attempt(again)
            best.is_upheld |= latest.evidence.upholds_original and _is_clean(latest)
            loser, best = (best, latest) if _cures(latest, best) else (None, best)
            for spent in (earlier, loser):
                if spent and spent is not best:
                    spent.files.close()
    except BaseException:
        best.files.close()
        raise
    finally:
        if latest is not best:
            latest.files.close()
    best.dead_ends = dict.fromkeys(best.suspects, "the other forms of it that onnxfix tried did not help") | dead_ends
    return best


def _is_refused_alone(one: Occurrence, target: Target) -> bool:
    return one.problem.kind == UNSUPPORTED and target.is_blocked_by(one.problem)


def _repair_avoiding(job: Job, illegal: dict[_Place, Observed], dead_ends: dict[_Place, str]) -> Job | None:
    """Repair again without these faults. A fault that no rewrite avoids is added to `dead_ends`."""
    while faults := {place: seen for place, seen in illegal.items() if place not in dead_ends}:
        try:
            again = Job.run(job.source, job.options, replace(job.target, observed=tuple(set(faults.values()))))
        except ConversionRefused:
            dead_ends |= dict.fromkeys(faults, "no other form of it helps")
            break
        left = {o.problem.message: o.reason or "" for o in again.log.remaining if o.problem.is_observed}
        stuck = {place: left[seen.problem.message] for place, seen in faults.items() if seen.problem.message in left}
        if not stuck:
            again.log.fixed += _cures_within_rewrites(again.log.fixed, faults)
            return again
        where = {o.where for o in again.log.remaining if o.problem.is_observed}
        dead_ends |= {place: reason for place, reason in stuck.items() if place[0] in where} or stuck
    return None


def _cures_within_rewrites(fixed: list[Occurrence], faults: dict[_Place, Observed]) -> list[Occurrence]:
    """Report entries for faults that the original lacks, but that ruled out one rewrite in favour of another."""
    listed, fixes = {(o.problem.message, o.where) for o in fixed}, {o.where: o.fix for o in fixed}
    return [
        Occurrence(seen.problem, where, fixes[where])
        for (where, _), seen in faults.items()
        if where in fixes and (seen.problem.message, where) not in listed
    ]


def _wrong_pass(attempt: Attempt) -> str | None:
    """The pass that changed the outputs, if it was applied only as an experiment, outside its usual cases."""
    divergence = attempt.evidence.verification.divergence
    tried = {name for o in attempt.job.log.fixed if o.problem.is_observed and o.fix for name in o.fix.passes}
    return divergence.author if divergence and divergence.author in tried else None


def _is_clean(attempt: Attempt) -> bool:
    """Whether the attempt's outputs matched wherever they were compared."""
    return rules.may_keep_experiment(attempt.evidence) and not attempt.evidence.observations


def _cures(latest: Attempt, best: Attempt) -> bool:
    """Whether `latest` fixes a node that failed in `best`, without making anything else worse."""
    if not rules.may_keep_experiment(latest.evidence):
        return False
    if any(seen.is_dispute for seen in best.evidence.observations):
        return _is_clean(latest) and not latest.evidence.upholds_original
    firm = [seen for seen in latest.evidence.observations if not seen.is_dispute]
    is_unlocated = any(not seen.suspects for seen in firm)
    blocked = [
        {o.problem for o in a.job.log.remaining if a.job.target.is_blocked_by(o.problem)} for a in (latest, best)
    ]
    is_cured = bool({label for label, _ in best.suspects} - {label for label, _ in latest.places_of(firm)})
    return is_cured and not is_unlocated and len(blocked[0]) <= len(blocked[1])
