"""Runs the passes that look at the whole model, each as a transaction."""

from collections.abc import Callable, Iterator

from onnxfix.driver.log import Log
from onnxfix.driver.reasons import NO_REWRITE, needs_flag
from onnxfix.errors import Unsupported, trace
from onnxfix.findings import Fix, Occurrence
from onnxfix.graph.inference import infer_graph
from onnxfix.legality import Problem
from onnxfix.rewrite import Cleanup, Context, Defect, ModelPass, Stage
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.transaction import Transaction

_TYPED = (Stage.TYPES, Stage.PATTERNS)  # earlier stages lack types; later ones change no node

_Attempt = tuple[Defect, str | None]  # with the reason that it was not mended


class Stages:
    def __init__(self, context: Context, catalog: Catalog, log: Log) -> None:
        self._context, self._catalog, self._log = context, catalog, log
        self._unmended: dict[Stage, list[Occurrence]] = {}  # replaced when a stage runs again
        self.left: set[Problem] = set()  # the unrepaired problems, in or outside the target
        self.veto: str | None = None  # why the file has to stay as it is

    @property
    def unmended(self) -> list[Occurrence]:
        return [occurrence for found in self._unmended.values() for occurrence in found]

    def run(self, stage: Stage) -> bool:
        """Run a stage's passes, and tell whether they mended anything."""
        seen = {(problem, where) for problem, where, *_ in self._unmended.get(stage, ())}
        self._unmended[stage], fixes = [], len(self._log.fixed)
        self._context.editor.forget_operators()
        for found in self._catalog.stages[stage]:
            self._context.editor.author = found.name
            if isinstance(found, Cleanup):
                found.tidy(self._context)
            if not isinstance(found, ModelPass):
                continue
            attempts = self._as_transaction(found) if stage in _TYPED else list(self._attempts(found, self._mend))
            for defect, refusal in attempts:
                if (defect.problem, defect.where) not in seen:
                    self._log.found(Occurrence(defect.problem, defect.where), self._context.target)
                self._record(found, stage, defect, refusal)
        return len(self._log.fixed) > fixes

    def _as_transaction(self, model_pass: ModelPass) -> list[_Attempt]:
        """Apply all of a pass's repairs at once. If that makes the model worse, try them one by one."""
        whole = Transaction(self._context, self._catalog)
        attempts = list(self._attempts(model_pass, lambda defect: whole.apply(defect.problem, self._mend, defect)))
        if whole.settle() is None:
            return attempts

        def alone(defect: Defect) -> None:
            single = Transaction(self._context, self._catalog)
            single.apply(defect.problem, self._mend, defect)
            if harm := single.settle():
                raise Unsupported(f"its repair would do harm: {harm}")

        attempts = list(self._attempts(model_pass, alone))
        infer_graph(self._context.model.graph)
        return attempts

    def _attempts(self, model_pass: ModelPass, mend: Callable[[Defect], None]) -> Iterator[_Attempt]:
        for defect in model_pass.find(self._context):
            if not self._context.target.minds(defect.problem):
                yield defect, "the target does not mind"
                continue
            try:
                if defect.mend is None:
                    raise Unsupported(defect.reason or NO_REWRITE)
                if defect.loss and not self._context.options.allow_lossy:
                    raise Unsupported(needs_flag(defect.loss))
                mend(defect)
            except Unsupported as refusal:
                trace(f"{model_pass.name} declined {defect.where or 'the model'}: {refusal}")
                yield defect, str(refusal)
            else:
                yield defect, None

    def _mend(self, defect: Defect) -> None:
        assert defect.mend
        defect.mend()
        self._context.editor.forget_operators()
        self._context.editor.changed = True

    def _record(self, model_pass: ModelPass, stage: Stage, defect: Defect, refusal: str | None) -> None:
        occurrence = Occurrence(defect.problem, defect.where)
        self._log.premises += [defect.premise] if defect.premise else []
        if refusal is None:
            fix = Fix(defect.description or model_pass.summary, (model_pass.name,), defect.loss, caveat=defect.caveat)
            self._log.fixed.append(occurrence._replace(fix=fix))
            return
        self.left.add(defect.problem)
        if self._context.target.minds(defect.problem):
            self._unmended[stage].append(occurrence._replace(reason=refusal))
            if defect.is_forced:
                self.veto = f"nothing can be repaired while {defect.problem.message}"
