"""Turns the faults that single runners showed into problems of the target's releases."""

from onnxfix.explain import kind_of_problem
from onnxfix.graph import op_name
from onnxfix.legality import RUNTIMES, Effect, Problem, Release
from onnxfix.legality.kernels import stranding_kind
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.runtimes import Runner
from onnxfix.verification import rules
from onnxfix.verification.claims import basis
from onnxfix.verification.inputs.magnitudes import IF_SMALLER
from onnxfix.verification.request import Observation
from onnxfix.verification.trials import Fault, Trials

_BY_EFFECT = {Effect.STRANDED: "leaves {} on the CPU", Effect.WRONG: "computes {} wrongly", Effect.FAILS: "fails on {}"}
_BY_VERB = {"matched": "run in", "dry-run": "dry-run in", "built": "built, but not run, in", "accepted": "accepted by"}
_NO_VALID_INPUT = "if the model takes only certain inputs, pass some with --inputs, or their sizes with --shape"
_AMPLIFIED = "rounding alone moves the original's outputs as far; if you can accept that, pass --atol with the error"


def observation_of(fault: Fault, trials: Trials) -> Observation:
    runner, location = fault.runner, fault.location
    nodes = dict.fromkeys(" then ".join(map(op_name, suspect)) for suspect in location.suspects)
    subject = ", ".join(list(nodes)[:3]) or ("every generated input" if fault.lacks_valid_input else "the model")
    title = runner.runtime.title
    name = f"{runner.product} {runner.version}" + f" on {title}" * (title not in runner.product)
    name = name if runner.product else runner.version
    if location.workaround:
        kind, message = OPTIMIZER_BUG, f"the optimizer of {name} breaks {subject}, which works with optimizations off"
    elif fault.effect == Effect.WRONG and not nodes and trials.reference.stand_in:
        kind, message = "quirk", f"the outputs of {name} differ from {trials.reference.stand_in}"
    else:
        kind, message = _kind_of(fault), f"{name} {_BY_EFFECT[fault.effect].format(subject)}"
    problem = Problem(kind, message, fault.effect, _affected(fault, trials), fault.error, is_observed=True)
    advice = _NO_VALID_INPUT if fault.lacks_valid_input else _AMPLIFIED if fault.is_amplified else None
    if (seen := trials.unmet.get(runner)) and seen.feed is not None and seen.feed == trials.reference.large:
        advice = IF_SMALLER
    return Observation(problem, location.suspects, location.workaround, advice=advice)


def _affected(fault: Fault, trials: Trials) -> frozenset[Release]:
    runner, target = fault.runner, trials.target
    # A release that has shown a fault of its own is reported for that.
    others = (other.runner for other in trials.faults if other.effect >= Effect.WRONG)
    settled = [*trials.passed, *(one for one in others if one.runtime is runner.runtime and one is not runner)]
    affected = rules.affected_releases(target, runner, fault.effect, is_harm=fault.is_harm, settled=settled)
    # If the reference runtime cannot even load the model, and not from an optimizer bug, the model is at fault.
    if runner.runtime.is_reference and fault.is_at_load and not fault.location.workaround:
        affected |= {release for release in target.releases if RUNTIMES[release.runtime].product != runner.product}
        affected -= {other.release for other in trials.visited if other.runtime.is_probed}  # their own runs decide
    return affected


def _kind_of(fault: Fault) -> str:
    if fault.effect == Effect.STRANDED:
        return stranding_kind(fault.runner.runtime)
    found = kind_of_problem(fault.error) if fault.effect == Effect.FAILS else None
    return found if found and found != OPTIMIZER_BUG else "quirk"


def _named(runner: Runner) -> str:
    name = f"{runner.runtime.name}@{runner.version}" if runner.product else runner.version
    return f"{name} ({runner.device})" if runner.runtime.is_probed and runner.device else name


def worth(trials: Trials) -> str:
    """Where in the target the model was tried."""
    target = trials.target
    inside = [runner for runner in trials.tried if runner.release in target.releases]
    by_phrase: dict[str, list[str]] = {}
    for runner in inside:
        phrase = _BY_VERB[runner.verb] if runner.is_fed or runner in trials.passed else "refused by"
        phrase = "tried in" if runner.runtime.is_probed and runner in trials.failed else phrase
        by_phrase.setdefault(phrase, []).append(_named(runner))
    parts = [f"{phrase} {', '.join(dict.fromkeys(names))}" for phrase, names in by_phrase.items()]
    not_run = target.releases - {runner.release for runner in inside if runner.computes}
    stood_in_for = {(RUNTIMES[release.runtime].fallback, release.version) for release in not_run}
    for runner in trials.passed:
        if runner in trials.tried and runner not in inside and (runner.runtime, runner.release.version) in stood_in_for:
            parts.append(f"run on {runner.runtime.title} of {runner}")
    if not (untried := target.releases - {runner.release for runner in inside}):
        return "; ".join(parts)
    return "; ".join([*parts, f"otherwise {basis(untried)}"]) if parts else basis(untried)
