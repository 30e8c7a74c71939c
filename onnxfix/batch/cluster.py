"""Runs tasks on a Dask cluster whose workers see the same files under the same paths."""

import threading
from collections.abc import Generator, Sequence
from typing import Any

from onnxfix.batch.task import Outcome, Task, Worker
from onnxfix.errors import OnnxfixError

_CONNECT_SECONDS = 15
_this_thread = threading.local()


def run(tasks: Sequence[Task], address: str) -> Generator[tuple[Task, Outcome], None, None]:
    try:
        import distributed
    except ImportError as error:
        raise OnnxfixError("--scheduler needs Dask. Install onnxfix with its [dask] extra") from error
    dask: Any = distributed  # untyped
    try:
        client = dask.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OnnxfixError(f"cannot reach the Dask scheduler at {address}: {error}") from error
    with client:
        # Dask runs a lost worker's task again elsewhere, which is safe, since outputs appear atomically.
        futures = {client.submit(_handle, task, pure=False, priority=task.size): task for task in tasks}
        for future in dask.as_completed(futures, loop=client.loop):
            task = futures.pop(future)
            try:
                outcome = future.result()
            except Exception as error:  # whatever a remote machine raised
                outcome = task.failure(f"the cluster could not finish it: {error!r}")
            yield task, outcome


def _handle(task: Task) -> Outcome:
    """Run a task in a child process, so that a model that crashes or hangs cannot kill the Dask worker."""
    if not hasattr(_this_thread, "worker"):
        _this_thread.worker = Worker()
    worker: Worker = _this_thread.worker
    return worker.handle(task)
