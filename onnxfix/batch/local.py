"""Runs tasks on this machine, as many at once as `jobs` and the memory allow."""

import contextlib
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import psutil

from onnxfix.batch.task import Outcome, Task, Worker

_USABLE_MEMORY = 0.8


def run(tasks: Sequence[Task], jobs: int, memory: int | None = None) -> Generator[tuple[Task, Outcome], None, None]:
    budget = memory or _USABLE_MEMORY * psutil.virtual_memory().available
    waiting = sorted(tasks, key=lambda task: -task.size)  # a large model that starts last would finish alone
    running: dict[Future[Outcome], tuple[Task, Worker]] = {}
    with ThreadPoolExecutor(jobs) as threads, contextlib.ExitStack() as workers:
        idle = [workers.enter_context(Worker()) for _ in range(jobs)]
        while waiting or running:
            free = budget - sum(task.memory for task, _ in running.values())
            fitting = next((task for task in waiting if task.memory <= free or not running), None) if idle else None
            if fitting:
                waiting.remove(fitting)
                worker = idle.pop()
                running[threads.submit(worker.handle, fitting)] = fitting, worker
                continue
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task, worker = running.pop(future)
                idle.append(worker)
                yield task, future.result()
