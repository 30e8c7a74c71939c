"""Whether a model is legal for a target. The target decides that, and passes only know how to rewrite.

Importing this package does not import onnx. `check`, `validity` and the quirks do.
"""

from onnxfix.legality.problems import STANDARD, Effect, Problem
from onnxfix.legality.target import Target
from onnxfix.runtimes import Release, Trait
from onnxfix.runtimes.registry import RUNTIMES, all_releases, releases_with, releases_without

__all__ = [
    "RUNTIMES",
    "STANDARD",
    "Effect",
    "Problem",
    "Release",
    "Target",
    "Trait",
    "all_releases",
    "releases_with",
    "releases_without",
]
