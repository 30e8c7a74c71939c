"""Checks that a cached environment holds what was asked for, undamaged."""

import base64
import contextlib
import csv
import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from onnxfix.errors import Unavailable
from onnxfix.runtimes.install.cache import READY
from onnxfix.runtimes.install.tools import Deadline, execute

_IMPORT_SECONDS = 120


def python_in(home: Path) -> Path:
    return home / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def fault(home: Path, requirements: Sequence[str]) -> str | None:
    """What is wrong with the environment, if anything. Without requirements, all that it holds is checked.

    Hashing and importing take seconds. So a successful check is recorded in the `ready` file, and is trusted until a
    file's size or time changes.
    """
    try:
        packages = _packages(home, requirements)
        site = packages[0].parent
        hashes = {name: digest for package in packages for name, digest in _record(package)}
        files: list[Path | str] = [python_in(home), home / "pyvenv.cfg", site, *(f"{site}/{name}" for name in hashes)]
        stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
        stamp = hashlib.sha256(repr(stamps).encode()).hexdigest().encode()
        with contextlib.suppress(OSError):
            if (home / READY).read_bytes() == stamp:
                return None
        if damaged := next((name for name, digest in hashes.items() if not _has_hash(site / name, digest)), None):
            return f"{damaged} is damaged"
        modules = [name.split("/")[0] for name in hashes if name.split("/")[1:] == ["__init__.py"]]
        program = f"import {', '.join(modules) if requirements else 'numpy'}"
        execute(python_in(home), "-I", "-B", "-c", program, deadline=Deadline(_IMPORT_SECONDS))
    except (OSError, ValueError, csv.Error, Unavailable) as error:
        return str(error)
    with contextlib.suppress(OSError):  # a cache that cannot be written is checked in full each time
        (home / READY).write_bytes(stamp)
    return None


def _packages(home: Path, requirements: Sequence[str]) -> list[Path]:
    """The `.dist-info` folder for each requirement."""
    pattern = "Lib/site-packages" if sys.platform == "win32" else "lib/python*/site-packages"
    installed = sorted(home.glob(f"{pattern}/*.dist-info"))
    if not installed:
        raise Unavailable("it holds no packages")
    packages = []
    for wanted in map(Requirement, requirements):
        found = [path for path in installed if canonicalize_name(path.name.split("-")[0]) == wanted.name]
        versions = [path.stem.partition("-")[2] for path in found]
        if len(found) != 1 or not wanted.specifier.contains(versions[0], prereleases=True):
            raise Unavailable(f"it needs {wanted}, and holds {' and '.join(versions) or 'none'}")
        packages += found
    return packages or installed


def _record(package: Path) -> list[tuple[str, str]]:
    """Each file that a run can need, with its hash."""
    rows = csv.reader((package / "RECORD").read_text(encoding="utf-8").splitlines())
    unused = ("../", "/tests/", ".pyc", ".pyi")
    return [(name, digest) for name, digest, _ in rows if digest and not any(part in name for part in unused)]


def _has_hash(path: Path, recorded: str) -> bool:
    algorithm, _, expected = recorded.partition("=")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, algorithm).digest()
    return expected.rstrip("=") in (base64.urlsafe_b64encode(digest).decode().rstrip("="), digest.hex())
