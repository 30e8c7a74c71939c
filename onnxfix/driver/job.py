"""Reads a model and repairs it in memory: what `repair`, `check` and `batch` share."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from onnxfix import files, schemas
from onnxfix.driver import pipeline
from onnxfix.errors import OnnxfixError, owning_up
from onnxfix.files.ir_conversion import quiet
from onnxfix.graph import Editor
from onnxfix.graph.narrowing import Narrowing, narrow
from onnxfix.legality import RUNTIMES, Target, float16
from onnxfix.legality.kinds import UNSUPPORTED
from onnxfix.options import RepairOptions
from onnxfix.plugins import catalog_for
from onnxfix.rewrite import Context
from onnxfix.verification.model_under_test import typed_model
from onnxfix.verification.rules import guarding_the_cpu


class ConversionRefused(OnnxfixError):
    """`--float16` was asked for, and the model would stay in float32."""


@dataclass(frozen=True)
class Job:
    source: files.Source
    target: Target
    log: pipeline.Log
    repaired: ir.Model | None  # None if nothing changed
    options: RepairOptions
    original: files.Source  # what the result has to match: the source, or the part of it that the options ask for
    narrowing: Narrowing

    @classmethod
    def run(cls, model: files.ModelLike | files.Source, options: RepairOptions, target: Target | None = None) -> "Job":
        target, catalog = target or Target.of(options), catalog_for(options)
        with owning_up(options.debug), _without_garbage_collection(), quiet():
            source = model if isinstance(model, files.Source) else files.read(model, options.data_root)
            original, narrowing = narrowed(source, options)
            working = original.load()
            _require_opset(working.opset_imports.get("", 1), source.name)
            log = pipeline.run(Context(Editor(working), target, options), catalog)
        is_stuck = any(one.problem.effect and one.problem.kind in (UNSUPPORTED, "opset") for one in log.remaining)
        if [knowledge for knowledge in target.knowledge if knowledge.catch_up(is_stuck=is_stuck)]:
            return cls.run(source, options, target)
        log.notes += tuple(note for knowledge in target.knowledge for note in knowledge.notes)
        for left in (one for one in log.remaining if one.problem.kind == float16.CONVERSION):
            raise ConversionRefused(f"cannot convert {source.name} to float16: {left.reason}")
        if (guarded := guarding_the_cpu(target, log.problems_before, log.problems_after)) != target:
            return cls.run(source, options, guarded)
        if original is not source and not log.changed:  # the repair was abandoned, but the options still hold
            working, log.changed = original.load(), True
        return cls(source, target, log, working if log.changed else None, options, original, narrowing)


def narrowed(source: files.Source, options: RepairOptions) -> tuple[files.Source, Narrowing]:
    """The model with `--freeze-value` and `--outputs` applied, and nothing else changed."""
    if not (options.freeze_values or options.outputs):
        return source, Narrowing()
    model = source.load()
    narrowing = narrow(model, typed_model(source).graph, options.freeze_values, options.outputs)
    return replace(files.read(model), name=source.name, data_files=source.data_files), narrowing


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector would walk a growing graph again and again, which makes the time superlinear in its size."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # move the graph to the oldest generation without scanning it
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def _require_opset(opset: int, model: str) -> None:
    """An older onnx would read the nodes as older versions. An opset that no release knows is a finding instead."""
    newest = max(runtime.newest_opset("", runtime.versions[-1]) or 0 for runtime in RUNTIMES.values())
    if schemas.NEWEST_OPSET < opset <= newest:
        raise OnnxfixError(
            f"{model} imports opset {opset}, but the installed onnx {onnx.__version__} knows none beyond "
            f"{schemas.NEWEST_OPSET}. Run `pip install --upgrade onnx`, or give onnxfix an environment of its own with "
            "`uv tool install` or `pipx install`"
        )
