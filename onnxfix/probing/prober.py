"""Answers the planner's questions about nodes by asking the runtime itself, once for each distinct form."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path

import onnx_ir as ir

from onnxfix.graph import op_name, subgraphs
from onnxfix.legality import Effect
from onnxfix.legality.knowledge import WORKS, Answer, Feature, Header, Knowledge
from onnxfix.probing import limits
from onnxfix.probing.examiner import USUAL_OPSET, Examiner
from onnxfix.probing.memory import Memory
from onnxfix.probing.probes import Probe, digest, form_of, probes_of
from onnxfix.probing.samples import Samples
from onnxfix.runtimes import Runner
from onnxfix.runtimes.install.tools import Deadline

_HEADER = "header"
_MOST_HANGS = 2  # of one operator
_NOT_ABOUT_PLACEMENT = (Feature.EXTERNAL_DATA, Feature.FLOAT32_PRECISION, Feature.LOCAL_FUNCTIONS)


class Prober(Knowledge):
    """A quick runtime answers at once. For a slow one a new form counts as working, until `catch_up` asks in bulk."""

    is_live = True

    def __init__(
        self, runner: Runner, samples: Samples, scratch: Path, deadline: Deadline, progress: Callable[[str], None]
    ) -> None:
        self.release, self._runner = runner.release, runner
        self.samples, self.is_dynamic = samples, False  # whether probes declare the model's dynamic sizes as such
        self._scratch, self._deadline, self._progress = scratch, deadline, progress
        progress(f"Asking {self.name} which IR versions and opsets it loads")
        self._memory = Memory(runner)
        known = self._memory.facts.get(_HEADER)
        self._examiner = Examiner(runner, scratch, deadline, known and Header(*known))
        self.patience = self._examiner.patience
        # The runtime may have changed in a way that its identity does not show.
        if list(self.header) != known and deadline.left:
            self._memory.forget()
            self._memory.keep({_HEADER: self.header})
        self.answers: dict[Hashable, Answer] = {}
        self._recalled: set[Hashable] = set()  # the forms that work according to an earlier repair
        self._recalls = True
        self._pending: dict[Hashable, list[Probe]] = {}
        self._untriable: set[Hashable] = set()
        self._unasked: set[Hashable] = set()
        self._effects: dict[str, set[Effect | None]] = defaultdict(set)  # by operator
        self.presumes, self._has_presumed = self.is_slow, False
        self._examiner.rounds_float32 |= runner.computes and not self.has(Feature.FLOAT32_PRECISION)

    @property
    def name(self) -> str:
        return f"{self._runner.product} {self._runner.version}".lstrip()

    @property
    def header(self) -> Header:
        return self._examiner.header

    @property
    def is_slow(self) -> bool:
        return self._examiner.is_slow

    @property
    def defers(self) -> bool:
        return self.is_slow

    @property
    def notes(self) -> list[str]:
        limit = (
            f"At the time limit of {self._deadline.seconds:g} s, {len(self._unasked):,} forms of node were left untried"
        )
        return [f"{limit} in {self.name}. Run again to go on from there, or raise --time-limit."] * bool(self._unasked)

    def has(self, feature: str) -> bool:
        if feature not in self._memory.facts:
            if not self._deadline.left:
                return True
            self._progress(f"Asking {self.name} about {feature}")
            oldest, newest, ir_version = self.header
            probes = limits.probes_for(feature, ir_version, min(max(USUAL_OPSET, oldest), newest), self._scratch)
            answers = [self._examiner.examine({feature: probe})[feature] for probe in probes]
            # What a provider leaves to the CPU says nothing about its precision, or about how it reads the file.
            taken = (None, Effect.HINT, *[Effect.STRANDED] * (feature in _NOT_ABOUT_PLACEMENT))
            self._memory.keep({feature: not answers or any(answer.effect in taken for answer in answers)})
        return bool(self._memory.facts[feature])

    def answer(self, node: ir.Node, opset: int) -> Answer:
        form = self.form(node, opset)
        if form not in self.answers and self._recalls and (recalled := self._memory.facts.get(digest(form))):
            self.answers[form] = Answer(None if recalled[0] is None else Effect(recalled[0]), recalled[1])
            self._recalled.add(form)
        if not (form in self.answers or form in self._pending or form in self._untriable):
            if presumed := self._presumed(node):
                return presumed
            self._ask(form, node, opset)
        if form in self._untriable and subgraphs(node):
            # A subgraph cannot be tried at another opset before it is converted. That makes the move no cure.
            return self.answers.get(self.form(node, node.version or opset), WORKS)
        if form in self.answers:
            self._effects[op_name(node)].add(self.answers[form].effect)
        return self.answers.get(form, WORKS)

    def _presumed(self, node: ir.Node) -> Answer | None:
        """A refusal that is too costly to confirm: of an operator that hangs, or that a slow runtime never took."""
        if self._examiner.hangs[node.op_type] >= _MOST_HANGS:
            return Answer(Effect.FAILS, "other forms of it did not finish")
        if self.presumes and self._effects[op_name(node)] == {Effect.FAILS}:
            self._has_presumed = True
            return Answer(Effect.FAILS)
        return None

    def _ask(self, form: Hashable, node: ir.Node, opset: int) -> None:
        if not self._deadline.left:
            self._unasked.add(form)
        elif probes := probes_of(node, opset, self.header.newest_ir, self.samples, is_dynamic=self.is_dynamic):
            self._pending[form] = probes
            if not self.defers:
                self.catch_up()
        else:
            self._untriable.add(form)

    def catch_up(self, *, is_stuck: bool = False) -> bool:
        if is_stuck and self.presumes and self._has_presumed and not self._pending:
            self.presumes = False
            return True
        forms = {digest(form): form for form in self._pending}
        pending, self._pending = {key: self._pending[form] for key, form in forms.items()}, {}
        found = self._examine({key: probes[0] for key, probes in pending.items()})
        again = {key: pending[key][1] for key, answer in found.items() if answer.effect and len(pending[key]) > 1}
        found |= {key: answer for key, answer in self._examine(again).items() if not answer.effect}
        if found:
            self._memory.keep({key: answer[:2] for key, answer in found.items()})
        self.answers |= {forms[key]: answer for key, answer in found.items()}
        self._unasked.update(form for form in forms.values() if form not in self.answers)
        is_news = any(answer.effect is not None for answer in found.values())
        return is_news or (bool(found) and self.catch_up(is_stuck=is_stuck))

    def doubt_memory(self) -> bool:
        """Ask again about the forms that were recalled, since other tensors may show a fault. False if none was."""
        for form in self._recalled:
            del self.answers[form]
        had_recalled, self._recalled, self._recalls = bool(self._recalled), set(), False
        return had_recalled

    def form(self, node: ir.Node, opset: int) -> Hashable:
        return form_of(node, opset), self.is_dynamic

    def _examine(self, probes: dict[str, Probe]) -> dict[str, Answer]:
        def on_call(answered: int) -> None:
            left = f", {len(probes) - answered:,} to go" * (len(probes) > 1)
            self._progress(f"Asking {self.name} about forms of node: {len(self.answers) + answered:,} known{left}")

        return self._examiner.examine(probes, self.samples, on_call)
