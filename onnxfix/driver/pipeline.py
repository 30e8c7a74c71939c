"""One repair from start to end, in memory. `passes.STAGES` gives the order of the passes."""

import onnx_ir as ir

from onnxfix.driver import advice, fixes, reasons
from onnxfix.driver.log import Log
from onnxfix.driver.placement_stage import Placing, Survey
from onnxfix.driver.stages import Stages
from onnxfix.errors import DamagedFunction
from onnxfix.findings import Fix, Occurrence, first_sound_version
from onnxfix.graph import all_nodes, freezing, label, origin, size_names
from onnxfix.graph.inference import Declaration, declare, infer_graph, restore_declarations, set_declarations_aside
from onnxfix.graph.inlining import InlinedFunctions
from onnxfix.graph.size_folding import fold_sizes
from onnxfix.graph.values import spelled
from onnxfix.legality import RUNTIMES, STANDARD, Effect, Problem, check, placement
from onnxfix.legality.check import Located
from onnxfix.legality.kinds import CHOSEN_OUTPUT
from onnxfix.rewrite import Context, Stage
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.fixed_point import fixed_point
from onnxfix.rewrite.planner import Planner

__all__ = ["Log", "run"]

_DYNAMIC_INPUT = Problem("frozen-shape", "an input had dynamic sizes", Effect.HINT)
_FROZEN_VALUE = Problem("frozen-value", "an input was to be a constant", Effect.HINT)
_CHOSEN_OUTPUT = Problem(CHOSEN_OUTPUT, "a tensor was to be an output", Effect.HINT)
ASKED_FOR = (_DYNAMIC_INPUT, _FROZEN_VALUE, _CHOSEN_OUTPUT)  # by an option; no fault is behind these
# The model may already work on these runtimes, so the report says if a repair for another one breaks that.
_ALSO_CHECKED = [runtime for name, runtime in RUNTIMES.items() if runtime.is_portable or name == STANDARD.runtime]


def run(context: Context, catalog: Catalog) -> Log:
    """Repair `context.model` in place. If the log says that nothing changed, keep the source instead."""
    log = _Pipeline(context, catalog).run()
    # If another pass repairs the node, no finding says that the user's own pass has a bug.
    unreported = (e for e in context.pass_errors.values() if not any(e in (o.reason or "") for o in log.remaining))
    log.notes = tuple(f"The repair went on after {error}." for error in unreported)
    if count := len(context.target.ranks):
        log.notes += (
            f"The ranks of {count} tensors come from runs of the original, and must hold for your inputs too.",
        )
    return log


