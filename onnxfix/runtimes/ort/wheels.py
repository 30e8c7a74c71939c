"""Installs a release of ONNX Runtime into the cache."""

import os
import platform
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxfix.errors import Unavailable
from onnxfix.runtimes.install import cache, environments
from onnxfix.runtimes.install.environments import INSTALL_SECONDS, Environment, NotInIndex, Progress
from onnxfix.runtimes.install.tools import Deadline, execute
from onnxfix.runtimes.ort.cuda import null_device
from onnxfix.runtimes.ort.process import NULL_DEVICE_VARIABLE

_FIRST_WITH_NUMPY_2 = [1, 19]
_FIND_PACKAGE = "import importlib.util as u; print(u.find_spec('onnxruntime').submodule_search_locations[0])"
# The Linux wheels of releases 1.16 to 1.32, with their dependencies. Both are under the MIT licence.
_DOWNLOADS = {"onnxruntime": "about 40 MB", "onnxruntime-gpu": "about 180 to 330 MB"}


def cached_release(version: str, *, gpu: bool) -> Environment | None:
    found = (environments.cached(f"{package}-{version}", _requirements(package, version)) for package in _packages(gpu))
    return next(filter(None, found), None)


def install_release(
    version: str, progress: Progress = lambda _: None, *, gpu: bool = True, timeout: float = INSTALL_SECONDS
) -> Environment:
    """The environment with exactly this release; with `gpu`, in the GPU wheel where this platform has one."""
    obstacles = []
    for package in _packages(gpu):
        name, wanted = f"{package}-{version}", _requirements(package, version)
        try:
            return environments.install(name, wanted, progress, terms=_DOWNLOADS[package], timeout=timeout)
        except Unavailable as error:
            obstacles.append(f"cannot install {package} {version}: {error}")
            if not isinstance(error, NotInIndex):  # some patches, such as 1.20.2, came only as a GPU wheel
                break
    raise Unavailable(f"{obstacles[0].rstrip('.')}. Check the package index, or pass --python")


def on_null_device(environment: Environment, *, timeout: float = INSTALL_SECONDS) -> Environment:
    """The same installation with stubs for NVIDIA's libraries: CUDA sessions load, but compute nothing."""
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
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    settings = ("LD_LIBRARY_PATH", search_path), (NULL_DEVICE_VARIABLE, str(folder))
    return replace(environment, settings=environment.settings + settings)


def _version_key(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def _requirements(package: str, version: str) -> list[str]:
    return [f"{package}=={version}", "numpy" if _version_key(version) >= _FIRST_WITH_NUMPY_2 else "numpy<2"]


def _packages(gpu: bool) -> list[str]:
    has_gpu_wheel = sys.platform in ("linux", "win32") and platform.machine() in ("x86_64", "AMD64")
    return ["onnxruntime"] * (not (gpu and has_gpu_wheel)) + ["onnxruntime-gpu"] * has_gpu_wheel
