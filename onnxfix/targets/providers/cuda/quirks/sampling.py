"""Quirks of CUDA's kernels for GridSample, Resize and Pad."""

from onnxfix.graph import attribute, rank
from onnxfix.targets.ort.quirks.sampling import is_channels_last
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Quirk

QUIRKS = [
    Quirk(
        "GridSample",
        "CUDA's GridSample takes only 4-D input",
        Effect.FAILS,
        runtimes("cuda", last="1.24"),
        lambda node: rank(node.inputs[0]) == 5,
        "Only 4-D tensor is supported",
    ),
    Quirk(
        "Resize",
        "CUDA's Resize interpolates along the last two axes, even of a channels-last image",
        Effect.WRONG,
        runtimes("cuda"),
        is_channels_last,
    ),
    Quirk(
        "Resize",
        "CUDA's cubic Resize with antialias ignores cubic_coeff_a, and leaves part of a smaller image unwritten",
        Effect.WRONG,
        runtimes("cuda", last="1.23"),
        lambda node: attribute(node, "mode") == "cubic" and attribute(node, "antialias"),
    ),
]
