"""Shows on standard error what a command is doing: a bar on a terminal, and a line now and then in a log."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from onnxfix.options import Notice
from onnxfix.report import Report, wording

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

LONG_STAGE_SECONDS, LINE_SECONDS = 2.0, 10.0
_FIRST_STAGE = "Reading and rewriting the graph"


@contextlib.contextmanager
def of_stages() -> Iterator[Callable[[str], None]]:
    """Yields the `progress` function for one model."""
    console = Console(stderr=True)
    with (_stage_bar if console.is_terminal else _stage_log)(console) as show:
        yield lambda message: _print(console, message) if isinstance(message, Notice) else show(message)


@contextlib.contextmanager
def of_models() -> Iterator[tuple[Callable[[Report, int, int], None], Callable[[str], None]]]:
    """Yields one function for each finished model, and one for notices."""
    from rich.progress import MofNCompleteColumn

    console = Console(stderr=True)
    with _bar(console, MofNCompleteColumn()) as bar:
        task = bar.add_task("Repairing", total=None)

        def update(report: Report, done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if not console.is_terminal:
                _print(console, f"[{done}/{total}] {report.source}: {report.outcome}")

        yield update, lambda notice: _print(console, notice)


def _bar(console: Console, *columns: "ProgressColumn") -> "Progress":
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    parts = BarColumn(20), *columns, TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    return Progress(*parts, console=console, transient=True, disable=not console.is_terminal)


@contextlib.contextmanager
def _stage_bar(console: Console) -> Iterator[Callable[[str], None]]:
    with _bar(console) as bar:
        task = bar.add_task(_FIRST_STAGE, total=None)
        yield lambda stage: bar.update(task, description=wording.printable(stage))


@contextlib.contextmanager
def _stage_log(console: Console) -> Iterator[Callable[[str], None]]:
    """A thread prints the lines, since a stage that is slow has no chance to say so."""
    start = time.monotonic()
    current, finished = (_FIRST_STAGE, start), threading.Event()

    def watch() -> None:
        printed, printed_at = None, start
        while not finished.wait(LONG_STAGE_SECONDS / 10):
            (stage, since), now = current, time.monotonic()
            if now > printed_at + LINE_SECONDS or (stage != printed and now > since + LONG_STAGE_SECONDS):
                _print(console, f"{stage} ({now - start:.0f} s so far)")
                printed, printed_at = stage, now

    def show(stage: str) -> None:
        nonlocal current
        current = stage, time.monotonic()

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield show
    finally:
        finished.set()
        watcher.join()


def _print(console: Console, line: str) -> None:
    console.print(Text(wording.printable(line)), soft_wrap=True)
