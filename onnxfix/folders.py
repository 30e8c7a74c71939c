"""Lists the models and other files in a folder tree, and creates staging folders for output."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from onnxfix.errors import OnnxfixError

STAGING_PREFIX = ".onnxfix-"
STATE_FOLDER = ".onnxfix"
# onnx also reads .json, .pb and .pbtxt, but in a folder those mostly hold other things.
_MODEL_SUFFIXES = (".onnx", ".onnxtxt", ".onnxtext", ".onnxjson")


def is_model(path: Path) -> bool:
    return path.suffix.lower() in _MODEL_SUFFIXES


def walk(root: Path, without: Path | None = None) -> Iterator[Path]:
    """Every file, sorted, as a path relative to `root`. Links are followed unless they form a cycle."""
    pending = [(Path(), frozenset([root.resolve(), *([without.resolve()] if without else [])]))]
    while pending:
        folder, closed = pending.pop()
        try:
            names = sorted(path.name for path in (root / folder).iterdir())
        except OSError as error:
            raise OnnxfixError(f"cannot read the folder {root / folder}: {error.strerror}") from error
        below = []
        for name in names:
            path = root / folder / name
            if name in (".git", STATE_FOLDER) or name.startswith(STAGING_PREFIX):
                continue
            if not path.is_dir():
                yield folder / name
            elif path.resolve() not in closed:
                below.append((folder / name, closed | {path.resolve()}))
        pending += reversed(below)


def models_in(root: Path, without: Path | None = None) -> list[Path]:
    if models := sorted(filter(is_model, walk(root, without))):
        return models
    raise OnnxfixError(f"there is no .onnx file in {root}")


def folder_beside(out: Path) -> tempfile.TemporaryDirectory[str]:
    """A hidden folder from which a file can be renamed to `out`. Raises `OSError` if `out` cannot be written."""
    # Renaming would replace a read-only file without asking, and root may write to any.
    if out.is_file() and not out.is_symlink() and not (out.stat().st_mode & 0o222 and os.access(out, os.W_OK)):
        raise PermissionError(None, "it is read-only")
    nearest = next(folder for folder in out.absolute().parents if folder.exists())
    return tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=nearest, ignore_cleanup_errors=True)
