"""Quirks of the CPU's kernels for pooling and convolution."""

from onnxfix.targets.example import Example
from onnxfix.targets.ort.quirks.windows import counts_padding_of_overhang, is_dilated
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Quirk

QUIRKS = [
    Quirk(
        "AveragePool",
        "AveragePool counts what lies beyond the padding when ceil_mode pushes a window there",
        Effect.WRONG,
        runtimes("cpu", last="1.28"),  # from 1.21 on only before opset 19, or in the blocked layout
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
