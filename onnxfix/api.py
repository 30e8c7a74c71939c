"""The functions for export scripts. `docs/api.md` lists their keyword arguments."""

import copy
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import onnx
import onnx_ir as ir

from onnxfix import files
from onnxfix.driver import commands
from onnxfix.errors import MismatchError
from onnxfix.files.edit_detection import Snapshot
from onnxfix.files.reading import is_graphsurgeon
from onnxfix.files.writing import has_data_files, in_memory
from onnxfix.graph import meta_keys
from onnxfix.options import CheckOptions, Options, PathLike, Targets, VerifyKeywords, split, verification_of
from onnxfix.report.report import MISMATCH, Report
from onnxfix.runtimes.pool import Pool
from onnxfix.verification.claims import Verification


@dataclass
class _ResultModel:
    source: files.Source
    repaired: ir.Model | None  # None if nothing changed
    given: files.ModelLike  # the caller's model; a copy, if it is a ModelProto that needed no repair
    data_root: PathLike | None
    snapshot: Snapshot | None = None  # taken when the model was handed out or saved in place, to notice later edits

    def hand_out(self) -> Any:
        self.snapshot = Snapshot(self._as_given(), self.data_root)
        return self.snapshot.model

    def _as_given(self) -> Any:
        if isinstance(self.given, onnx.ModelProto):
            return in_memory(self.repaired) if self.repaired else self.given
        if is_graphsurgeon(self.given):
            import onnx_graphsurgeon as gs

            return gs.import_onnx(in_memory(self.repaired or self.source.load()))
        return (files.read(self.repaired) if self.repaired else self.source).load()

    def save(self, path: PathLike) -> Path:
        out = files.destination(path, self.source)
        in_place = self.source.is_at(out)
        model = self.repaired
        if self.snapshot and self.snapshot.is_outdated():
            edited = files.read(self.snapshot.model, self.data_root)
            files.destination(out, edited)  # nor may the data files that an edit brought in be overwritten
            model = edited.load()
            as_before = has_data_files(self.repaired) if self.repaired else self.source.data_files
            model.meta[meta_keys.HAS_DATA_FILES] = bool(as_before)
        if model or not in_place:
            with files.stage(self.source, model, out) as staged:
                staged.publish()
            if in_place:  # the old file is gone, so weights must now be read from the new one
                self.source, self.repaired = files.read(out), None
                self.snapshot = self.snapshot and Snapshot(self.snapshot.model, self.data_root)
        return out


@dataclass(frozen=True, kw_only=True)
class Result(Report):
    """A report, with the model that it is about."""

    _result_model: _ResultModel = field(repr=False, compare=False)

    @cached_property
    def model(self) -> Any:
        """The result, of the kind that was given (for a path, an `onnx_ir.Model`). Edits to it are not verified."""
        return self._result_model.hand_out()

    def save(self, path: PathLike) -> Path:
        """Write `model` as it now is, atomically, with a data file if it needs one, and return its path."""
        if self.exit_code == MISMATCH and self.verification:
            raise MismatchError(f"nothing was written: {self.verification.summary}")
        return self._result_model.save(path)


def repair(
    model: files.ModelLike,
    target: Targets = None,
    verify: bool = True,
    allow_lossy: bool = False,
    block_size: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """Make a model meet a target, and verify the result against the original. `model` is never changed.

    `model` is a path, an `hf://` address, an `onnx.ModelProto`, an `onnx_ir.Model` or an `onnx_graphsurgeon.Graph`.
    What cannot be repaired is in `result.remaining`; only unreadable input raises, with an `OnnxfixError`.
    """
    wanted, checks = split({"target": target, "allow_lossy": allow_lossy, "block_size": block_size, **options})
    verification = verification_of(checks, verify)
    with Pool(checks) as pool:
        job, report = commands.repair_in_memory(model, wanted, pool if verification else None)
    content = {option.name: getattr(report, option.name) for option in fields(Report)}
    kept = copy.deepcopy(model) if isinstance(model, onnx.ModelProto) and not job.repaired else model
    return Result(**content, _result_model=_ResultModel(job.source, job.repaired, kept, wanted.data_root))


def check(model: files.ModelLike, target: Targets = None, **options: Unpack[CheckOptions]) -> Report:
    """Say whether a model meets a target as it is. Needs no ONNX Runtime, unless it has to be run."""
    wanted, checks = split({"target": target, **options})
    with Pool(checks) as pool:
        return commands.check(model, wanted, pool)


def verify(original: files.ModelLike, repaired: files.ModelLike, **options: Unpack[VerifyKeywords]) -> Verification:
    """Run both models on the same inputs, and compare their outputs."""
    wanted, checks = split(options)
    with Pool(checks) as pool:
        report = commands.verify(original, repaired, wanted, pool)
    assert report.verification
    advice = tuple(f"{finding.message}: {finding.reason}" for finding in report.remaining)
    verification = replace(report.verification, notes=report.verification.notes + advice)
    # The caller sees no findings, so a failure in the target has to show in the verdict.
    is_seen_to_fail = verification.passed and any(finding.blocking for finding in report.remaining)
    return replace(verification, verdict="failed") if is_seen_to_fail else verification
