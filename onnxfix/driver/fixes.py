"""Turns a rewrite plan into the fixes that the report lists."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import onnx_ir as ir

from onnxfix.findings import Fix, Occurrence, SketchNode
from onnxfix.graph import label, op_name, stored_tensor
from onnxfix.legality import Effect, Problem
from onnxfix.legality.check import Located
from onnxfix.rewrite import Context
from onnxfix.rewrite.outcome import Outcome
from onnxfix.rewrite.planner import Plan


def made_by(plan: Plan, illegal: list[Located], context: Context) -> Iterator[Occurrence]:
    """The problems that the plan fixes, each with its fix. Call this before the plan is committed."""
    moved = Fix(f"Moved the model from opset {context.editor.opset} to {plan.opset}.")
    outcomes = {outcome.node: outcome for outcome in plan.outcomes}
    drawn: dict[tuple[str, Fix], Fix] = {}
    for node, problem in illegal:
        if problem.is_regional:
            continue
        if node is None:
            left, fix = plan.stamp.releases if plan.stamp else frozenset(), moved
        elif outcome := outcomes.get(node):
            left = frozenset(release for release, effect in outcome.faults.items() if effect >= problem.effect)
            fix = _fix_of(outcome, drawn) or moved
        else:  # in the subgraph of a node that was replaced
            continue
        if problem.effect and context.target.minds(cured := problem.within(problem.releases - left)):
            yield Occurrence(cured, label(node) if node else "", fix)
    reported = {node for node, problem in illegal if problem.effect}
    for outcome in plan.outcomes:
        if outcome.node not in reported and (collateral := _fix_of(outcome, drawn)):
            message = f"{op_name(outcome.node)} had to be rewritten for opset {plan.opset}"
            yield Occurrence(Problem("opset", message, Effect.HINT), label(outcome.node), collateral)


def _fix_of(outcome: Outcome, drawn: dict[tuple[str, Fix], Fix]) -> Fix | None:
    """The fix for one node. Equal fixes are reported together, so they share the first one's sketches."""
    if not (authors := outcome.authors):
        return Fix("Wrote it for the other opset.", caveat=outcome.caveat) if outcome.caveat else None
    names = tuple(author.name for author in authors)
    unfused = op_name(outcome.node) if outcome.loses_fusion else None
    fix = Fix(authors[0].summary, names, outcome.loss, caveat=outcome.caveat, unfused=unfused)
    if (key := (op_name(outcome.node), fix)) not in drawn:
        before, after = _sketches(outcome)
        drawn[key] = replace(fix, before=before, after=after)
    return drawn[key]


def _sketches(outcome: Outcome) -> tuple[tuple[SketchNode, ...], tuple[SketchNode, ...]]:
    """The node and its replacement, with values numbered and constants left out."""
    successors = {
        old: new
        for step in outcome.walk()
        if step.draft
        for old, new in zip(step.node.outputs, step.draft.outputs, strict=True)
        if new is not None
    }
    numbers: dict[ir.Value, str] = {}

    def name(value: ir.Value) -> str:
        while value in successors:
            value = successors[value]
        return numbers.setdefault(value, str(len(numbers)))

    def sketch(nodes: Iterable[ir.Node]) -> tuple[SketchNode, ...]:
        return tuple(
            SketchNode(
                op_name(node),
                tuple(name(value) for value in node.inputs if value is not None and stored_tensor(value) is None),
                tuple(map(name, node.outputs)),
            )
            for node in nodes
            if node.op_type != "Constant"
        )

    return sketch([outcome.node]), sketch(leaf.node for leaf in outcome.leaves)
