"""The CUDA provider's quirks in pooling."""

import numpy as np

from onnxfix.graph import attribute, rank
from onnxfix.graph.windows import WindowAxis, window_axes
from onnxfix.legality.conditions.types import compares_doubles_as_floats
from onnxfix.legality.conditions.windows import is_dilated
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.quirks.pooling import on_any_axis
from onnxfix.runtimes.ort.releases import releases


def _is_padded_unevenly(axis: WindowAxis) -> bool:
    return any(begin != end for begin, end in map(axis.pads_at, axis.sizes))


QUIRKS = [
    Quirk(
        "MaxPool",
        "with indices or dilations, CUDA's MaxPool compares float64 values with a maximum rounded to float32",
        Effect.WRONG,
        releases("cuda", last="1.31"),  # 1.32 is right; no earlier release is known to have the fix
        compares_doubles_as_floats,
        example=Example(
            13,
            "(double[1, 1, 4, 4] x) => (y, at) { y, at = MaxPool<kernel_shape = [2, 2]>(x) }",
            x=1 + np.arange(16, 0, -1) * 1e-10,
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "MaxPool",
        "CUDA's MaxPool misplaces a dilated window that starts in the padding",
        Effect.WRONG,
        releases("cuda"),  # reported against 1.28; no release is known to have the fix
        on_any_axis(lambda axis: axis.dilation > 1 and axis.pads[0] > 0),
        example=Example(
            13,
            "(float[1, 1, 6] x) => (y) { y = MaxPool<kernel_shape = [2], dilations = [2], pads = [1, 1]>(x) }",
            x=[5, 1, 4, 2, 6, 3],
        ),
        basis=Basis.SOURCE,
    ),
    Quirk(
        "GlobalAveragePool GlobalMaxPool",
        "a global pool over one spatial axis crashes the process",
        Effect.FAILS,
        releases("cuda", first="1.17", last="1.17"),
        lambda node: rank(node.inputs[0]) == 3,
        example=Example(13, "(float[2, 3, 4] x) => (y) { y = GlobalMaxPool(x) }"),
    ),
    Quirk(
        "AveragePool",
        "CUDA's AveragePool counts the padding at the start of an axis for its end too",
        Effect.WRONG,
        releases("cuda", last="1.28"),
        lambda node: attribute(node, "count_include_pad") and any(map(_is_padded_unevenly, window_axes(node))),
        example=Example(
            13,
            "(float[1, 1, 6] x) => (y)"
            " { y = AveragePool<kernel_shape = [3], pads = [0, 1], count_include_pad = 1>(x) }",
        ),
        basis=Basis.SOURCE,
    ),
    Quirk(
        "AveragePool",
        "CUDA's AveragePool ignores dilations",
        Effect.WRONG,
        releases("cuda", last="1.28"),
        is_dilated,
        example=Example(19, "(float[1, 1, 6] x) => (y) { y = AveragePool<kernel_shape = [2], dilations = [2]>(x) }"),
        basis=Basis.SOURCE,
    ),
]
