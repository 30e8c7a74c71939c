"""The task of repairing one model, its outcome, and the worker process that runs it."""

import sys
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from onnxfix.options import RepairOptions, VerifyOptions
from onnxfix.report import Report
from onnxfix.runtimes import RunFailure
from onnxfix.runtimes.child import Child

_BASE_MEMORY = 400 << 20
_COPIES_WHILE_VERIFYING = 3  # the file's bytes, a session's weights, and their packed form


@dataclass(frozen=True)
class Outcome:
    report: Report
    read: tuple[Path, ...] = ()  # the model and its data files
    written: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Task:
    name: str
    source: Path
    out: Path
    options: RepairOptions
    checks: VerifyOptions | None
    time_limit: float
    size: int  # bytes, with the data files that are named after the model
    scratch: Path | None = None  # for temporary files, in place of the system's folder

    @property
    def memory(self) -> int:
        """An estimate of the task's peak memory, in bytes."""
        return _BASE_MEMORY + (_COPIES_WHILE_VERIFYING * self.size if self.checks else 0)

    def failure(self, why: str) -> Outcome:
        return Outcome(Report(command="repair", source=self.name, error=why))


class Worker(Child):
    """A process that handles one task after another, and is replaced if a model kills it."""

    def __init__(self) -> None:
        super().__init__("the worker", Path(sys.executable), Path(__file__).with_name("worker.py"), {}, 0, None)

    def handle(self, task: Task) -> Outcome:
        self.timeout = task.time_limit
        try:
            # cloudpickle carries a user's passes, even those that a script defines.
            outcome: Outcome = self.call("handle", pickled=cloudpickle.dumps(task), import_path=sys.path)
        except RunFailure as failure:
            return task.failure(str(failure))
        return outcome
