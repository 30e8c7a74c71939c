"""Quirks of the operators that ONNX Runtime's optimizers write."""

from onnxfix.graph import stored_tensor, wants
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Quirk

QUIRKS = [
    Quirk(
        "com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization",
        "the kernel leaves its mean and inv_std_var outputs unwritten",
        Effect.WRONG,
        runtimes(last="1.29"),
        lambda node: wants(node, 1) or wants(node, 2),
    ),
    Quirk(
        "com.microsoft::ExpandDims",
        "a constant axis for ExpandDims can crash the process",
        Effect.FAILS,
        runtimes(last="1.27"),
        lambda node: stored_tensor(node.inputs[1]) is not None,
    ),
]
