"""Reads a model and repairs it in memory: what `repair`, `check` and `batch` share."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxfix import files, pipeline
from onnxfix.errors import MALFORMED, OnnxfixError
from onnxfix.graph import Editor
from onnxfix.rewrite import Context, Pass
from onnxfix.rewrite.catalog import built_in
from onnxfix.targets import Target

BLOCK_SIZES = (8, 16)


@dataclass(frozen=True, kw_only=True)
class RepairOptions:
    target: str | Sequence[str] = "portable"
    allow_lossy: bool = False
    block_size: int | None = None
    freeze_initializers: bool = False
    data_root: str | Path | None = None
    passes: Sequence[Pass] = ()
    skip: Sequence[str] = ()


@dataclass(frozen=True)
class Job:
    source: files.Source
    target: Target
    log: pipeline.Log
    repaired: ir.Model | None  # None if nothing changed

    @classmethod
    def run(cls, model: files.ModelLike, options: RepairOptions) -> "Job":
        target = Target.parse(options.target)
        if options.block_size not in (None, *BLOCK_SIZES):
            raise OnnxfixError(f"the block size is 8 or 16, not {options.block_size}")
        catalog = built_in().customised(options.passes, options.skip)
        with _without_garbage_collection():
            source = files.read(model, Path(options.data_root) if options.data_root else None)
            working = source.load()
            context = Context(Editor(working), target, options.block_size, options.freeze_initializers)
            try:
                log = pipeline.run(context, catalog, allow_lossy=options.allow_lossy)
            except MALFORMED as error:
                raise OnnxfixError(
                    f"{source.name} is damaged in a way unknown to onnxfix, or onnxfix has a bug: {error!r}"
                ) from error
        return cls(source, target, log, working if log.changed else None)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector would walk a growing graph again and again, which makes the time superlinear in its size."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
