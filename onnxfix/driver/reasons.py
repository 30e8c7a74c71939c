"""Why a problem remains."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.findings import Occurrence
from onnxfix.graph import label
from onnxfix.graph.freezing import freezing_flags
from onnxfix.graph.provenance import Provenance, provenance
from onnxfix.legality import Effect, Problem, Target, check, validity
from onnxfix.legality.check import Located
from onnxfix.legality.kinds import QUANTIZED_FORM, UNSUPPORTED
from onnxfix.rewrite.outcome import Outcome
from onnxfix.rewrite.planner import Planner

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
    declined = {(o.problem.message, o.where) for o in unmended}
    for one in _explained(illegal, planner):
        if one.reason != NO_REWRITE or not (one.where in reported or (one.problem.message, one.where) in declined):
            yield one


def _explained(illegal: list[Located], planner: Planner) -> Iterator[Occurrence]:
    opset = planner.context.editor.opset
    staying = planner.plan(opset)
    lossy = None if planner.context.options.allow_lossy else planner.allowing_loss().best()
    exact_outcomes = {outcome.node: outcome for outcome in staying.outcomes}
    lossy_outcomes = {outcome.node: outcome for outcome in lossy.outcomes} if lossy else {}
    loss = next((outcome.loss for outcome in lossy_outcomes.values() if outcome.loss), None)
    target, flags = planner.context.target, freezing_flags(planner.context.model.graph)
    for node, problem in illegal:
        if node is None:
            is_cured = lossy and lossy.opset < opset and not (lossy.stamp and target.is_blocked_by(lossy.stamp))
            reason = needs_flag(loss) if loss and is_cured else _why_opset_stays(planner, problem)
        else:
            exact, better = exact_outcomes.get(node), lossy_outcomes.get(node)
            if exact and better and better.loss and better.improves_on(exact) and _cures(better, problem, target):
                reason = needs_flag(_whole_loss(better, target))
            elif problem.kind == QUANTIZED_FORM and (nearby := _loss_beside(node, lossy_outcomes)):
                reason = needs_flag(nearby)
            elif problem.kind == UNSUPPORTED and flags and Provenance.SIZES in map(provenance, node.outputs):
                reason = f"it computes with dynamic sizes; {flags} would remove it"
            else:
                is_custom = problem.kind in ("unknown-operator", "not-standard") and validity.is_custom(node)
                reason = (exact and exact.refusal) or (_CUSTOM_OPERATOR if is_custom else NO_REWRITE)
        yield Occurrence(problem, label(node) if node else "", reason=reason)
    for plan in filter(None, (staying, lossy)):
        plan.legalizer.close()


def _cures(outcome: Outcome, problem: Problem, target: Target) -> bool:
    """Whether the rewrite is known to fix the problem. That is never known for an observed or regional one."""
    if problem.is_observed or problem.is_regional:
        return False
    left = ((outcome.faults.get(release, Effect.HINT), release) for release in problem.releases & target.releases)
    return all(effect < problem.effect and not target.forbids(effect, release) for effect, release in left)


def _whole_loss(outcome: Outcome, target: Target) -> str:
    """The precision lost by the rewrite, and by the target itself, as when it computes float64 in float32."""
    losses = (part.draft.loss for part in outcome.walk() if part.draft and part.draft.loss)
    found = (p for leaf in outcome.leaves for p in check.problems(leaf.node, leaf.node.version or 1, target))
    hints = (problem.message for problem in found if not problem.effect and target.minds(problem))
    return "; ".join(dict.fromkeys([*losses, *hints]))


def _loss_beside(node: ir.Node, outcomes: Mapping[ir.Node, Outcome]) -> str | None:
    """The loss of a neighbour's rewrite. A quantizer is repaired only after the integer layer next to it."""
    neighbours = (outcomes.get(other) for other in (*node.predecessors(), *node.successors()))
    return next((outcome.loss for outcome in neighbours if outcome and outcome.loss and not outcome.faults), None)


def _why_opset_stays(planner: Planner, problem: Problem) -> str:
    target = planner.context.target
    affected = problem.releases & target.releases
    for opset in range(min(planner.context.editor.opset - 1, schemas.NEWEST_OPSET), 0, -1):
        stamp = check.opset_problem("", opset, target)
        if stamp is None or not affected <= stamp.releases:
            return planner.obstacle(opset) or f"at opset {opset} the model would fare no better"
    return NO_REWRITE
