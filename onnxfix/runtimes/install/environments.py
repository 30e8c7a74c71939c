"""Python environments that hold one runtime each, cached between runs."""

import contextlib
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uv

from onnxfix.errors import Unavailable
from onnxfix.options import Notice
from onnxfix.runtimes.install import cache, integrity
from onnxfix.runtimes.install.package_index import users_index
from onnxfix.runtimes.install.tools import Deadline, Failed, execute

INSTALL_SECONDS = 1800.0
# The one Python that every release from 1.16 on has wheels for.
_PYTHON = "3.11"

Progress = Callable[[str], None]


class NotInIndex(Unavailable):
    """The index answered, and has no such release for this platform."""


@dataclass(frozen=True)
class Environment:
    python: Path = Path(sys.executable)
    settings: tuple[tuple[str, str], ...] = ()  # environment variables

    @property
    def variables(self) -> dict[str, str]:
        # onnxfix's own import path could put another release in front of this environment's.
        variables = {} if self.python == Path(sys.executable) else {"PYTHONPATH": ""}
        return variables | dict(self.settings)


def cached(name: str, requirements: Sequence[str] = ()) -> Environment | None:
    """The cached environment of this name, or None if it is missing, damaged or does not meet the requirements."""
    home = cache.folder() / name
    is_sound = cache.is_complete(home) and not integrity.fault(home, requirements)
    return Environment(integrity.python_in(home)) if is_sound else None


def install(
    name: str,
    requirements: Sequence[str],
    progress: Progress,
    *,
    terms: str = "",
    timeout: float = INSTALL_SECONDS,
    with_dependencies: bool = True,
) -> Environment:
    """Return the cached environment of this name, and install it first if it is missing or damaged.

    `terms` tell the user the size of the download, and any licence that is not open source.
    """
    home, deadline = cache.folder() / name, Deadline(timeout)

    def build() -> None:
        pinned = " and ".join(wanted.replace("==", " ") for wanted in requirements if "==" in wanted)
        progress(Notice(f"Installing {pinned} into {home}{f' (a download of {terms})' if terms else ''}."))
        # uv links files from its own cache, so whatever damaged an environment has damaged those too.
        for options in ([], ["--no-cache"]):
            shutil.rmtree(home, ignore_errors=True)
            _fill(home, [*options, *["--no-deps"] * (not with_dependencies), *requirements], deadline)
            if not (fault := integrity.fault(home, requirements)):
                return
        raise Unavailable(f"what was installed does not work: {fault}")

    cache.provide(home, lambda: cached(name, requirements) is not None, build, deadline)
    return Environment(integrity.python_in(home))


def _fill(home: Path, arguments: Sequence[str], deadline: Deadline) -> None:
    index = users_index()
    try:
        run = partial(execute, uv.find_uv_bin(), "--quiet", deadline=deadline, variables=index.variables)
    except FileNotFoundError as error:
        raise Unavailable("uv's program is missing; reinstall the package uv") from error
    if not sys.version.startswith(f"{_PYTHON}."):
        # If uv cannot get that Python, use onnxfix's own, which newer releases support.
        with contextlib.suppress(Failed):
            run("venv", "--no-project", "--python", _PYTHON, home)
    if not home.exists():
        run("venv", "--no-project", "--python", sys.executable, home)
    try:
        run("pip", "install", "--python", integrity.python_in(home), *index.arguments, *arguments)
    except Failed as failure:
        if "No solution found" not in failure.output:
            raise
        advice = f" Old releases need Python {_PYTHON}" if "ABI tag" in failure.output else ""
        raise NotInIndex(f"{failure}{advice}") from failure
