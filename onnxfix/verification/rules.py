"""What exit 0 means. The verifier collects evidence, and these six rules say what follows from it.

1. What was seen is never excused. A refusal, crash, hang or wrong answer in a target, on a valid input, ends in a
   repair or in exit 1 or 3.
2. Only a valid input is evidence. An input that the model cannot take proves nothing, drives no repair, and never
   voids the other inputs.
3. The file is judged as it will be used: as written, in a default session. A copy or a session option may compute the
   reference, and never passes the result.
4. The truth is the most precise answer. The reference is computed in float32 at least, and a finite answer never loses
   to one that overflowed.
5. No harm. The result loads and is right wherever the original was, among the targets and the CPU beside them. An
   experiment whose result cannot be compared is not kept.
6. A named target is tried, in the real runtime. What could not be tried is said in the last line.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxfix.findings import Occurrence
from onnxfix.legality import RUNTIMES, Effect, Problem, Release, Target
from onnxfix.legality.kinds import UNSUPPORTED
from onnxfix.legality.problems import worst_effects
from onnxfix.legality.target import cpu_beside
from onnxfix.options import VerifyOptions
from onnxfix.runtimes import RunFailure, Runner, Runtime
from onnxfix.runtimes.runner import Feed, Run
from onnxfix.verification import narrow_types
from onnxfix.verification.compare.arrays import leaves
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.reference.precise import PreciseRunner
from onnxfix.verification.request import Evidence

# 1. What was seen is never excused.


def without_excuses(target: Target, evidence: Evidence) -> Target:
    """Make each failure that was seen blocking. `portable` tolerates only predicted ones in old releases."""
    return replace(target, must_load=target.must_load | (evidence.failed_in & target.releases))


def without_refuted(occurrences: Iterable[Occurrence], evidence: Evidence) -> list[Occurrence]:
    """A node that fails alone is no fault in a runtime where the whole model was seen to work.

    One that is wrong alone may still be wrong for other values, so it stays as a hint.
    """

    def rest(problem: Problem) -> Problem:
        if problem.kind != UNSUPPORTED and problem.effect != Effect.FAILS:
            return problem
        if problem.effect != Effect.WRONG:
            return replace(problem, releases=problem.releases - evidence.met)
        if not (evidence.was_compared and problem.releases <= evidence.met):
            return problem
        return replace(problem, effect=Effect.HINT, message=f"{problem.message} alone, though not in these runs")

    return [one._replace(problem=rest(one.problem)) for one in occurrences]


def affected_releases(
    target: Target, failed: Runner, effect: Effect, *, is_harm: bool, settled: Collection[Runner]
) -> frozenset[Release]:
    """The releases that a failure affects: its own, and presumably the others that use or fall back on its runtime.

    `settled` are the runners that have shown something else: a success, or a failure of their own.
    """

    def is_affected(release: Release) -> bool:
        runtime = RUNTIMES[release.runtime]
        if release == failed.release or (is_harm and cpu_beside(release) == failed.release):  # see rule 5
            return True
        if failed.runtime not in (runtime, runtime.fallback):
            return False
        same_release = [runner for runner in settled if runner.release.version == release.version]
        return not any(
            runner.runtime is failed.runtime
            or (runner.runtime is runtime and (runner.computes or effect == Effect.FAILS))
            for runner in same_release
        )

    return frozenset(filter(is_affected, target.releases))


# 2. Only a valid input is evidence.


def valid_runs(oracle: Runner, model: ModelUnderTest, feeds: Sequence[Feed]) -> list[tuple[int, list[Any]]]:
    """The position and outputs of each generated feed that the model takes. Raises the first failure if it takes none.

    The generator has already kept every size above the graph's windows, since a runtime may not check that.
    """
    runs = oracle.run(model.runnable, feeds)
    valid = [(index, run or []) for index, run in enumerate(runs) if not isinstance(run, RunFailure)]
    if not valid and isinstance(failure := runs[0], RunFailure):
        raise type(failure)(f"{failure}, on {describe(feeds[0])}")
    return valid


def describe(feed: Feed, most: int = 4) -> str:
    """The shapes, for a report that blames a run."""
    shapes = [f"{name} of shape {list(leaf.shape)}" for name, item in feed.items() for leaf in [*leaves(item)][:1]]
    return ", ".join(shapes[:most]) + (f" and {len(shapes) - most} more" if len(shapes) > most else "") or "no inputs"


# 3. The file is judged as it will be used.


def run_as_deployed(runner: Runner, model: ModelUnderTest, feeds: Sequence[Feed]) -> Sequence[Run]:
    """Run the model as it will be deployed: the file itself has to load and run.

    A copy gives the numbers only where the file's cannot be compared: if it draws random numbers without a seed, or has
    an input or output of a type that NumPy lacks.
    """
    if not runner.is_fed:
        return runner.run(model.named if runner.verb == "built" else model.file, feeds)
    if model.has_narrow_interface or (model.is_random and runner.computes):
        if not runner.can_only_load and narrow_types.at_inputs(model.model.graph):
            raise RunFailure("onnxfix cannot give it inputs of a type that NumPy lacks")
        runs = runner.run(model.file, [] if model.has_narrow_interface and runner.can_only_load else feeds)
        if any(isinstance(run, RunFailure) for run in runs):
            return runs
        return runner.run(model.runnable, feeds)
    return runner.run(model.file, feeds)


# 4. The truth is the most precise answer.


def oracle_from(runner: Runner, scratch: Path, *models: ModelUnderTest) -> Runner:
    """An oracle, which computes references: the runner unoptimized, on a precise copy if these models need one."""
    return PreciseRunner(runner.unoptimized(), scratch, models)


def may_overrule(opinion: Sequence[Any], answer: Sequence[Any]) -> bool:
    """Whether one run's outputs can count against another's. They cannot if they overflowed and the others did not."""
    return is_finite(opinion) or not is_finite(answer)


def is_finite(outputs: Iterable[Any]) -> bool:
    return all(np.isfinite(leaf).all() for leaf in leaves(list(outputs)) if leaf.dtype.kind == "f")


# 5. No harm.


def guarding_the_cpu(target: Target, before: Iterable[Problem], after: Iterable[Problem]) -> Target:
    """Add to the target each related CPU release in which the tables say that the repair breaks the model."""
    was, now = worst_effects(before), worst_effects(after)
    beside = {cpu_beside(release) for release in target.releases} - target.releases
    harmed = {cpu for cpu in beside if was.get(cpu, Effect.HINT) < Effect.WRONG <= now.get(cpu, Effect.HINT)}
    return replace(target, releases=target.releases | harmed, must_load=target.must_load | harmed)


def may_keep_experiment(evidence: Evidence) -> bool:
    return evidence.was_compared and evidence.verification.verdict != "failed"


# 6. A named target is tried.


def versions_to_try(target: Target, options: VerifyOptions) -> list[tuple[Runtime, str]]:
    """The versions to try: each named one, and a range's oldest. `--prove` adds the newest, and `portable`'s ends."""
    is_thorough = options.prove is True or options.python
    chosen = [end for end in target.range_ends if is_thorough or end in target.named]
    return [(RUNTIMES[name], version) for name, version in chosen]
