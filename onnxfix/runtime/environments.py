"""Python environments that hold one runtime each, cached between runs."""

import contextlib
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import uv

from onnxfix.options import Notice
from onnxfix.runtime import cache, integrity, null_device
from onnxfix.runtime.package_index import users_index
from onnxfix.runtime.tools import Deadline, Failed, execute
from onnxfix.runtime.tools import Unavailable as Unavailable

INSTALL_SECONDS = 1800.0
# The one Python that every release from 1.16 on has wheels for.
_PYTHON = "3.11"
_FIRST_WITH_NUMPY_2 = [1, 19]
_FIND_PACKAGE = "import importlib.util as u; print(u.find_spec('onnxruntime').submodule_search_locations[0])"
# The Linux wheels of releases 1.16 to 1.32, with their dependencies. Both are under the MIT licence.
_DOWNLOADS = {"onnxruntime": "about 40 MB", "onnxruntime-gpu": "about 180 to 330 MB"}

Progress = Callable[[str], None]


class _NotInIndex(Unavailable):
    """The index answered, and has no such release for this platform."""


@dataclass(frozen=True)
class Environment:
    python: Path = Path(sys.executable)
    null_device: Path | None = None
    settings: tuple[tuple[str, str], ...] = ()  # environment variables

    @property
    def variables(self) -> dict[str, str]:
        # onnxfix's own import path could put another release in front of this environment's.
        variables = {} if self.python == Path(sys.executable) else {"PYTHONPATH": ""}
        variables |= self.settings
        if self.null_device is None:
            return variables
        search_path = filter(None, [str(self.null_device), os.environ.get("LD_LIBRARY_PATH")])
        return variables | {
            "LD_LIBRARY_PATH": os.pathsep.join(search_path),
            "ONNXFIX_NULL_DEVICE": str(self.null_device),
        }


def version_key(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def cached_release(version: str, *, gpu: bool) -> Environment | None:
    found = (cached(f"{package}-{version}", _requirements(package, version)) for package in _packages(gpu))
    return next(filter(None, found), None)


def cached(name: str, requirements: Sequence[str] = ()) -> Environment | None:
    """An environment that is damaged, or that does not meet the requirements, counts as absent."""
    home = cache.folder() / name
    is_sound = cache.is_complete(home) and not integrity.fault(home, requirements)
    return Environment(integrity.python_in(home)) if is_sound else None


def install_release(
    version: str, progress: Progress = lambda _: None, *, gpu: bool = True, timeout: float = INSTALL_SECONDS
) -> Environment:
    """The environment with exactly this release; with `gpu`, in the GPU wheel where this platform has one."""
    obstacles = []
    for package in _packages(gpu):
        name, requirements = f"{package}-{version}", _requirements(package, version)
        try:
            return install(name, requirements, progress, terms=_DOWNLOADS[package], timeout=timeout)
        except Unavailable as error:
            obstacles.append(f"cannot install {package} {version}: {error}")
            if not isinstance(error, _NotInIndex):  # some patches, such as 1.20.2, came only as a GPU wheel
                break
    raise Unavailable(f"{obstacles[0].rstrip('.')}. Check the package index, or pass --python")


def install(
    name: str, requirements: Sequence[str], progress: Progress, *, terms: str = "", timeout: float = INSTALL_SECONDS
) -> Environment:
    """The cache's environment of this name, made anew unless it is sound.

    `terms` tell the user the size of the download, and any licence that is not open source.
    """
    home, deadline = cache.folder() / name, Deadline(timeout)

    def build() -> None:
        pinned = " and ".join(wanted.replace("==", " ") for wanted in requirements if "==" in wanted)
        progress(Notice(f"Installing {pinned} into {home}{f' (a download of {terms})' if terms else ''}."))
        # uv links files from its own cache, so whatever damaged an environment has damaged those too.
        for options in ([], ["--no-cache"]):
            shutil.rmtree(home, ignore_errors=True)
            _fill(home, [*options, *requirements], deadline)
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
        with contextlib.suppress(Failed):  # where uv cannot get that Python, onnxfix's own serves for newer releases
            run("venv", "--no-project", "--python", _PYTHON, home)
    if not home.exists():
        run("venv", "--no-project", "--python", sys.executable, home)
    try:
        run("pip", "install", "--python", integrity.python_in(home), *index.arguments, *arguments)
    except Failed as failure:
        if "No solution found" not in failure.output:
            raise
        advice = f" Old releases need Python {_PYTHON}" if "ABI tag" in failure.output else ""
        raise _NotInIndex(f"{failure}{advice}") from failure


def _requirements(package: str, version: str) -> list[str]:
    return [f"{package}=={version}", "numpy" if version_key(version) >= _FIRST_WITH_NUMPY_2 else "numpy<2"]


def _packages(gpu: bool) -> list[str]:
    has_gpu_wheel = sys.platform in ("linux", "win32") and platform.machine() in ("x86_64", "AMD64")
    return ["onnxruntime"] * (not (gpu and has_gpu_wheel)) + ["onnxruntime-gpu"] * has_gpu_wheel


def on_null_device(environment: Environment, *, timeout: float = INSTALL_SECONDS) -> Environment:
    """The same installation with stand-ins for NVIDIA's libraries: CUDA sessions load, and compute nothing."""
    if reason := null_device.obstacle():
        raise Unavailable(reason)
    deadline = Deadline(timeout)
    run = partial(execute, deadline=deadline)
    found = run(environment.python, "-c", _FIND_PACKAGE, variables={**os.environ, **environment.variables})
    providers = null_device.provider_libraries(Path(found.splitlines()[-1]))
    if not providers:
        raise Unavailable("this environment has onnxruntime, not onnxruntime-gpu")
    folder = cache.folder() / f"null-device-{null_device.fingerprint(providers)}"
    cache.provide(
        folder, partial(null_device.is_sound, folder), partial(null_device.build, providers, folder, run), deadline
    )
    return replace(environment, null_device=folder)
