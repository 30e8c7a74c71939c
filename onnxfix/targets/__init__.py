"""What a model has to run on. The target decides what is legal; passes only know how to rewrite.

Importing this package does not import onnx. `legality`, `validity` and the quirks do.
"""

from onnxfix.tables import RELEASES, Release, table
from onnxfix.targets.problems import EVERYWHERE, ORT, STANDARD, Effect, Problem, Runtime, runtimes, spans
from onnxfix.targets.provider import Provider
from onnxfix.targets.providers import PROVIDERS
from onnxfix.targets.target import Target

__all__ = [
    "EVERYWHERE",
    "ORT",
    "PROVIDERS",
    "RELEASES",
    "STANDARD",
    "Effect",
    "Problem",
    "Provider",
    "Release",
    "Runtime",
    "Target",
    "runtimes",
    "spans",
    "table",
]
