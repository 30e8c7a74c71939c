"""Quirks of the kernels for standard operators."""

from onnxfix.graph import rank
from onnxfix.targets.quirks.quirk import Quirk
from onnxfix.targets.target import Effect, runtimes

QUIRKS = [
    Quirk(
        "GridSample",
        "CUDA's GridSample takes only 4-D input",
        Effect.FAILS,
        runtimes("cuda", last="1.24"),
        lambda node: rank(node.inputs[0]) not in (None, 4),
    ),
]
