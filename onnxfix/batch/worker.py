"""The script that a batch worker runs."""

import pickle
import runpy
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxfix.batch.task import Outcome, Task
    from onnxfix.runtimes.pool import Pool


@cache
def _pool() -> "Pool":
    """The runtimes' processes, which are reused between models and exit with this process."""
    from onnxfix.runtimes.pool import Pool

    return Pool()


def handle(pickled: bytes, import_path: list[str]) -> "Outcome":
    sys.path[:] = import_path  # first, so that onnxfix and a user's passes are found as the parent found them
    from onnxfix.batch.task import Outcome
    from onnxfix.driver import commands
    from onnxfix.errors import OnnxfixError

    task: Task = pickle.loads(pickled)
    tempfile.tempdir = str(task.scratch) if task.scratch else None
    try:
        _pool().options = task.checks or _pool().options
        report, read, written = commands.repair_to_file(
            task.source, task.out, task.options, _pool() if task.checks else None
        )
    except OnnxfixError as error:
        return task.failure(str(error))
    return Outcome(replace(report, source=task.name), (task.source, *read), tuple(written))


if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parent.parent / "runtimes" / "channel.py"))["serve"](handle)
