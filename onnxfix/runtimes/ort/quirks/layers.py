"""Everyday layers that some releases refuse, or crash on, in one of their forms."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, type_name, wants
from onnxfix.graph.chains import feeds, reachable, readers
from onnxfix.graph.folded import idle_input
from onnxfix.graph.windows import window_axes
from onnxfix.legality.conditions.operands import has_input, is_one_number
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases


def _looks_like_start_of_attention(norm: ir.Node) -> bool:
    """AttentionFusion reads the bias of any normalization whose result is read two to six times."""
    left = [node for node in reachable(norm, readers, lambda node: bool(idle_input(node))) if not idle_input(node)]
    return not has_input(norm, 2) and sum(feeds(norm, value) for node in left for value in node.inputs) > 1


def _normalizes_single_elements(norm: ir.Node) -> bool:
    """A scale of one element tells the width of dynamic rows: these releases broadcast none along a row."""
    row = (dims(norm.inputs[0]) or ())[attribute(norm, "axis", -1) :]
    is_open = not all(isinstance(size, int) for size in row)
    return set(row) == {1} or (is_open and is_one_number(norm.inputs[1]))


def _hands_negative_padding_to_mlas(pool: ir.Node) -> bool:
    axes = window_axes(pool)
    if type_name(pool.inputs[0]) not in ("float", "float16") or wants(pool, 1):
        return False
    if pool.op_type == "AveragePool" and (pool.version or 1) >= 19:
        return False
    return any(axis.is_same and min(map(axis.same_total, axis.sizes)) < 0 for axis in axes)


QUIRKS = [
    Quirk(
        "LayerNormalization",
        "the optimizer crashes the process on a LayerNormalization that has several readers and no bias",
        Effect.FAILS,
        releases(last="1.18"),
        _looks_like_start_of_attention,
        kind=OPTIMIZER_BUG,
        example=Example(
            17, "(float[2, 4] x) => (y, z) <float[4] scale> { t = LayerNormalization(x, scale) y = Neg(t) z = Abs(t) }"
        ),
    ),
    Quirk(
        "LayerNormalization RMSNormalization",
        "a normalization takes no rows of one element",
        Effect.FAILS,
        releases("cpu", first="1.21", last="1.23") | releases("cuda", last="1.23"),
        _normalizes_single_elements,
        "Size of X.shape[axis:] must be larger than 1, got 1",
        example=Example(17, "(float[3, 1] x) => (y) <float[1] scale> { y = LayerNormalization(x, scale) }"),
    ),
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
]
