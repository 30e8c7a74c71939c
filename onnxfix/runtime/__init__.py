"""The only code that starts a runtime, always in a child process."""

from onnxfix.runtime.child import Child, RunFailure
from onnxfix.runtime.environments import Environment, Unavailable, install_release, on_null_device
from onnxfix.runtime.ort_process import HOST, Backend, OrtProcess
from onnxfix.runtime.runner import Placement, Runner, outputs_of

__all__ = [
    "HOST",
    "Backend",
    "Child",
    "Environment",
    "OrtProcess",
    "Placement",
    "RunFailure",
    "Runner",
    "Unavailable",
    "install_release",
    "on_null_device",
    "outputs_of",
]
