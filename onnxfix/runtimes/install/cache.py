"""The cache's folders. Each is made under a lock, and is complete once it holds a file named `ready`.

`ONNXFIX_CACHE` may name a place that holds other things too, so each folder has a marker file that shows that onnxfix
made it. The marker is inside the folder, and beside it while the folder is being built or deleted.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from onnxfix.errors import Unavailable
from onnxfix.runtimes.install.tools import Deadline

READY = "ready"
_MARKER = "made-by-onnxfix"


def folder() -> Path:
    if chosen := os.environ.get("ONNXFIX_CACHE"):
        return Path(chosen).absolute()
    return platformdirs.user_cache_path("onnxfix", appauthor=False)


def entries() -> list[Path]:
    """The folders that onnxfix made, for any runtime."""
    return sorted(filter(_is_ours, folder().glob("*")))


def is_complete(entry: Path) -> bool:
    return os.path.isfile(entry / READY)  # noqa: PTH113, since this is also false where it may not be read


def size(entry: Path) -> int:
    total = 0
    for parent, _, names in os.walk(entry):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total


def provide(entry: Path, is_sound: Callable[[], bool], build: Callable[[], None], deadline: Deadline) -> None:
    """Run `build` unless this or another process has left a sound entry. A build that stops leaves nothing."""
    if is_sound():
        return
    try:
        # onnxfix chose this name, so here its `ready` file and lock are enough to identify a folder with no marker.
        is_ours = _is_ours(entry) or (is_complete(entry) and _lock(entry).is_file())
        if entry.exists() and not is_ours and any(entry.iterdir()):
            raise Unavailable(f"{entry} was not made by onnxfix; move it, or set ONNXFIX_CACHE")
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_lock(entry), timeout=deadline.left):
            if is_sound():
                return
            _delete(entry)
            _outer_marker(entry).touch()
            try:
                build()
                _outer_marker(entry).replace(entry / _MARKER)
            except BaseException:
                with contextlib.suppress(OSError):
                    _delete(entry)
                raise
    except Timeout as error:
        raise Unavailable(f"another onnxfix was still writing {entry} after {deadline.seconds:g} s") from error
    except OSError as error:
        raise Unavailable(f"cannot write to {entry} ({error.strerror or error}); set ONNXFIX_CACHE") from error


def remove(entry: Path) -> None:
    with _unless_busy(entry):
        _delete(entry)


def remove_unfinished() -> None:
    """Remove the incomplete folders that killed processes have left."""
    for entry in entries():
        if not is_complete(entry):
            with contextlib.suppress(Unavailable), _unless_busy(entry):
                if not is_complete(entry):  # it may have been finished in the meantime
                    _delete(entry)


@contextlib.contextmanager
def _unless_busy(entry: Path) -> Iterator[None]:
    try:
        with FileLock(_lock(entry), timeout=0):
            yield
            with contextlib.suppress(OSError):  # Windows removes it on release
                _lock(entry).unlink()
    except Timeout as error:
        raise Unavailable(f"another onnxfix is writing {entry}") from error
    except OSError as error:
        raise Unavailable(f"cannot remove {entry}: {error.strerror or error}") from error


def _lock(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.lock")


def _outer_marker(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.{_MARKER}")


def _is_ours(entry: Path) -> bool:
    try:
        if entry.is_dir() and (_outer_marker(entry).is_file() or (entry / _MARKER).is_file()):
            return True
        # A cache that was filled before there were markers: its folders have a lock, and a SHA-256 in `ready`.
        return _lock(entry).is_file() and bool(re.fullmatch(rb"[0-9a-f]{64}", (entry / READY).read_bytes()))
    except OSError:
        return False


def _delete(entry: Path) -> None:
    if entry.is_symlink():
        entry.unlink()
    elif entry.exists():
        _outer_marker(entry).touch()
        (entry / READY).unlink(missing_ok=True)  # first, so that an interruption leaves nothing that seems complete
        shutil.rmtree(entry)
    _outer_marker(entry).unlink(missing_ok=True)
