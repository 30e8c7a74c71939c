"""From what single venues showed to what that means for the target."""

from collections.abc import Sequence

from onnxfix import kinds
from onnxfix.graph import op_name
from onnxfix.targets import PROVIDERS, Effect, Problem, Runtime, Target
from onnxfix.targets.kernels import stranding_kind
from onnxfix.targets.quirk import OPTIMIZER_BUG
from onnxfix.verification.pair import Observation
from onnxfix.verification.rigging import Venue
from onnxfix.verification.trials import Fault, Trials
from onnxfix.verification.verdict import TABLES_ALONE

_DEEDS = {Effect.STRANDED: "leaves {} on the CPU", Effect.WRONG: "computes {} wrongly", Effect.FAILS: "fails on {}"}
_WORTH = {"matched": "run in", "dry-run": "dry-run in", "built": "built, but not run, in"}


def observation_of(fault: Fault, trials: Trials, target: Target) -> Observation:
    venue, location = fault.venue, fault.location
    # A release that has shown a fault of its own is reported for that.
    failed = [
        other.venue for other in trials.faults if other.effect >= Effect.WRONG and other.venue.runtime != venue.runtime
    ]
    settled = [*trials.passed, *(other for other in failed if other.provider is venue.provider)]
    affected = frozenset(runtime for runtime in target.runtimes if _is_presumed(fault, runtime, settled))
    nodes = dict.fromkeys(" then ".join(map(op_name, suspect)) for suspect in location.suspects)
    subject = ", ".join(list(nodes)[:3]) or "the model"
    runtime = f"{venue.rig.product} {venue.rig.version}" + f" on {venue.provider.title}" * venue.provider.is_in_ort
    if location.way_around:
        kind, message = (
            OPTIMIZER_BUG,
            f"the optimizer of {runtime} breaks {subject}, which works with optimizations off",
        )
    else:
        kind, message = _kind_of(fault), f"{runtime} {_DEEDS[fault.effect].format(subject)}"
    problem = Problem(kind, message, fault.effect, affected, fault.error, is_observed=True)
    return Observation(problem, location.suspects, location.way_around)


def _kind_of(fault: Fault) -> str:
    if fault.effect == Effect.STRANDED:
        return stranding_kind(fault.venue.provider)
    found = kinds.recognise(fault.error) if fault.effect == Effect.FAILS else None
    return found if found and found != OPTIMIZER_BUG else "quirk"


def _is_presumed(fault: Fault, runtime: Runtime, settled: Sequence[Venue]) -> bool:
    """A fault holds in every release until one is tried, and in a provider that the venue stands in for."""
    seen_in, provider = fault.venue.provider, PROVIDERS[runtime.provider]
    if runtime == fault.venue.runtime:
        return True
    if seen_in not in (provider, provider.fallback):
        # A model that ONNX Runtime cannot even load, with no kernel missing, is at fault itself.
        is_host = seen_in.is_portable and not seen_in.fallback
        return is_host and fault.is_at_load and not provider.is_in_ort and not fault.location.way_around
    return not any(
        venue.runtime.release == runtime.release
        and (
            venue.provider is seen_in
            or (venue.provider is provider and (venue.rig.computes or fault.effect == Effect.FAILS))
        )
        for venue in settled
    )


def worth(tried: Sequence[Venue], passed: Sequence[Venue], target: Target) -> str:
    """Where in the target the model was tried."""
    inside = [venue for venue in tried if venue.runtime in target.runtimes]
    deeds: dict[str, list[str]] = {}
    for venue in inside:
        deed = _WORTH[venue.rig.verb] if venue.rig.is_fed or venue in passed else "refused by"
        deeds.setdefault(deed, []).append(f"{venue.provider.name}@{venue.rig.version}")
    parts = [f"{deed} {', '.join(dict.fromkeys(names))}" for deed, names in deeds.items()]
    not_run = target.runtimes - {venue.runtime for venue in inside if venue.rig.computes}
    stood_in_for = {(PROVIDERS[runtime.provider].fallback, runtime.release) for runtime in not_run}
    for venue in tried:
        if venue not in inside and (venue.provider, venue.runtime.release) in stood_in_for:
            parts.append(f"run on {venue.provider.title} of {venue.rig}")
    is_partial = target.runtimes - {venue.runtime for venue in inside}
    return "; ".join([*parts, f"otherwise {TABLES_ALONE}"] if is_partial else parts) if parts else TABLES_ALONE
