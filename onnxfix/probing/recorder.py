"""A prober that notes the traits of each form that it is asked about, for a profile."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph.nodes import replaced
from onnxfix.legality import Effect, forms
from onnxfix.legality.knowledge import Answer
from onnxfix.probing.corpus import Case
from onnxfix.probing.induction import Trial
from onnxfix.probing.prober import Prober
from onnxfix.probing.probes import digest, nodes_of
from onnxfix.probing.samples import Samples

_FEW = 6


class _Question(NamedTuple):
    case: Case
    nodes: list[tuple[str, Trial]]  # by operator. The last one is the subject, and the others make its operands.


class Recorder(Prober):
    """One node stands for all that have its traits, unless a case is studied by its values."""

    def begin(self, case: Case, model: ir.Model, samples: Samples, *, by_values: bool) -> None:
        self.samples, self._case, self.presumes = samples, case, False
        has_values = by_values and case.expected and not self.is_slow
        self._values = digest([case.model.SerializeToString(), case.expected]) if has_values else None
        self._op_type = model.graph[-1].op_type
        self._expected = dict(zip(model.graph.outputs, case.expected or (), strict=False))

    @property
    def defers(self) -> bool:
        """A provider names the nodes that it declines, so one session serves many."""
        return self.is_slow or self._runner.runtime.has_fallback

    def form(self, node: ir.Node, opset: int) -> Hashable:
        traits = forms.operator_of(node, opset), tuple(sorted(forms.traits_of(node, opset)))
        is_known = self._values and traits in self._questions and self._questions[traits].case is not self._case
        return (traits, self._values) if is_known else traits

    def answer(self, node: ir.Node, opset: int) -> Answer:
        if (form := self.form(node, opset)) not in self._questions:
            nodes = [(forms.operator_of(one, opset), Trial.of(one, opset)) for one in nodes_of(node)]
            self._questions[form] = _Question(self._case, nodes)
            for value in node.outputs:
                original = replaced(value)
                if original in self._expected and node.op_type == self._op_type:  # other rewrites may be lossy
                    self.samples.set(value, self._expected[original])
        return super().answer(node, opset)

    def trials(self) -> dict[str, set[Trial]]:
        """By operator and version."""
        found = defaultdict(set)
        for question, effect in self._answered():
            for operator, trial in question.nodes[-1:] if effect else question.nodes:
                found[operator].add(trial._replace(effect=effect))
        return found

    def examples(self) -> list[Case]:
        """For each version of an operator so far, the first case that works, or else just the first."""
        chosen: dict[str, Case] = {}
        for question, _ in sorted(self._answered(), key=lambda pair: bool(pair[1])):
            chosen.setdefault(question.nodes[-1][0], question.case)
        return list({id(case): case for case in chosen.values()}.values())

    def failures(self) -> list[Case]:
        """A few cases that fail, for each operator."""
        failing: dict[str, dict[int, Case]] = defaultdict(dict)
        for case in (question.case for question, effect in self._answered() if effect):
            failing[case.model.graph.node[-1].op_type][id(case)] = case
        return [case for cases in failing.values() for case in [*cases.values()][:: 1 + len(cases) // _FEW]]

    @cached_property
    def _questions(self) -> dict[Hashable, _Question]:
        return {}

    def _answered(self) -> Iterator[tuple[_Question, Effect | None]]:
        for form, question in self._questions.items():
            answer = self.answers.get(form)
            if answer and not (answer.effect == Effect.WRONG and question.case.has_unusual_values):
                yield question, answer.effect or None
