"""Chooses the model's opset: the one that leaves the fewest problems, with the smallest change."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import Editor, all_nodes, op_name
from onnxfix.graph.meta_keys import PINNED_NAMES
from onnxfix.legality import Effect, Problem, Release, check
from onnxfix.legality.check import Located
from onnxfix.legality.problems import worst_effects
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.cost import Cost
from onnxfix.rewrite.legalizer import Legalizer, kind_of
from onnxfix.rewrite.outcome import Outcome
from onnxfix.rewrite.pass_forms import Context

OLDEST_OPSET = 11
_LANDMARKS = (11, 13, 17, 19, 23)  # most versions of most operators are current in one of these opsets
# In a runtime that is probed, a search that fails is slow, and mostly fails at the next opset too.
_THOROUGH_OPSETS, _FEW_DEAD_ENDS = 2, 3


@dataclass
class Plan:
    opset: int
    outcomes: list[Outcome]
    legalizer: Legalizer
    stamp: Problem | None  # the problem with the opset number itself, if a release refuses it
    relabelled: Collection[ir.Node] = ()  # nodes that only need the new opset number

    @property
    def problems(self) -> list[Problem]:
        """The problems that remain once the plan is committed."""
        found = [problem for outcome in self.outcomes for leaf in outcome.leaves for problem in leaf.problems]
        return [self.stamp, *found] if self.stamp else found

    def commit(self, editor: Editor) -> None:
        if self.opset != editor.opset:
            editor.model.opset_imports[""] = self.opset
            editor.changed = True
        for node in self.relabelled:
            node.version = node.version if node.domain else self.opset
        with editor.batch():
            for outcome in self.outcomes:
                if outcome.draft:
                    editor.author = outcome.authors[0].name if outcome.authors else "opset"
                outcome.commit(editor, self.opset)
        self.legalizer.close()


class Planner:
    def __init__(
        self, context: Context, catalog: Catalog, found: Sequence[Located], earlier: Sequence[Problem] = ()
    ) -> None:
        """`found` is a survey of the model, and `earlier` are the problems that it began with."""
        self.context, self._catalog, self._found, self._earlier = context, catalog, found, earlier
        self._model, self._target, self._start = context.model, context.target, context.editor.opset
        self._health = worst_effects([*earlier, *(p for _, p in found if context.target.minds(p))])
        self._kinds = _distinct(self._model.graph)
        self._failures: Counter[ir.Node] = Counter()  # at how many opsets the search has left a fault
        # A pass may have fused nodes into an operator of a later opset, which is worth moving to.
        is_uniform = all(node.domain or node.version == self._start for node, *_ in self._kinds)
        self._spares_probes = is_uniform and any(knowledge.is_live for knowledge in self._target.knowledge)
        self._costly: set[ir.Node] = set()

    def allowing_loss(self) -> "Planner":
        options = replace(self.context.options, allow_lossy=True)
        return Planner(replace(self.context, options=options), self._catalog, self._found, self._earlier)

    def best(self, *, may_move: bool = True) -> Plan | None:
        """The plan for the cheapest opset, or None if no single opset fits all nodes."""
        candidates = self._candidates() if may_move else [self._start]
        while candidates:
            opset = self._cheapest(candidates) if len(candidates) > 1 else candidates[0]
            plan = self.plan(opset)
            # Costs come from one node of each kind, but a rewrite may fail on another node's weights.
            if not any(outcome.stuck for outcome in plan.outcomes):
                return plan
            plan.legalizer.close()
            candidates.remove(opset)
        return None

    def plan(self, opset: int) -> Plan:
        legalizer = self._legalizer(opset)
        stamp = check.opset_problem("", opset, self._target)
        relabelled = self._relabelled(legalizer, opset)
        outcomes = list(legalizer.settle_all(node for node in self._model.graph if node not in relabelled))
        return Plan(opset, outcomes, legalizer, stamp, relabelled)

    def obstacle(self, opset: int) -> str | None:
        """Why the model cannot move to an opset."""
        if PINNED_NAMES in self._model.meta:
            return "its training graphs are written for this opset"
        legalizer = self._legalizer(opset)
        outcomes = [legalizer.settle(node) for node, *_ in self._kinds]
        legalizer.close()
        reasons = dict.fromkeys(f"{o.stuck}, and {o.refusal}" if o.refusal else o.stuck for o in outcomes if o.stuck)
        return "; ".join(list(reasons)[:3]) or None

    def _relabelled(self, legalizer: Legalizer, opset: int) -> set[ir.Node]:
        """The nodes that have no problem, and mean the same at the opset. Only one node of each kind is examined."""
        troubled, found = {node for node, _ in self._found}, set[ir.Node]()
        for members in self._kinds:
            sound, op = [node for node in members if node not in troubled], op_name(members[0])
            if len(sound) > 1 and self._catalog.steps.only_relabel(op, sound[0].version or opset, opset):
                outcome = legalizer.settle(sound[0])
                found.update(sound if outcome.is_perfect and not outcome.draft else ())
        return found

    def _legalizer(self, opset: int) -> Legalizer:
        return Legalizer(self.context, self._catalog, opset)

    def _candidates(self) -> list[int]:
        if PINNED_NAMES in self._model.meta:
            return [self._start]
        oldest = min([OLDEST_OPSET, *(newest for _, _, newest in self._target.opset_bounds)])
        others = set(range(oldest, schemas.NEWEST_OPSET + 1)) - {self._start}
        if all(runtime.is_probed for runtime in self._target.runtimes):  # each opset costs a search, and questions
            others &= {*_LANDMARKS, *(bound for _, *bounds in self._target.opset_bounds for bound in bounds)}
        return [self._start, *sorted(others, key=lambda opset: (abs(opset - self._start), opset))]

    def _cheapest(self, candidates: list[int]) -> int:
        # Opsets that the target loads come first, so that the others exceed the lowest cost at once.
        ordered = sorted(candidates, key=lambda opset: next(self._costs(opset))._replace(distance=0))
        best, lowest = ordered[0], None
        for opset in ordered:
            for cost in self._costs(opset):
                if lowest is not None and cost >= lowest:
                    break
            else:
                best, lowest = opset, cost
        return best

    def _costs(self, opset: int) -> Iterator[Cost]:
        """The running cost of an opset as each kind of node is added."""
        target, worst = self._target, dict[Release, Effect]()
        totals: Counter[str] = Counter(distance=abs(opset - self._start))
        if problem := check.opset_problem("", opset, target):
            worst = dict.fromkeys(problem.releases & target.releases, problem.effect)
            totals.update(refusing=len(worst), overshoot=bool(worst) * max(0, opset - self._start))

        def cost() -> Cost:
            totals["unmet"] = sum(effect for release, effect in worst.items() if target.forbids(effect, release))
            totals["harmed"] = sum(effect > self._health.get(release, 0) for release, effect in worst.items())
            totals["unusable"] = sum(effect >= Effect.WRONG for effect in worst.values())
            whole = Cost(**totals)
            # Each node at another opset costs new probes, which a smaller graph does not pay for.
            return whole._replace(lossy=min(whole.lossy, 1), unfused=0, added=0) if self._spares_probes else whole

        yield cost()
        thorough, brief = self._legalizer(opset), Legalizer(self.context, self._catalog, opset, _FEW_DEAD_ENDS)
        # The nodes that were costly at an earlier opset come first, so that a worse opset is abandoned soon.
        for members in sorted(self._kinds, key=lambda members: members[0] not in self._costly):
            node, count = members[0], len(members)
            legalizer = brief if self._failures[node] >= _THOROUGH_OPSETS else thorough
            outcome = legalizer.settle(node)
            is_free = outcome.is_perfect and not outcome.draft
            own = None if is_free else legalizer.cost(outcome)._replace(added=outcome.growth)
            legalizer.close()
            self._failures[node] += bool(outcome.faults)
            if own and self._spares_probes and (own.faults or own.lossy):
                self._costly.add(node)
            if own:
                for release, effect in outcome.faults.items():
                    worst[release] = max(effect, worst.get(release, effect))
                totals.update({field: count * amount for field, amount in own._asdict().items()})
                yield cost()


def _distinct(graph: ir.Graph) -> list[list[ir.Node]]:
    """Group the nodes that rewrites treat alike."""
    kinds: dict[Hashable, list[ir.Node]] = {}
    for node in all_nodes(graph):
        kinds.setdefault(kind_of(node), []).append(node)
    return list(kinds.values())
