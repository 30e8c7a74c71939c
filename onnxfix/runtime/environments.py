"""Python environments that hold one ONNX Runtime release each, cached between runs."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from onnxfix.errors import OnnxfixError
from onnxfix.runtime import null_device

# The one Python that every release from 1.16 on has wheels for.
_PYTHON = "3.11"
_FIRST_WITH_NUMPY_2 = (1, 19)
_FIND_PACKAGE = "import importlib.util as u; print(u.find_spec('onnxruntime').submodule_search_locations[0])"


class Unavailable(OnnxfixError):
    """A release or the null device cannot be set up on this machine."""


@dataclass(frozen=True)
class Environment:
    python: Path = Path(sys.executable)
    null_device: Path | None = None

    @property
    def variables(self) -> dict[str, str]:
        # onnxfix's own import path could put another release in front of this environment's.
        variables = {} if self.python == Path(sys.executable) else {"PYTHONPATH": ""}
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


def install_release(version: str, progress: Callable[[str], None] = lambda _: None) -> Environment:
    """The environment with exactly this release: the GPU wheel where there is one for this platform."""
    has_gpu_wheel = sys.platform in ("linux", "win32") and platform.machine() in ("x86_64", "AMD64")
    package = "onnxruntime-gpu" if has_gpu_wheel else "onnxruntime"
    release = tuple(int(part) for part in version.split(".")[:2])
    requirements = [f"{package}=={version}", "numpy" if release >= _FIRST_WITH_NUMPY_2 else "numpy<2"]
    home = cache_folder() / f"{package}-{version}"
    python = home / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")

    def install() -> None:
        progress(f"Installing {package} {version} into {home} (once)")
        if uv := shutil.which("uv") or shutil.which("uv", path=Path(sys.executable).parent):
            _execute(uv, "venv", "--no-project", "--python", _PYTHON, home)
            _execute(uv, "pip", "install", "--python", python, *requirements)
        else:
            _execute(sys.executable, "-m", "venv", home)
            _execute(python, "-m", "pip", "install", *requirements)

    try:
        _build_once(home, install)
    except Unavailable as error:
        advice = f"Old releases need Python {_PYTHON}, which onnxfix fetches if uv is installed; or pass --python"
        raise Unavailable(f"cannot install {package} {version}: {error}. {advice}") from error
    return Environment(python)


def on_null_device(environment: Environment) -> Environment:
    """The same installation with stand-ins for NVIDIA's libraries: CUDA sessions load, and compute nothing."""
    if reason := null_device.obstacle():
        raise Unavailable(reason)
    package = Path(_execute(environment.python, "-c", _FIND_PACKAGE).strip())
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


def _execute(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise Unavailable(f"cannot start {command[0]}: {error.strerror}") from error
    if done.returncode:
        raise Unavailable(f"{Path(command[0]).name} failed: {' '.join(done.stderr.split())[-300:]}")
    return done.stdout
