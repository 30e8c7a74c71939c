"""One repair from start to end, in memory: structure, types, patterns and nodes, then the header."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.errors import DamagedFunction, Unsupported
from onnxfix.findings import Fix, Occurrence, SketchNode
from onnxfix.graph import all_nodes, label, op_name, origin, schemas, stored_tensor
from onnxfix.graph.inference import infer_graph, restore_declarations, set_declarations_aside
from onnxfix.graph.inlining import InlinedFunctions
from onnxfix.rewrite import Context, Defect, ModelPass, Stage
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.legalizer import Outcome
from onnxfix.rewrite.planner import Plan, Planner
from onnxfix.targets import Effect, Problem, Runtime, legality

_MOST_ROUNDS = 4
_NO_REWRITE = "onnxfix knows no rewrite for it"
_CUSTOM_OPERATOR = "only the library that defines it can run it; register that library, or give onnxfix a pass for it"


@dataclass(frozen=True)
class Log:
    """What a run of the pipeline saw and did."""

    changed: bool
    before: list[Occurrence]
    fixed: list[Occurrence]
    remaining: list[Occurrence]
    authors: dict[str, str]  # value name -> the pass that rewrote its producer
    block_size: int | None


def run(context: Context, catalog: Catalog, *, allow_lossy: bool) -> Log:
    """Repair `context.model` in place. If the log says that nothing changed, keep the source instead."""
    return _Pipeline(context, catalog, allow_lossy).run()


class _Pipeline:
    def __init__(self, context: Context, catalog: Catalog, allow_lossy: bool) -> None:
        self.context, self.catalog, self.allow_lossy = context, catalog, allow_lossy
        self.editor, self.model, self.target = context.editor, context.model, context.target
        self.before: list[Occurrence] = []
        self.fixed: list[Occurrence] = []
        self.unmended: dict[Stage, list[Occurrence]] = {}
        self.block_size: int | None = None
        self.veto: str | None = None  # why the file has to stay as it is

    def run(self) -> Log:
        self._stage(Stage.STRUCTURE)
        if self.veto:
            return self._unchanged(self.veto)
        self._type_model()
        try:
            functions = InlinedFunctions(self.editor)
        except DamagedFunction as damage:
            return self._beyond_repair(str(damage))
        infer_graph(self.model.graph)
        self._stage(Stage.TYPES)
        self._stage(Stage.PATTERNS)
        illegal = self._survey()
        self.before += [
            Occurrence(p, label(node) if node else "") for node, p in illegal if not (node and origin(node))
        ]
        for _ in range(_MOST_ROUNDS):
            if not illegal and not self._has_foreign_nodes():
                break
            plan = self._planner(illegal, self.allow_lossy).best()
            if plan is None:
                return self._abandoned(illegal)
            self._commit(plan, illegal)
            mended_more = self._stage(Stage.PATTERNS)
            known, illegal = {problem.message for _, problem in illegal}, self._survey()
            # A rewrite can make its neighbour illegal, where a quirk depends on a node's producer.
            if not mended_more and all(problem.message in known for _, problem in illegal):
                break
        if self._has_foreign_nodes():
            return self._abandoned(illegal)
        if self.editor.changed:
            self.editor.tidy()
            self._stage(Stage.TIDY)
            self.editor.tidy()
            illegal = self._survey()
        # A model pass has said more precisely what is wrong with these nodes.
        reported = {o.where for found in self.unmended.values() for o in found if o.problem.effect == Effect.FAILS}
        remaining = [
            o for o in self._explained(illegal) if not (o.where and o.where in reported and o.reason == _NO_REWRITE)
        ]
        authors = {
            value.name: source.author
            for node in all_nodes(self.model.graph)
            if (source := origin(node))
            for value in node.outputs
            if value.name
        }
        functions.restore()
        self._stage(Stage.HEADER)
        restore_declarations(self.model.graph)
        remaining = [occurrence for found in self.unmended.values() for occurrence in found] + remaining
        return Log(self.editor.changed, self.before, self.fixed, remaining, authors, self.block_size)

    def _type_model(self) -> None:
        imports = self.model.opset_imports
        imports.setdefault("", 1 if any(not node.domain for node in all_nodes(self.model.graph)) else 13)
        for node in all_nodes(self.model.graph):
            node.version = imports.get(node.domain, 1)
        set_declarations_aside(self.model.graph)

    def _stage(self, stage: Stage) -> bool:
        """Run a stage's passes, and tell whether they mended anything."""
        seen = {(problem, where) for problem, where, *_ in self.unmended.get(stage, ())}
        self.unmended[stage] = []
        mended_any = False
        for model_pass in self.catalog.at(stage):
            self.editor.author, mended = model_pass.name, False
            for defect in model_pass.find(self.context):
                if self.target.minds(defect.problem):
                    if (defect.problem, defect.where) not in seen:
                        self.before.append(Occurrence(defect.problem, defect.where))
                    mended |= self._mend(model_pass, defect)
            if mended and stage in (Stage.TYPES, Stage.PATTERNS):
                infer_graph(self.model.graph)
            mended_any |= mended
        return mended_any

    def _mend(self, model_pass: ModelPass, defect: Defect) -> bool:
        self.block_size = self.block_size or defect.needs_block_size
        try:
            if defect.mend is None:
                raise Unsupported(defect.reason or _NO_REWRITE)
            if defect.loss and not self.allow_lossy:
                raise Unsupported(_needs_flag(defect.loss))
            defect.mend()
        except Unsupported as refusal:
            self.unmended[model_pass.stage].append(Occurrence(defect.problem, defect.where, reason=str(refusal)))
            if defect.is_forced:
                self.veto = f"nothing can be repaired while {defect.problem.message}"
            return False
        self.editor.changed = True
        fix = Fix(defect.description or model_pass.summary, (model_pass.name,), defect.loss)
        self.fixed.append(Occurrence(defect.problem, defect.where, fix))
        return True

    def _survey(self) -> list[tuple[ir.Node | None, Problem]]:
        """The problems that the target minds: the opset's own, which has no node, and each node's."""
        opset = self.editor.opset
        stamp = legality.opset_problem("", opset, self.target.max_opset)
        found: list[tuple[ir.Node | None, Problem]] = [(None, stamp)] if stamp else []
        for node in all_nodes(self.model.graph):
            written_for = opset if node.domain else node.version or opset
            found += [(node, problem) for problem in legality.problems(node, written_for)]
        return [(node, problem) for node, problem in found if self.target.minds(problem)]

    def _has_foreign_nodes(self) -> bool:
        """Whether a model pass has left nodes that are written for another opset than the model's."""
        return any(not node.domain and node.version != self.editor.opset for node in all_nodes(self.model.graph))

    def _planner(self, illegal: list[tuple[ir.Node | None, Problem]], allow_lossy: bool) -> Planner:
        problems = {problem for _, problem in illegal} | {occurrence.problem for occurrence in self.before}
        health: dict[Runtime, Effect] = {
            runtime: problem.effect
            for problem in sorted(problems, key=lambda p: p.effect)
            for runtime in problem.runtimes
        }
        return Planner(self.model, self.catalog, self.target, health, allow_lossy=allow_lossy)

    def _commit(self, plan: Plan, illegal: list[tuple[ir.Node | None, Problem]]) -> None:
        moved = f"Moved the model from opset {self.editor.opset} to {plan.opset}."
        outcomes = {outcome.node: outcome for outcome in plan.outcomes}
        stamp = legality.opset_problem("", plan.opset, self.target.max_opset)
        reported = set()
        for node, problem in illegal:
            if node is None:
                left, fix = stamp.runtimes if stamp else frozenset(), Fix(moved)
            elif outcome := outcomes.get(node):
                left = frozenset(runtime for runtime, effect in outcome.faults.items() if effect >= problem.effect)
                fix = _fix_of(outcome) or Fix(moved)
                reported.add(node)
            else:  # in the subgraph of a node that was replaced
                continue
            if self.target.minds(cured := problem.within(problem.runtimes - left)):
                self.fixed.append(Occurrence(cured, label(node) if node else "", fix))
        for outcome in plan.outcomes:
            if outcome.node not in reported and (collateral := _fix_of(outcome)):
                message = f"{op_name(outcome.node)} had to be rewritten for opset {plan.opset}"
                problem = Problem("opset", message, Effect.HINT)
                self.fixed.append(Occurrence(problem, label(outcome.node), collateral))
        plan.commit(self.editor)

    def _explained(self, illegal: list[tuple[ir.Node | None, Problem]]) -> Iterator[Occurrence]:
        """Each remaining problem with the reason that it remains."""
        if not illegal:
            return
        planner = self._planner(illegal, self.allow_lossy)
        staying = planner.plan(self.editor.opset)
        lossy = None if self.allow_lossy else self._planner(illegal, allow_lossy=True).best()
        exact_outcomes = {outcome.node: outcome for outcome in staying.outcomes}
        lossy_outcomes = {outcome.node: outcome for outcome in lossy.outcomes} if lossy else {}
        loss = next((outcome.loss for outcome in lossy_outcomes.values() if outcome.loss), None)
        for node, problem in illegal:
            if node is None:
                reason = _needs_flag(loss) if lossy and loss and lossy.opset < self.editor.opset else None
                reason = reason or self._why_opset_stays(planner, problem)
            else:
                exact, better = exact_outcomes.get(node), lossy_outcomes.get(node)
                if exact and better and better.loss and better.improves_on(exact):
                    reason = _needs_flag(better.loss)
                else:
                    is_custom = problem.kind in ("unknown-operator", "not-standard") and legality.is_custom(node)
                    reason = (exact and exact.refusal) or (_CUSTOM_OPERATOR if is_custom else _NO_REWRITE)
            yield Occurrence(problem, label(node) if node else "", reason=reason)
        for plan in filter(None, (staying, lossy)):
            plan.legalizer.close()

    def _why_opset_stays(self, planner: Planner, problem: Problem) -> str:
        affected = problem.runtimes & self.target.runtimes
        for opset in range(min(self.editor.opset - 1, schemas.NEWEST_OPSET), 0, -1):
            stamp = legality.opset_problem("", opset, self.target.max_opset)
            if stamp is None or not affected <= stamp.runtimes:
                return planner.obstacle(opset) or f"at opset {opset} the model would fare no better"
        return _NO_REWRITE

    def _abandoned(self, illegal: list[tuple[ir.Node | None, Problem]]) -> Log:
        obstacle = self._planner(illegal, self.allow_lossy).obstacle(self.editor.opset)
        return self._unchanged(f"the repaired nodes fit no single opset: {obstacle}")

    def _beyond_repair(self, damage: str) -> Log:
        if not any(occurrence.problem.kind == "damaged" for occurrence in self.before):
            self.before.append(Occurrence(Problem("damaged", "a function is damaged"), ""))
        return self._unchanged(damage)

    def _unchanged(self, reason: str) -> Log:
        """Give up every repair. What had no repair anyway keeps its own reason."""
        own = {(o.problem, o.where): o.reason for found in self.unmended.values() for o in found}
        remaining = [o._replace(reason=own.get((o.problem, o.where), reason)) for o in self.before]
        return Log(False, self.before, [], remaining, {}, self.block_size)


def _needs_flag(loss: str) -> str:
    return f"the repair needs --allow-lossy: {loss}"


def _fix_of(outcome: Outcome) -> Fix | None:
    if not (authors := outcome.authors):
        return Fix("Wrote it for the other opset.", caveat=outcome.caveat) if outcome.caveat else None
    names = tuple(author.name for author in authors)
    return Fix(authors[0].summary, names, outcome.loss, *_sketches(outcome), caveat=outcome.caveat)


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
                node.op_type,
                tuple(name(value) for value in node.inputs if value is not None and stored_tensor(value) is None),
                tuple(map(name, node.outputs)),
            )
            for node in nodes
            if node.op_type != "Constant"
        )

    return sketch([outcome.node]), sketch(leaf.node for leaf in outcome.leaves)
