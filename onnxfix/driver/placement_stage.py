"""Removes copies between host and device. A remedy is kept only if it lowers the cost of the whole graph."""

from collections import Counter
from collections.abc import Callable, Iterator

from onnxfix.driver import placement_reasons
from onnxfix.errors import trace
from onnxfix.findings import Fix, Occurrence, Transfer
from onnxfix.graph import op_name
from onnxfix.graph.inference import infer_graph
from onnxfix.legality import Effect, Problem, Release, placement
from onnxfix.legality.check import Located
from onnxfix.legality.kinds import CONTROL_FLOW, COPY
from onnxfix.rewrite import Context, Remedy, Stage
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.cost import Cost
from onnxfix.rewrite.fixed_point import fixed_point

_SIDE_EFFECT = Fix("It went with the other repairs.")


class Survey:
    """A model's problems: those of single nodes, and those of the graph's placement."""

    def __init__(self, context: Context, found: list[Located]) -> None:
        self.found, self._target = found, context.target
        self.layouts = placement.layouts(context.model, context.target.releases, found)
        self.crossings = [crossing for layout in self.layouts for crossing in layout.crossings]

    @property
    def problems(self) -> list[Problem]:
        return [*(problem for _, problem in self.found), *(crossing.problem for crossing in self.crossings)]

    @property
    def cost(self) -> Cost:
        effects: Counter[Effect] = Counter()
        for problem in self.problems:
            if problem.kind not in (COPY, CONTROL_FLOW):
                effects[problem.effect] += len(problem.releases & self._target.releases)
        crossings = sum(len(layout.releases) * layout.weight for layout in self.layouts)
        unusable = effects[Effect.FAILS] + effects[Effect.WRONG]
        return Cost(unusable=unusable, faults=effects[Effect.STRANDED], transfers=crossings)

    def copies(self) -> tuple[Transfer, ...]:
        """The predicted copies, in the release that has the most."""
        return tuple(
            Transfer(
                placement.name_of(copy),
                copy.to_device,
                op_name(copy.source.node) if copy.source else None,
                tuple(dict.fromkeys(op_name(reader.node) for reader, _ in copy.readers)),
            )
            for copy in max((layout.forecast.copies for layout in self.layouts), key=len, default=[])
        )

    def occurrences(self) -> Iterator[Occurrence]:
        """The placement problems to report. A tolerated copy is listed only if the user named that runtime."""
        for layout in self.layouts:
            explain, is_named = placement_reasons.Obstacles(layout), not layout.releases.isdisjoint(self._target.strict)
            for crossing in layout.crossings:
                if crossing.problem.effect or is_named:
                    yield Occurrence(crossing.problem, crossing.where, reason=explain(crossing))


class Placing:
    def __init__(self, context: Context, catalog: Catalog, settle: Callable[[], list[Located] | None]) -> None:
        """`settle` legalizes the nodes that a remedy added, and returns their problems, or None if it cannot."""
        self._context, self._settle = context, settle
        self._remedies = [found for found in catalog.stages[Stage.PLACEMENT] if isinstance(found, Remedy)]
        self._cures: dict[tuple[str, str], Remedy] = {}

    def improve(self, survey: Survey) -> Survey:
        """Apply the remedies until none helps, since moving one value to the device can cause another copy."""
        return fixed_point(self._try_each_remedy, survey)

    def _try_each_remedy(self, start: Survey) -> tuple[Survey, bool]:
        survey = start
        for remedy in self._remedies:
            for index in range(len(survey.layouts)):
                if index < len(survey.layouts) and survey.layouts[index].has_unwanted_traffic:
                    survey = self._tried(remedy, survey, survey.layouts[index])
        return survey, survey is not start

    def fixed(self, earlier: list[placement.Crossing], last: Survey) -> Iterator[Occurrence]:
        left: dict[tuple[str, str], set[Release]] = {}
        for crossing in last.crossings:
            left.setdefault(_key(crossing), set()).update(crossing.problem.releases)
        for crossing in earlier:
            problem, seen = crossing.problem, left.setdefault(_key(crossing), set())
            if problem.effect and (cured := problem.releases - seen):
                seen.update(cured)
                cure = self._cures.get(_key(crossing))
                fix = Fix(cure.summary, (cure.name,)) if cure else _SIDE_EFFECT
                yield Occurrence(problem.within(cured), crossing.where, fix)

    def _tried(self, remedy: Remedy, before: Survey, layout: placement.Layout) -> Survey:
        editor = self._context.editor
        undo, was_changed = editor.checkpoint(), editor.changed
        editor.author, editor.changed = remedy.name, False
        remedy.apply(editor, layout)
        if not editor.changed:
            editor.changed = was_changed
            return before
        editor.tidy()
        infer_graph(editor.model.graph)
        after = None if (found := self._settle()) is None else Survey(self._context, found)
        if after is None or after.cost >= before.cost:
            trace(f"{remedy.name} was undone: {after.cost if after else 'no opset'} is no better than {before.cost}")
            undo()
            return before
        gone = set(map(_key, before.crossings)) - set(map(_key, after.crossings))
        self._cures |= dict.fromkeys(gone, remedy)
        return after


def _key(crossing: placement.Crossing) -> tuple[str, str]:
    return crossing.problem.message, crossing.where
