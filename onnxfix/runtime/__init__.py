"""The only code that starts ONNX Runtime, always in a child process."""

from onnxfix.runtime.child import Child, RunFailure
from onnxfix.runtime.environments import Environment, Unavailable, install_release, on_null_device
from onnxfix.runtime.placement import Placement
from onnxfix.runtime.runner import HOST, Backend, Runner, outputs_of

__all__ = [
    "HOST",
    "Backend",
    "Child",
    "Environment",
    "Placement",
    "RunFailure",
    "Runner",
    "Unavailable",
    "install_release",
    "on_null_device",
    "outputs_of",
]
