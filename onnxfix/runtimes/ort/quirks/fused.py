"""Quirks of the operators that ONNX Runtime's optimizers write."""

import numpy as np

from onnxfix.graph import wants
from onnxfix.graph.folded import (
    is_constant,
)
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization",
        "the kernel leaves its mean and inv_std_var outputs unwritten",
        Effect.WRONG,
        releases("cpu", last="1.29") | releases("cuda"),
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
        releases(last="1.27"),
        lambda node: is_constant(node.inputs[1]),
        example=Example(13, "(float[2, 3] x) => (y) { y = com.microsoft.ExpandDims(x, axis) }", axis=np.int32(-1)),
    ),
]
