"""Carries notices from the workers to the user. They travel as files, which every machine of a cluster can see."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from onnxfix.options import Notice

_POLL_SECONDS = 0.1


def post(folder: Path, message: str) -> None:
    """Write a notice to a file named by its hash, so that a notice that several workers give is shown once."""
    if isinstance(message, Notice):
        text = os.fsencode(message)
        with contextlib.suppress(OSError), (folder / f"{hashlib.sha256(text).hexdigest()}.notice").open("xb") as file:
            file.write(text + b"\n")


@contextlib.contextmanager
def relayed(folder: Path, progress: Callable[[str], None]) -> Iterator[None]:
    """Poll the folder in a thread, and pass each new notice to `progress` while the workers run."""
    shown, stop = set[Path](), threading.Event()

    def show_new() -> None:
        with contextlib.suppress(OSError):
            for path in set(folder.glob("*.notice")) - shown:
                if (text := path.read_bytes()).endswith(b"\n"):  # else it is still being written
                    shown.add(path)
                    progress(Notice(os.fsdecode(text[:-1])))

    def watch() -> None:
        while not stop.wait(_POLL_SECONDS):
            show_new()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()
        show_new()
