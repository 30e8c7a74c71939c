"""Quirks of the operators that ONNX Runtime's optimizers write."""

import numpy as np

from onnxfix.graph import wants
from onnxfix.graph.folded import (
    is_constant,
)
from onnxfix.targets.example import Example
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Quirk

QUIRKS = [
    Quirk(
        "com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization",
        "the kernel leaves its mean and inv_std_var outputs unwritten",
        Effect.WRONG,
        runtimes("cpu", last="1.29") | runtimes("cuda"),
        lambda node: wants(node, 1) or wants(node, 2),
        example=Example(
            13,
            "(float[1, 2, 4] x, float[1, 2, 4] skip) => (y, mean) <float[4] gamma>"
            " { y, mean = com.microsoft.SkipLayerNormalization(x, skip, gamma) }",
        ),
    ),
    Quirk(
        "com.microsoft::ExpandDims",
        "a constant axis for ExpandDims can crash the process",
        Effect.FAILS,
        runtimes(last="1.27"),
        lambda node: is_constant(node.inputs[1]),
        example=Example(13, "(float[2, 3] x) => (y) { y = com.microsoft.ExpandDims(x, axis) }", axis=np.int32(-1)),
    ),
]
