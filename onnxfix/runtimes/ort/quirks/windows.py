"""Quirks of pooling and convolution."""

from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph import attribute, rank
from onnxfix.graph.windows import WindowAxis, window_axes
from onnxfix.legality.conditions.windows import is_dilated, skips_the_start
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import ORT, releases

_POOLS = "AveragePool LpPool MaxPool"


def on_any_axis(condition: Callable[[WindowAxis], object]) -> Callable[[ir.Node], bool]:
    return lambda node: any(map(condition, window_axes(node)))


def counts_padding_of_overhang(node: ir.Node) -> bool:
    return bool(attribute(node, "count_include_pad")) and any(axis.overhang for axis in window_axes(node))


QUIRKS = [
    Quirk(
        _POOLS,
        "with ceil_mode, this release keeps a last pooling window that sees only padding",
        Effect.WRONG,
        releases(last="1.20"),
        on_any_axis(lambda axis: axis.may_start_in_padding),
        example=Example(
            13,
            "(float[1, 1, 5] x) => (y)"
            " { y = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x) }",
        ),
    ),
    Quirk(
        _POOLS,
        "pooling works out SAME padding as if there were no dilations",
        Effect.WRONG,
        ORT,
        on_any_axis(lambda axis: axis.is_same and axis.dilation > 1 and axis.kernel > 1),
        example=Example(
            13,
            "(float[1, 1, 6] x) => (y)"
            ' { y = MaxPool<kernel_shape = [3], dilations = [2], auto_pad = "SAME_UPPER">(x) }',
        ),
    ),
    Quirk(
        _POOLS,
        "with SAME padding and a stride beyond the kernel, pooling skips the first elements",
        Effect.WRONG,
        ORT,
        on_any_axis(skips_the_start),
        example=Example(
            13,
            '(float[1, 1, 8] x) => (y) { y = MaxPool<kernel_shape = [1], strides = [4], auto_pad = "SAME_UPPER">(x) }',
            x=range(8),
            y=[0, 4],
        ),
    ),
    Quirk(
        _POOLS,
        "pooling takes no padding as large as its kernel",
        Effect.FAILS,
        ORT,
        on_any_axis(lambda axis: max(axis.pads) >= axis.kernel),
        "Pad should be smaller than kernel",
        example=Example(
            13,
            "(float[1, 1, 6] x) => (y)"
            " { y = AveragePool<kernel_shape = [2], pads = [2, 2], count_include_pad = 1>(x) }",
        ),
    ),
    Quirk(
        "AveragePool",
        "AveragePool divides a dilated window that ceil_mode pushes beyond the padding by less than ONNX does",
        Effect.WRONG,
        releases(first="1.21"),
        lambda node: counts_padding_of_overhang(node) and is_dilated(node),
        example=Example(
            19,
            "(float[1, 1, 6] x) => (y)"
            " { y = AveragePool<kernel_shape = [3], strides = [2], dilations = [2], ceil_mode = 1,"
            " count_include_pad = 1>"
            "(x) }",
        ),
    ),
    Quirk(
        f"{_POOLS} MaxUnpool",
        "pooling takes at most three spatial axes",
        Effect.FAILS,
        ORT,
        lambda node: len(window_axes(node)) > 3,
        "Unsupported pooling size",
        example=Example(13, "(float[1, 1, 3, 3, 3, 3] x) => (y) { y = MaxPool<kernel_shape = [2, 2, 2, 2]>(x) }"),
    ),
    Quirk(
        "Conv",
        "Conv takes no dilations with SAME padding",
        Effect.FAILS,
        ORT,
        on_any_axis(lambda axis: axis.is_same and axis.dilation > 1),
        "Dilation not supported for AutoPadType::SAME_UPPER or AutoPadType::SAME_LOWER",
        example=Example(
            13,
            "(float[1, 1, 6, 6] x) => (y) <float[1, 1, 3, 3] w>"
            ' { y = Conv<dilations = [2, 2], auto_pad = "SAME_UPPER">(x, w) }',
        ),
    ),
    Quirk(
        "LRN",
        "LRN takes only an odd size",
        Effect.FAILS,
        ORT,
        lambda node: attribute(node, "size") % 2 == 0,
        "% 2 == 1 was false",
        example=Example(13, "(float[4, 4, 2, 2] x) => (y) { y = LRN<size = 2>(x) }"),
    ),
    Quirk(
        "LRN",
        "LRN takes only 4-D input",
        Effect.FAILS,
        ORT,
        lambda node: rank(node.inputs[0]) not in (None, 4),
        "NumDimensions() == 4 was false",
        example=Example(13, "(float[1, 4, 5] x) => (y) { y = LRN<size = 3>(x) }"),
    ),
]
