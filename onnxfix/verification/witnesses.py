"""A release that agrees with itself proves little. Another implementation is asked, where one is at hand."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial

from onnxfix.graph import op_name
from onnxfix.runtime import RunFailure
from onnxfix.runtime.machines import Lab
from onnxfix.runtime.rigs import Rig
from onnxfix.targets import PROVIDERS, Effect, Problem, Runtime, runtimes
from onnxfix.verification.faults import Locator
from onnxfix.verification.judge import Judgement
from onnxfix.verification.pair import Observation
from onnxfix.verification.rigging import HOST_PROVIDER, Venue
from onnxfix.verification.sources import STANDARD_NAME, Sources
from onnxfix.verification.subject import Oracle
from onnxfix.verification.trials import Trials


def second_opinion(trials: Trials, sources: Sources, lab: Lab) -> list[Observation]:
    """Either side may be wrong, so a disagreement only leads to a trial of another form, which decides."""
    judge, reference = trials.judge, trials.judge.reference
    if reference.runner is None or reference.doubt:
        return []
    for name, oracle, own in _witnesses(trials, sources, lab):
        runs = []
        with contextlib.suppress(RunFailure):
            runs = list(oracle(trials.result.path, reference.usual))
        if not runs or not all(isinstance(run, list) for run in runs):
            continue
        differs = (not judge.agrees_with([run], feed) for feed, run in enumerate(runs))
        if (feed := next((feed for feed, is_other in enumerate(differs) if is_other), None)) is None:
            trials.notes += [f"{name[0].upper()}{name[1:]} gives the same outputs."] * (own is not None)
            return []
        suspects = Locator(judge, Rig(reference.runner), oracle, feed).node("none", Judgement(False, math.inf)).suspects
        if not suspects:
            return []
        (node,) = suspects[0]
        message = f"ORT {reference.runner.version} and {name} disagree on {op_name(node)}"
        trials.notes.append(f"{message} {node.name}.")
        stood_in_for = {r for r in trials.target.runtimes if PROVIDERS[r.provider].fallback is HOST_PROVIDER}
        affected = (runtimes(HOST_PROVIDER.name) | stood_in_for) - {own}
        problem = Problem("quirk", message, Effect.WRONG, frozenset(affected), is_observed=True)
        return [Observation(problem, suspects, is_tentative=True)]
    return []


def _witnesses(trials: Trials, sources: Sources, lab: Lab) -> Iterator[tuple[str, Oracle, Runtime | None]]:
    if standard := sources.standard(trials.result):
        yield STANDARD_NAME, standard, None
    home = trials.judge.reference.runner
    if all(venue.rig.runner is home for venue in trials.passed if venue.rig.computes):
        for runner in lab.at_hand():
            runtime = Venue(HOST_PROVIDER, Rig(runner)).runtime
            if runner is not home and trials.foreseen.get(runtime, Effect.HINT) < Effect.WRONG:
                yield f"ORT {runner.version}", partial(runner.run, level="none"), runtime
                return
