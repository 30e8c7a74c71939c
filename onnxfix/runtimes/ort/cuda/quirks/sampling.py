"""Quirks of CUDA's kernels for GridSample, Resize and Pad."""

from onnxfix.graph import attribute, rank
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.quirks.sampling import is_channels_last
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "GridSample",
        "CUDA's GridSample takes only 4-D input",
        Effect.FAILS,
        releases("cuda", last="1.24"),
        lambda node: rank(node.inputs[0]) == 5,
        "Only 4-D tensor is supported",
        example=Example(20, "(float[1, 1, 3, 3, 3] x, float[1, 2, 2, 2, 3] grid) => (y) { y = GridSample(x, grid) }"),
    ),
    Quirk(
        "Resize",
        "CUDA's Resize interpolates along the last two axes, even of a channels-last image",
        Effect.WRONG,
        releases("cuda"),
        is_channels_last,
        example=Example(
            13, '(float[1, 4, 4, 3] x) => (y) { y = Resize<mode = "linear">(x, "", scales) }', scales=[1, 2.0, 2, 1]
        ),
        basis=Basis.SOURCE,
    ),
    Quirk(
        "Resize",
        "CUDA's cubic Resize with antialias ignores cubic_coeff_a, and leaves part of a smaller image unwritten",
        Effect.WRONG,
        releases("cuda", last="1.23"),
        lambda node: attribute(node, "mode") == "cubic" and attribute(node, "antialias"),
        example=Example(
            18,
            "(float[1, 1, 8, 8] x) => (y)"
            ' { y = Resize<mode = "cubic", antialias = 1, cubic_coeff_a = -0.5>(x, "", scales) }',
            scales=[1, 1, 0.5, 0.5],
        ),
        basis=Basis.SOURCE,
    ),
]
