"""Quirks that several providers have in pooling."""

from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph import attribute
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
]
