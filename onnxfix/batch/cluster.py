"""Runs tasks on a Dask cluster whose workers see the same files under the same paths."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any

from onnxfix.batch.task import Outcome, Task, Worker
from onnxfix.errors import OnnxfixError
from onnxfix.options import Notice
from onnxfix.runtimes.install.tools import Deadline

_CONNECT_SECONDS, _POLL_SECONDS = 15, 2
_this_thread = threading.local()


def run(
    tasks: Sequence[Task], address: str, notify: Callable[[str], None]
) -> Generator[tuple[Task, Outcome], None, None]:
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
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(finished.put)
        while futures:
            task = futures.pop(future := _next(finished, client, tasks[0].time_limit, notify))
            try:
                outcome = future.result()
            except Exception as error:  # whatever a remote machine raised
                outcome = task.failure(f"the cluster could not finish it: {error!r}")
            yield task, outcome


def _next(finished: "queue.SimpleQueue[Any]", client: Any, patience: float, notify: Callable[[str], None]) -> Any:
    """The next future that finishes. A cluster without workers is waited for, since it may be starting some."""
    idle, was_empty = Deadline(patience), False
    while True:
        with contextlib.suppress(queue.Empty):
            return finished.get(timeout=_POLL_SECONDS)
        is_empty, subject = not client.nthreads(), f"the Dask scheduler at {client.scheduler.address}"
        if is_empty and not was_empty:
            idle = Deadline(patience)
            notify(
                Notice(f"Waiting up to {patience:g} s for {subject}, which has no workers. `dask worker` starts one.")
            )
        if is_empty and not idle.left:
            raise OnnxfixError(f"{subject} has had no workers for {patience:g} s. Start some, and run this again")
        was_empty = is_empty


def _handle(task: Task) -> Outcome:
    """Run a task in a child process, so that a model that crashes or hangs cannot kill the Dask worker."""
    if not hasattr(_this_thread, "worker"):
        _this_thread.worker = Worker()
    worker: Worker = _this_thread.worker
    return worker.handle(task)
