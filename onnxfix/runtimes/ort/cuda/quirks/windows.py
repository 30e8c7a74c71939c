"""Quirks of CUDA's kernels for pooling and convolution."""

import onnx_ir as ir

from onnxfix.graph import attribute
from onnxfix.graph.windows import WindowAxis, window_axes
from onnxfix.legality.conditions.windows import is_dilated
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.quirks.windows import on_any_axis
from onnxfix.runtimes.ort.releases import releases


def _is_padded_unevenly(axis: WindowAxis) -> bool:
    return any(begin != end for begin, end in map(axis.pads_at, axis.sizes))


def _crops_unevenly(node: ir.Node) -> bool:
    pads = attribute(node, "pads", [])
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :] or str(attribute(node, "auto_pad")).startswith("SAME")


QUIRKS = [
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
        "ConvTranspose",
        "CUDA leaves a ConvTranspose with unequal or SAME padding to the CPU",
        Effect.STRANDED,
        releases("cuda"),
        _crops_unevenly,
        "to CPU because it requires asymmetric padding",
        example=Example(
            13, "(float[1, 1, 4, 4] x) => (y) <float[1, 1, 3, 3] w> { y = ConvTranspose<pads = [0, 0, 1, 1]>(x, w) }"
        ),
    ),
]
