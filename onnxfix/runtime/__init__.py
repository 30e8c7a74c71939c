"""The only code that starts ONNX Runtime, always in a child process."""

from onnxfix.runtime.environments import Environment, Unavailable, install_release, on_null_device
from onnxfix.runtime.runner import Placement, RunFailure, Runner

__all__ = ["Environment", "Placement", "RunFailure", "Runner", "Unavailable", "install_release", "on_null_device"]
