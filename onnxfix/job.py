"""Reads a model and repairs it in memory: what `repair`, `check` and `batch` share."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix import files, pipeline
from onnxfix.errors import MALFORMED, OnnxfixError
from onnxfix.files.bridge import quiet
from onnxfix.graph import Editor, schemas
from onnxfix.options import PathLike, RepairOptions
from onnxfix.rewrite import Context
from onnxfix.rewrite.catalog import Catalog, built_in
from onnxfix.rewrite.foreign import as_passes
from onnxfix.targets import Target


@dataclass(frozen=True)
class Job:
    source: files.Source
    target: Target
    log: pipeline.Log
    repaired: ir.Model | None  # None if nothing changed
    data_root: PathLike | None

    @classmethod
    def run(cls, model: files.ModelLike, options: RepairOptions) -> "Job":
        target = Target.parse(options.target)
        catalog = catalog_for(options)
        with _without_garbage_collection(), quiet():
            source = files.read(model, options.data_root)
            working = source.load()
            schemas.require_opset(working.opset_imports.get("", 1), source.name)
            context = Context(Editor(working), target, options.block_size, options.freeze_initializers)
            try:
                log = pipeline.run(context, catalog, allow_lossy=options.allow_lossy)
            except MALFORMED as error:
                raise OnnxfixError(
                    f"{source.name} is damaged in a way unknown to onnxfix, or onnxfix has a bug: {error!r}"
                ) from error
        return cls(source, target, log, working if log.changed else None, options.data_root)


def catalog_for(options: RepairOptions) -> Catalog:
    skip = [options.skip] if isinstance(options.skip, str) else options.skip
    return built_in().customised([found for given in options.passes for found in as_passes(given)], skip)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector would walk a growing graph again and again, which makes the time superlinear in its size."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this makes the graph old at once, without a walk for each generation
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
