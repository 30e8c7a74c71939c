"""The CPU provider's quirks in pooling."""

import onnx_ir as ir

from onnxfix.graph import rank, type_name, wants
from onnxfix.graph.windows import window_axes
from onnxfix.legality.conditions.windows import is_dilated
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.pooling import counts_padding_of_overhang
from onnxfix.runtimes.ort.releases import releases


def _hands_negative_padding_to_mlas(pool: ir.Node) -> bool:
    axes = window_axes(pool)
    if type_name(pool.inputs[0]) not in ("float", "float16") or wants(pool, 1):
        return False
    if pool.op_type == "AveragePool" and (pool.version or 1) >= 19:
        return False
    return any(axis.is_same and min(map(axis.same_total, axis.sizes)) < 0 for axis in axes)


QUIRKS = [
    Quirk(
        "AveragePool MaxPool",
        "the CPU refuses SAME padding with a stride that steps over the end",
        Effect.FAILS,
        releases("cpu", first="1.30"),
        _hands_negative_padding_to_mlas,
        "padding values must be non-negative",
        example=Example(
            13,
            '(float[1, 1, 4] x) => (y) { y = MaxPool<kernel_shape = [1], strides = [2], auto_pad = "SAME_UPPER">(x) }',
            x=range(4),
            y=[0, 2],
        ),
    ),
    Quirk(
        "GlobalAveragePool GlobalLpPool GlobalMaxPool",
        "a global pool takes at most three spatial axes",
        Effect.FAILS,
        releases("cpu"),
        lambda node: (rank(node.inputs[0]) or 0) > 5,
        "Unsupported pooling size",
        example=Example(13, "(float[1, 2, 2, 2, 2, 2] x) => (y) { y = GlobalAveragePool(x) }"),
    ),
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
