"""Edits to a region of the graph that are kept only if the whole graph is no worse off."""

from collections.abc import Callable
from typing import TypeVar

from onnxfix.graph import all_nodes, op_name
from onnxfix.graph.inference import infer_graph, inference_error
from onnxfix.legality import Effect, Problem, check
from onnxfix.rewrite import cost
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.pass_forms import Context
from onnxfix.rewrite.planner import Planner

_Argument = TypeVar("_Argument")


class Transaction:
    """Compares the model before and after the edits as it would be after node rewrites, which an edit may rely on."""

    def __init__(self, context: Context, catalog: Catalog) -> None:
        self._context, self._catalog = context, catalog
        self._cured: list[Problem] = []
        self._undo: Callable[[], None] | None = None

    def apply(self, cured: Problem, edit: Callable[[_Argument], object], argument: _Argument) -> None:
        fails_everywhere = cured.effect == Effect.FAILS and cured.releases >= self._context.target.releases
        if not (self._cured or self._undo or fails_everywhere):
            self._undo = self._context.editor.checkpoint()
        edit(argument)
        self._cured.append(cured)

    def settle(self) -> str | None:
        """Keep the edits, or undo them and say what harm they would have done."""
        if not self._cured:
            return None
        target = self._context.target
        infer_graph(self._context.model.graph)
        if self._undo is None or not cost.harm(self._cured, self._remaining_problems(at_any_opset=False), target):
            return None  # trying every opset takes far longer, and the best one is no worse than the model's own
        if not cost.harm(self._cured, after := self._remaining_problems(), target):
            return None
        redo = self._context.editor.checkpoint()
        self._undo()
        if not (harm := cost.harm(self._cured + self._remaining_problems(), after, target)):
            redo()
        return harm

    def _remaining_problems(self, *, at_any_opset: bool = True) -> list[Problem]:
        """The problems that would remain after the node rewrites."""
        model, target = self._context.model, self._context.target
        self._context.editor.tidy()
        located = [(node, problem) for node, problem in check.survey(model, target) if target.minds(problem)]
        found = [problem for _, problem in located]
        may_move = at_any_opset and not any(one.is_live for one in target.knowledge)  # each opset costs new probes
        if found and (plan := Planner(self._context, self._catalog, located).best(may_move=may_move)):
            found = plan.problems
            plan.legalizer.close()
        broken = (node for node in all_nodes(model.graph) if inference_error(node))
        return found + [Problem("damaged", f"{op_name(node)} cannot take its inputs") for node in broken]
