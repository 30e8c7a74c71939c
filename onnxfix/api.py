"""The functions for export scripts."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxfix import files, findings
from onnxfix.files.writing import in_memory
from onnxfix.job import Job, RepairOptions
from onnxfix.report import Report


@dataclass(frozen=True, kw_only=True)
class Result(Report):
    _job: Job
    _given: Any

    @property
    def model(self) -> Any:
        if isinstance(self._given, onnx.ModelProto):
            return in_memory(self._job.repaired) if self._job.repaired else copy.deepcopy(self._given)
        return self._job.repaired or self._job.source.load()

    def save(self, path: str | os.PathLike[str]) -> Path:
        out = files.destination(path, self._job.source)
        with files.stage(self._job.source, self._job.repaired, out) as staged:
            staged.publish()
        return out


def repair(model: files.ModelLike, target: Any = "portable", verify: bool = True, **options: Any) -> Result:
    job = Job.run(model, RepairOptions(target=target, **options))
    return Result(
        source=job.source.name,
        changed=job.log.changed,
        fixed=findings.group(job.log.fixed, job.target),
        remaining=findings.group(job.log.remaining, job.target),
        before=findings.statuses(job.log.before, job.target),
        after=findings.statuses(job.log.remaining, job.target),
        _job=job,
        _given=model,
    )


def check(model: files.ModelLike, target: Any = "portable", **options: Any) -> Report:
    job = Job.run(model, RepairOptions(target=target, **options))
    return Report(source=job.source.name, remaining=findings.group(job.log.fixed + job.log.remaining, job.target))
