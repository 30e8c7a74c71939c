"""Edits to a region of the graph that are kept only if the whole graph is no worse off."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from onnxfix.graph import all_nodes, op_name
from onnxfix.graph.inference import infer_graph, inference_error
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.planner import Planner
from onnxfix.rewrite.rules import Context
from onnxfix.targets import Effect, Problem, Runtime, legality
from onnxfix.targets.problems import worst_effects

_Argument = TypeVar("_Argument")


class Transaction:
    """Both sides are judged as they would be once single nodes are rewritten, since an edit may count on that."""

    def __init__(self, context: Context, catalog: Catalog) -> None:
        self._context, self._catalog = context, catalog
        self._cured: list[Problem] = []
        self._undo: Callable[[], None] | None = None

    def apply(self, cured: Problem, edit: Callable[[_Argument], object], argument: _Argument) -> None:
        is_at_its_worst = cured.effect == Effect.FAILS and cured.runtimes >= self._context.target.runtimes
        if not (self._cured or self._undo or is_at_its_worst):
            self._undo = self._context.editor.checkpoint()
        edit(argument)
        self._cured.append(cured)

    def settle(self) -> str | None:
        """Keep the edits, or undo them and say what harm they would have done."""
        if not self._cured:
            return None
        infer_graph(self._context.model.graph)
        if self._undo is None or not self._harm(self._cured, after := self._outlook()):
            return None
        redo = self._context.editor.checkpoint()
        self._undo()
        if not (harm := self._harm(self._cured + self._outlook(), after)):
            redo()
        return harm

    def _outlook(self) -> list[Problem]:
        """The problems that would remain."""
        model, target = self._context.model, self._context.target
        self._context.editor.tidy()
        located = [(node, problem) for node, problem in legality.survey(model, target) if target.minds(problem)]
        found = [problem for _, problem in located]
        if found and (plan := Planner(self._context, self._catalog, located).best()):
            found = plan.problems
            plan.legalizer.close()
        broken = (node for node in all_nodes(model.graph) if inference_error(node))
        return found + [Problem("damaged", f"{op_name(node)} cannot take its inputs") for node in broken]

    def _harm(self, before: list[Problem], after: list[Problem]) -> str | None:
        was = worst_effects(before)
        stranded_before, stranded_after = _stranded(before), _stranded(after)
        for problem in after:
            for runtime in problem.runtimes & self._context.target.runtimes:
                effect = was.get(runtime, Effect.HINT)
                strands_more = problem.effect == Effect.STRANDED and stranded_after[runtime] > stranded_before[runtime]
                if problem.effect > effect or (problem.effect == effect and strands_more):
                    return problem.message
        return None


def _stranded(problems: list[Problem]) -> Counter[Runtime]:
    return Counter(runtime for p in problems if p.effect == Effect.STRANDED for runtime in p.runtimes)
