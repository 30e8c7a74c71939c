"""`onnxfix learn`: tries ONNX's operators in a runtime, and writes down what it takes and gets right."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from onnxfix import files, folders, schemas
from onnxfix.errors import OnnxfixError, owning_up
from onnxfix.files.ir_conversion import quiet
from onnxfix.graph import Editor, op_name
from onnxfix.legality import Target, profile
from onnxfix.legality.kinds import UNSUPPORTED
from onnxfix.legality.knowledge import Feature, Header
from onnxfix.options import RepairOptions
from onnxfix.passes import built_in
from onnxfix.probing import corpus, limits
from onnxfix.probing.corpus import Case
from onnxfix.probing.induction import entry_of
from onnxfix.probing.recorder import Recorder
from onnxfix.probing.samples import Samples
from onnxfix.rewrite import Context, Pass
from onnxfix.rewrite.legalizer import Legalizer
from onnxfix.runtimes import Runner
from onnxfix.runtimes.install.tools import Deadline
from onnxfix.runtimes.pool import Pool
from onnxfix.verification.lineup import Lineup
from onnxfix.verification.model_under_test import typed_model
from onnxfix.verification.reference.evaluator import Evaluator

_CASES_A_BATCH = 400  # for a slow runtime, so that the time limit leaves whole operators


def learn(out: Path, options: RepairOptions, pool: Pool) -> dict[str, Any]:
    """Write the profile, and return its content."""
    if out.suffix.lower() != ".json" or out.is_dir():
        raise OnnxfixError(f"a profile's name ends in .json, and {out} does not")
    target = replace(Target.of(options), knowledge=())
    lineup = Lineup(target, pool) if len(target.releases) == 1 and target.named else None
    if lineup is None or not target.runtimes[0].is_probed:
        raise OnnxfixError("`onnxfix learn` takes one runtime: --runner, --command, or --target with a provider's name")
    runner = next((runner for runner in lineup.runners if runner.runtime.is_probed), None)
    if runner is None:
        raise OnnxfixError(lineup.absences[0].reason)
    try:
        with folders.folder_beside(out) as aside, tempfile.TemporaryDirectory(prefix="onnxfix-") as scratch:
            references = [*(one.unoptimized() for one in lineup.installed_references[:1]), Evaluator(pool)]
            with owning_up(options.debug), quiet():
                content = _Lesson(runner, target, references, Path(scratch), pool).content()
            if not content["complete"] and _is_complete(out):
                raise OnnxfixError(f"the time limit ended the learning, so {out} stays as it is. Run again to go on")
            (written := Path(aside) / out.name).write_text(profile.as_text(content), encoding="utf-8")
            out.parent.mkdir(parents=True, exist_ok=True)
            written.replace(out)
    except OSError as error:
        raise OnnxfixError(f"cannot write {out}: {error.strerror}") from error
    return content


def _is_complete(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return bool(json.loads(path.read_bytes())["complete"])
    return False


class _Lesson:
    def __init__(self, runner: Runner, target: Target, references: list[Runner], scratch: Path, pool: Pool) -> None:
        self._runner, self._references, self._scratch = runner, references, scratch
        self._deadline, self._progress = Deadline(pool.options.time_limit), pool.options.progress
        self._recorder = Recorder(runner, Samples({}, references, scratch), scratch, self._deadline, lambda _: None)
        self._target = replace(target, knowledge=(self._recorder,))

    def content(self) -> dict[str, Any]:
        recorder, passes = self._recorder, built_in().node_passes
        lacks = [str(feature) for feature in (*Feature, *limits.TYPES) if not recorder.has(feature)]
        self._progress("Collecting ONNX's node tests")
        cases = list(corpus.cases())
        self._study("operators", cases, _newest, by_values=True)
        for _ in range(1 + recorder.defers):  # a node is respelled only once it is known to fail
            self._study("other spellings", cases, _one_of_each, [one for one in passes if one.only_for == UNSUPPORTED])
        retyped = (one for case in recorder.examples() for one in corpus.retyped(case))
        self._study("element types", [*corpus.conversions(), *retyped], _one_of_each)
        self._study("other versions", recorder.examples(), _all)
        is_complete = bool(self._deadline.left)
        if not recorder.is_slow:  # this only refines the rules
            self._study("the forms that rewrites emit", recorder.failures(), _newest, passes)
        return {
            "format_version": profile.FORMAT_VERSION,
            "runtime": recorder.name,
            "onnx": onnx.__version__,
            "complete": is_complete,
            "checks_numbers": self._runner.computes,
            "falls_back": self._runner.runtime.has_fallback,
            "opsets": [recorder.header.oldest_opset, recorder.header.newest_opset],
            "newest_ir": recorder.header.newest_ir,
            "lacks": lacks,
            "operators": self._entries(),
        }

    def _study(
        self,
        subject: str,
        cases: Sequence[Case],
        opsets: Callable[[list[list[int]]], Iterable[int]],
        passes: Sequence[Pass] = (),
        *,
        by_values: bool = False,
    ) -> None:
        """Have the legalizer ask about each case's nodes, and about what these passes make of them.

        `opsets` chooses among the families of the node's operator.
        """
        catalog, recorder = replace(built_in(), node_passes=tuple(passes)), self._recorder
        for done, case in enumerate(cases):
            if not self._deadline.left:
                break
            self._progress(f"Asking {recorder.name} about {subject}: {done:,} of {len(cases):,}")
            model = typed_model(files.read(case.model))
            recorder.begin(case, model, Samples(case.feed, self._references, self._scratch), by_values=by_values)
            context = Context(Editor(model), self._target, RepairOptions(allow_lossy=True))
            for node in model.graph:
                for opset in opsets(_families(op_name(node), recorder.header)):
                    with contextlib.closing(Legalizer(context, catalog, opset, most_dead_ends=1)) as legalizer:
                        legalizer.settle(node)
            if done % _CASES_A_BATCH == _CASES_A_BATCH - 1:
                recorder.catch_up()
        recorder.catch_up()

    def _entries(self) -> dict[str, Any]:
        """A version that works at all is taken to do as the newest of its family does."""
        trials = self._recorder.trials()
        for op in {name.rpartition("-")[0] for name in trials if "::" not in name}:
            for family in _families(op, self._recorder.header):
                newest, *others = (f"{op}-{schemas.since(op, opset)}" for opset in family)
                for name in others if newest in trials else ():
                    own = trials.get(name, set())
                    if not own or any(not trial.effect for trial in own):
                        trials[name] = own | trials[newest]
        ordered = sorted(trials, key=lambda name: (name.rpartition("-")[0], int(name.rpartition("-")[2])))
        return {name: entry_of(trials[name]) for name in ordered}


@cache
def _families(op: str, header: Header) -> list[list[int]]:
    """An opset that the runtime loads for each version of the operator, the newest first.

    Versions that differ only in the types that they allow form a family.
    """
    if "::" in op:
        return [[header.newest_opset]]
    loadable = {schemas.since(op, opset): opset for opset in range(header.oldest_opset, header.newest_opset + 1)}
    families: list[list[int]] = []
    for opset in (opset for since, opset in reversed(loadable.items()) if since):
        if families and built_in().steps.keep_spelling(op, opset, families[-1][0]):
            families[-1].append(opset)
        else:
            families.append([opset])
    return families


def _newest(families: list[list[int]]) -> list[int]:
    return [family[0] for family in families[:1]]


def _one_of_each(families: list[list[int]]) -> list[int]:
    return [family[0] for family in families]


def _all(families: list[list[int]]) -> list[int]:
    return [opset for family in families for opset in family]
