"""Why a problem remains."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxfix.findings import Occurrence
from onnxfix.graph import label, schemas
from onnxfix.rewrite.outcome import Outcome
from onnxfix.rewrite.planner import Planner
from onnxfix.targets import Effect, Problem, legality, validity
from onnxfix.targets.legality import Located

NO_REWRITE = "onnxfix knows no rewrite for it"
_CUSTOM_OPERATOR = (
    "only the library that defines it can run it; name it with --custom-op if you register that library, "
    "or give onnxfix a pass for it"
)


def needs_flag(loss: str) -> str:
    return f"the repair needs --allow-lossy: {loss}"


def explain(illegal: list[Located], planner: Planner, unmended: Sequence[Occurrence]) -> Iterator[Occurrence]:
    # A model pass has said more precisely what is wrong with these nodes.
    reported = {o.where for o in unmended if o.where and o.problem.effect == Effect.FAILS}
    return (o for o in _explained(illegal, planner) if not (o.where in reported and o.reason == NO_REWRITE))


def _explained(illegal: list[Located], planner: Planner) -> Iterator[Occurrence]:
    opset = planner.context.editor.opset
    staying = planner.plan(opset)
    lossy = None if planner.context.options.allow_lossy else planner.allowing_loss().best()
    exact_outcomes = {outcome.node: outcome for outcome in staying.outcomes}
    lossy_outcomes = {outcome.node: outcome for outcome in lossy.outcomes} if lossy else {}
    loss = next((outcome.loss for outcome in lossy_outcomes.values() if outcome.loss), None)
    for node, problem in illegal:
        if node is None:
            reason = needs_flag(loss) if lossy and loss and lossy.opset < opset else _why_opset_stays(planner, problem)
        else:
            exact, better = exact_outcomes.get(node), lossy_outcomes.get(node)
            if exact and better and better.loss and better.improves_on(exact):
                reason = needs_flag(better.loss)
            elif problem.is_regional and (nearby := _loss_beside(node, lossy_outcomes)):
                reason = needs_flag(nearby)
            else:
                is_custom = problem.kind in ("unknown-operator", "not-standard") and validity.is_custom(node)
                reason = (exact and exact.refusal) or (_CUSTOM_OPERATOR if is_custom else NO_REWRITE)
        yield Occurrence(problem, label(node) if node else "", reason=reason)
    for plan in filter(None, (staying, lossy)):
        plan.legalizer.close()


def _loss_beside(node: ir.Node, outcomes: Mapping[ir.Node, Outcome]) -> str | None:
    """A pass for a region waits for the nodes around this one."""
    neighbours = (outcomes.get(other) for other in (*node.predecessors(), *node.successors()))
    return next((outcome.loss for outcome in neighbours if outcome and outcome.loss), None)


def _why_opset_stays(planner: Planner, problem: Problem) -> str:
    target = planner.context.target
    affected = problem.runtimes & target.runtimes
    for opset in range(min(planner.context.editor.opset - 1, schemas.NEWEST_OPSET), 0, -1):
        stamp = legality.opset_problem("", opset, target.max_opset)
        if stamp is None or not affected <= stamp.runtimes:
            return planner.obstacle(opset) or f"at opset {opset} the model would fare no better"
    return NO_REWRITE
