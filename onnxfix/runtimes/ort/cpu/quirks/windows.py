"""Quirks of the CPU's kernels for pooling and convolution."""

from onnxfix.legality.conditions.windows import is_dilated
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.windows import counts_padding_of_overhang
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "AveragePool",
        "AveragePool counts what lies beyond the padding when ceil_mode pushes a window there",
        Effect.WRONG,
        releases("cpu", last="1.28"),  # from 1.21 on only before opset 19, or in the blocked layout
        lambda node: counts_padding_of_overhang(node) and not is_dilated(node),
        example=Example(
            13,
            "(float[1, 1, 6] x) => (y)"
            " { y = AveragePool<kernel_shape = [3], strides = [2], ceil_mode = 1, count_include_pad = 1>(x) }",
            x=1,
            y=1,
        ),
    ),
]
