"""Installs TensorRT for RTX, and wraps the worker process that builds engines."""

import platform
import sys
from pathlib import Path

from onnxfix.runtimes import Unavailable
from onnxfix.runtimes.child import RuntimeProcess
from onnxfix.runtimes.install import environments
from onnxfix.runtimes.install.environments import INSTALL_SECONDS, Environment, Progress
from onnxfix.runtimes.runner import Feed

TERMS = "about 115 MB, under NVIDIA's own licence, which is not open source"
NOT_THERE = "neither tensorrt_rtx nor tensorrt"  # in the worker's words
_PACKAGES = ("tensorrt-rtx-cu13-libs", "tensorrt-rtx-cu13-bindings")


class EngineBuilder(RuntimeProcess):
    def __init__(self, environment: Environment, *, timeout: float = 300, memory: int | None = None) -> None:
        worker = Path(__file__).with_name("worker.py")
        super().__init__("TensorRT", environment.python, worker, environment.variables, timeout, memory)

    @property
    def product(self) -> str:
        return str(self._description["product"])

    def parse(self, model: Path) -> None:
        self.call("parse", model=str(model))

    def build(self, model: Path, least: Feed, most: Feed) -> list[list[int]]:
        """The shapes of the outputs, with -1 for a dynamic size. Raises `RunFailure` if there is no engine."""
        return list(self.call("build", model=str(model), least=dict(least), most=dict(most)))


def cached(version: str) -> Environment | None:
    return environments.cached(f"tensorrt-rtx-{version}", _requirements(version))


def _requirements(version: str) -> list[str]:
    return [*(f"{package}=={version}" for package in _PACKAGES), "numpy"]


def install(version: str, progress: Progress, *, timeout: float = INSTALL_SECONDS) -> Environment:
    """TensorRT for RTX, which builds engines without a GPU."""
    if found := cached(version):
        return found
    if sys.platform not in ("linux", "win32") or platform.machine() not in ("x86_64", "AMD64"):
        raise Unavailable("TensorRT for RTX is made only for Linux and Windows on x86-64")
    try:
        return environments.install(
            f"tensorrt-rtx-{version}", _requirements(version), progress, terms=TERMS, timeout=timeout
        )
    except Unavailable as obstacle:
        raise Unavailable(f"cannot install TensorRT for RTX {version}: {obstacle}") from obstacle
