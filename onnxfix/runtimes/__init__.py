"""The runtimes that models are repaired for, and the interface through which the core knows them.

`runtime.py` and `runner.py` are that interface, and what this module exports is enough to implement it.
`registry.py` finds the implementations. Nothing outside this package imports `ort` or `tensorrt`.
"""

from onnxfix.errors import RunFailure, Unavailable
from onnxfix.runtimes.runner import Placement, Runner, outputs_of
from onnxfix.runtimes.runtime import Message, Runtime
from onnxfix.runtimes.traits import Trait
from onnxfix.runtimes.versions import Release, Version

__all__ = [
    "Message",
    "Placement",
    "Release",
    "RunFailure",
    "Runner",
    "Runtime",
    "Trait",
    "Unavailable",
    "Version",
    "outputs_of",
]
