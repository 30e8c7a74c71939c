"""Python environments that hold one ONNX Runtime release each, cached between runs."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from onnxfix.errors import OnnxfixError
from onnxfix.runtime import null_device

# The one Python that every release from 1.16 on has wheels for.
_PYTHON = "3.11"
_FIRST_WITH_NUMPY_2 = [1, 19]
_FIND_PACKAGE = "import importlib.util as u; print(u.find_spec('onnxruntime').submodule_search_locations[0])"

Progress = Callable[[str], None]


class Unavailable(OnnxfixError):
    """A release or the null device cannot be set up on this machine."""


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


def cache_folder() -> Path:
    if chosen := os.environ.get("ONNXFIX_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxfix"


def version_key(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def cached_releases() -> list[tuple[str, Environment]]:
    ready = sorted(cache_folder().glob("onnxruntime-*/ready"))
    found = ((re.fullmatch(r"onnxruntime(?:-gpu)?-([\d.]+)", mark.parent.name), mark.parent) for mark in ready)
    return [(name[1], _environment_in(home)) for name, home in found if name]


def cached_release(version: str, *, gpu: bool) -> Environment | None:
    return next(filter(None, (cached(f"{package}-{version}") for package in _packages(gpu))), None)


def cached(name: str) -> Environment | None:
    home = cache_folder() / name
    return _environment_in(home) if (home / "ready").exists() else None


def install_release(version: str, progress: Progress = lambda _: None, *, gpu: bool = True) -> Environment:
    """The environment with exactly this release; with `gpu`, in the GPU wheel where this platform has one."""
    numpy = "numpy" if version_key(version) >= _FIRST_WITH_NUMPY_2 else "numpy<2"
    obstacles = []
    for package in _packages(gpu):  # some patches, such as 1.20.2, came only as a GPU wheel
        try:
            return install(f"{package}-{version}", [f"{package}=={version}", numpy], progress)
        except Unavailable as error:
            obstacles.append(f"cannot install {package} {version}: {error}")
    advice = f"Old releases need Python {_PYTHON}, which onnxfix fetches if uv is installed; or pass --python"
    raise Unavailable(f"{obstacles[0]}. {advice}")


def install(name: str, requirements: Sequence[str], progress: Progress) -> Environment:
    """The cache's environment of this name, made if it is not there yet."""
    home = cache_folder() / name
    environment = _environment_in(home)

    def relay(line: str) -> None:
        if line.lstrip().startswith("Download"):
            progress(f"Installing {name}: {line.strip()}")

    def build() -> None:
        progress(f"Installing {name} into {home} (once)")
        if uv := shutil.which("uv") or shutil.which("uv", path=Path(sys.executable).parent):
            _execute(uv, "venv", "--no-project", "--python", _PYTHON, home)
            _execute(uv, "pip", "install", "--python", environment.python, *requirements, on_line=relay)
        else:
            _execute(sys.executable, "-m", "venv", home)
            _execute(environment.python, "-m", "pip", "install", *requirements, on_line=relay)

    _build_once(home, build)
    return environment


def _packages(gpu: bool) -> list[str]:
    has_gpu_wheel = sys.platform in ("linux", "win32") and platform.machine() in ("x86_64", "AMD64")
    return ["onnxruntime"] * (not (gpu and has_gpu_wheel)) + ["onnxruntime-gpu"] * has_gpu_wheel


def _environment_in(home: Path) -> Environment:
    return Environment(home / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python"))


def on_null_device(environment: Environment) -> Environment:
    """The same installation with stand-ins for NVIDIA's libraries: CUDA sessions load, and compute nothing."""
    if reason := null_device.obstacle():
        raise Unavailable(reason)
    package = Path(_execute(environment.python, "-c", _FIND_PACKAGE).splitlines()[-1])
    providers = null_device.provider_libraries(package)
    if not providers:
        raise Unavailable("this environment has onnxruntime, not onnxruntime-gpu")
    folder = cache_folder() / f"null-device-{null_device.fingerprint(providers)}"
    _build_once(folder, lambda: null_device.build(providers, folder, _execute))
    return replace(environment, null_device=folder)


def _build_once(folder: Path, build: Callable[[], None]) -> None:
    """Run `build` unless it has finished before, in this or another process."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (folder / "ready").exists():
                shutil.rmtree(folder, ignore_errors=True)
                build()
                (folder / "ready").touch()
    except OSError as error:
        raise Unavailable(f"cannot write to {folder} ({error.strerror}); set ONNXFIX_CACHE") from error


def _execute(*command: str | Path, on_line: Progress = lambda _: None) -> str:
    """What the command prints, on either stream."""
    lines = []
    try:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as process:
            for line in process.stdout or ():
                lines.append(line)
                on_line(line)
    except OSError as error:
        raise Unavailable(f"cannot start {command[0]}: {error.strerror}") from error
    if process.returncode:
        raise Unavailable(f"{Path(command[0]).name} failed: {' '.join(' '.join(lines).split())[-300:]}")
    return "".join(lines)