class _Pipeline:
    def __init__(self, context: Context, catalog: Catalog) -> None:
        self.context, self.catalog = context, catalog
        self.editor, self.model, self.target = context.editor, context.model, context.target
        self.log = Log()
        self.stages = Stages(context, catalog, self.log)

    def run(self) -> Log:
        self.stages.run(Stage.STRUCTURE)
        if self.stages.veto:
            return self._unchanged(self.stages.veto)
        self._set_node_versions()
        try:
            functions = InlinedFunctions(self.editor)
        except DamagedFunction as damage:
            return self._beyond_repair(str(damage))
        self._declare_ranks()
        self._fold_frozen_values()
        self._freeze_shapes()
        size_names.tell_apart(self.model.graph)
        infer_graph(self.model.graph)
        self.stages.run(Stage.TYPES)
        if self.stages.veto:
            return self._unchanged(self.stages.veto)
        # Count the copies now, since unpacking a vendor's layout removes them before the survey.
        has_own_nodes = any(node.domain for node in self.model.graph)
        copies_as_saved = Survey(self.context, []).copies() if has_own_nodes else ()
        is_unpacked = self.stages.run(Stage.PATTERNS)
        first = settled = Survey(self.context, self._survey())
        for node, problem in first.found:
            if not (node and origin(node)):
                self.log.found(Occurrence(problem, label(node) if node else ""), self.target)
        for crossing in first.crossings:
            self.log.found(Occurrence(crossing.problem, crossing.where), self.target)
        self.log.copies_before = copies_as_saved if is_unpacked and has_own_nodes else first.copies()
        self.log.problems_before.update(self._traffic_after_an_upgrade(first.found))

        found = fixed_point(self._rewrite_nodes, first.found)
        if self._has_mixed_opsets():
            obstacle = self._planner(found).obstacle(self.editor.opset)
            return self._unchanged(f"the repaired nodes fit no single opset: {obstacle}")
        if self.editor.changed:
            settled = Survey(self.context, self._tidied() if found is first.found else found)
        placing = Placing(self.context, self.catalog, self._settle)
        last = placing.improve(settled)
        self.log.fixed += placing.fixed([*first.crossings, *settled.crossings], last)
        self.log.copies_after = last.copies()

        illegal = self._illegal(last.found)
        explained = list(reasons.explain(illegal, self._planner(last.found), self.stages.unmended)) if illegal else []
        explained += [*self._hints(last.found), *last.occurrences()]
        for node in all_nodes(self.model.graph):
            if name := next((value.name for value in node.outputs if value.name), None):
                self.log.labels[name] = label(node)
            if source := origin(node):
                self.log.authors |= {value.name: source.author for value in node.outputs if value.name}

        explained = advice.with_options_to_add(explained, self.stages.unmended, self.model.graph, self.target)
        functions.restore()
        self.stages.run(Stage.HEADER)
        restore_declarations(self.model.graph)
        self.log.changed, self.log.remaining = self.editor.changed, self.stages.unmended + explained
        self.log.problems_after = set(last.problems) | self.stages.left
        return self.log

    def _set_node_versions(self) -> None:
        imports = self.model.opset_imports
        imports.setdefault("", 1 if any(not node.domain for node in all_nodes(self.model.graph)) else 13)
        for node in all_nodes(self.model.graph):
            node.version = imports.get(node.domain, 1)
        set_declarations_aside(self.model.graph)

    def _declare_ranks(self) -> None:
        ranks = dict(self.target.ranks)
        for value in (value for node in self.model.graph for value in node.outputs if value.name in ranks):
            declare(value, Declaration(value.type, ir.Shape([None] * ranks[value.name or ""])))

    def _fold_frozen_values(self) -> None:
        """The model comes with these options applied already."""
        options = self.context.options
        if options.freeze_values:
            self.editor.author = "freeze-value"
            infer_graph(self.model.graph)
            fold_sizes(self.editor, options.freeze_values)
        for name in options.freeze_values:
            self.log.fixed.append(Occurrence(_FROZEN_VALUE, name, Fix("Stored it, and folded what follows from it.")))
        for value in self.model.graph.outputs if options.outputs else ():
            self.log.fixed.append(Occurrence(_CHOSEN_OUTPUT, value.name or "", Fix("Kept only what it needs.")))
        self.editor.changed |= bool(options.freeze_values or options.outputs)

    def _freeze_shapes(self) -> None:
        if shapes := freezing.frozen_inputs(self.model.graph, self.context.options.freeze_shapes):
            self.editor.author = "freeze-shape"
            infer_graph(self.model.graph)
            freezing.freeze(self.editor, shapes)
            for value, shape in shapes.items():
                fix = Fix(f"Fixed it at {spelled(shape)}, and folded what follows from that.")
                self.log.fixed.append(Occurrence(_DYNAMIC_INPUT, value.name or "", fix))

    def _traffic_after_an_upgrade(self, found: list[Located]) -> list[Problem]:
        """Placement problems in later releases, which must not be recommended as needing no repair."""
        if not (sound := first_sound_version(self.log.problems_before, self.target)):
            return []
        later = frozenset().union(*(runtime.releases(first=sound) for runtime in self.target.runtimes))
        own = later - self.target.releases
        return [one.problem for layout in placement.layouts(self.model, own, found) for one in layout.crossings]

    def _rewrite_nodes(self, found: list[Located]) -> tuple[list[Located], bool]:
        """Rewrite the illegal nodes once. Returns a survey of the result, and whether it has problems that are new."""
        illegal = self._illegal(found)
        plan = self._planner(found).best() if illegal or self._has_mixed_opsets() else None
        if plan is None:
            return found, False
        self.log.fixed += fixes.made_by(plan, illegal, self.context)
        predicted = {(o.node, p.message) for o in plan.outcomes if not o.draft for p in o.problems}
        plan.commit(self.editor)
        mended_more = self.stages.run(Stage.PATTERNS)
        found = self._tidied() if self.editor.changed else found
        # A rewrite can make its neighbour illegal, where a quirk depends on several nodes.
        # Also, once the new nodes are checked one by one, another opset may leave fewer of them illegal.
        return found, mended_more or any(n and (n, p.message) not in predicted for n, p in self._illegal(found))

    def _settle(self) -> list[Located] | None:
        """Legalize the nodes that a placement remedy added, and survey the result. None if that is impossible."""
        if (plan := self._planner(self._survey()).best()) is None:
            return None
        plan.commit(self.editor)
        return self._tidied()

    def _tidied(self) -> list[Located]:
        self.editor.tidy()
        self.stages.run(Stage.TIDY)
        self.editor.tidy()
        return self._survey()

    def _survey(self) -> list[Located]:
        return list(check.survey(self.model, self.target, also=_ALSO_CHECKED))

    def _illegal(self, found: list[Located]) -> list[Located]:
        return [(node, problem) for node, problem in found if problem.effect and self.target.minds(problem)]

    def _hints(self, found: list[Located]) -> list[Occurrence]:
        """The problems that are only hints. They are reported, but cause no rewrite."""
        mild = ((node, problem) for node, problem in found if not problem.effect and self.target.minds(problem))
        return [Occurrence(problem, label(node) if node else "") for node, problem in mild]

    def _has_mixed_opsets(self) -> bool:
        """Whether a model pass has left nodes that are written for another opset than the model's."""
        return any(not node.domain and node.version != self.editor.opset for node in all_nodes(self.model.graph))

    def _planner(self, found: list[Located]) -> Planner:
        return Planner(self.context, self.catalog, found, [occurrence.problem for occurrence in self.log.before])

    def _beyond_repair(self, damage: str) -> Log:
        if not any(occurrence.problem.kind == "damaged" for occurrence in self.log.before):
            self.log.found(Occurrence(Problem("damaged", "a function is damaged", Effect.FAILS), ""), self.target)
        return self._unchanged(damage)

    def _unchanged(self, reason: str) -> Log:
        """Abandon the whole repair. A problem that had no repair anyway keeps its own reason."""
        log, own = self.log, {(o.problem, o.where): o.reason for o in self.stages.unmended}
        log.fixed, log.problems_after, log.copies_after = [], log.problems_before, log.copies_before
        log.remaining = [o._replace(reason=own.get((o.problem, o.where), reason)) for o in log.before]
        return log
