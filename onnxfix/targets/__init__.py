"""What a model has to run on. The target decides what is legal; passes only know how to rewrite."""

from onnxfix.targets.tables import RELEASES, Release, table
from onnxfix.targets.target import EVERYWHERE, ORT, STANDARD, Effect, Problem, Runtime, Target, runtimes, spans

__all__ = [
    "EVERYWHERE",
    "ORT",
    "RELEASES",
    "STANDARD",
    "Effect",
    "Problem",
    "Release",
    "Runtime",
    "Target",
    "runtimes",
    "spans",
    "table",
]
