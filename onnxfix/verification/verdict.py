"""How a verdict is reached, once every runner has been tried."""

import contextlib

from onnxfix.graph import op_name, stored_tensor
from onnxfix.runtimes import RunFailure
from onnxfix.verification import changes
from onnxfix.verification.claims import Verdict
from onnxfix.verification.trials import Trials

MISSES_EXPECTED = "the result misses the expected outputs, and so does the original"


def reach(trials: Trials, lack: str | None, *, has_failed: bool, misses_expected: bool) -> tuple[Verdict, str | None]:
    """The verdict on the rewrites, and what the summary begins with. `lack` says why there is no reference.

    No verdict excuses a failure in a target. That is a finding, which keeps the target from being met.
    """
    if has_failed:
        return "failed", None
    if lack:
        return "unverified", f"unverified: {lack}"
    if not trials.was_compared:
        return "unverified", "unverified"
    if misses_expected:
        return "inconclusive", f"inconclusive: {MISSES_EXPECTED}"
    if blind_spot := next(iter(trials.blind_spots), None) or _uninformative_output(trials) or _unreached_branch(trials):
        return "inconclusive", f"inconclusive: {blind_spot}. Pass real --inputs"
    if any(runner.computes for runner in trials.passed):
        return "passed", None
    return "passed", f"the rewrites are right in {trials.reference.oracle}, unoptimized and in float32 at least"


def _uninformative_output(trials: Trials) -> str | None:
    """Describe an output that is constant, empty or NaN, and so would match for a wrong model too."""
    graph, reference = trials.result.model.graph, trials.reference
    uninformative = [value for position, value in enumerate(graph.outputs) if not reference.tells_something(position)]
    if 0 < len(uninformative) < len(graph.outputs) and reference.model:  # it matters only if a change feeds it
        affected = set(changes.downstream(graph, changes.changed_nodes(graph, reference.model.model.graph)))
        uninformative = [value for value in uninformative if value in affected]
    return f"the output {uninformative[0].name} is constant, empty or NaN on these inputs" if uninformative else None


def _unreached_branch(trials: Trials) -> str | None:
    result, reference = trials.result, trials.reference
    if reference.model is not trials.original or reference.oracle is None:
        return None
    rewritten = changes.respelled_nodes(result.model.graph, trials.original.model.graph)
    nested = [n for n in rewritten if n.graph is not result.model.graph and stored_tensor(n.outputs[0]) is None]
    if nested:
        with contextlib.suppress(RunFailure), result.temporary(result.fresh_model()) as named:
            ran = reference.oracle.executed(named, reference.feeds)
            for node in nested if ran is not None else ():
                if not any(other.name in (ran or ()) for other in node.graph or ()):
                    return f"no input reached the branch of {op_name(node)} {node.name}, so a rewritten node never ran"
    return None
