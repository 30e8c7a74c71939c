"""The CPU provider's kernels that are wrong only for NaN, or for integers beyond 2^53.

They are reported only where a model input can bring such a value. Values that the model computes are assumed to be
ordinary.
"""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, type_name
from onnxfix.graph.chains import is_returned, reachable, readers
from onnxfix.graph.folded import upstream
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk, is_model_input
from onnxfix.runtimes.ort.releases import releases


def _compares_float_inputs(node: ir.Node) -> bool:
    is_float = type_name(node.inputs[0]) in ("float16", "float", "double")
    return is_float and len(node.inputs) > 1 and all(map(is_model_input, node.inputs)) and is_returned(node)


def _reads_int64_input(node: ir.Node) -> bool:
    return type_name(node.inputs[0]) == "int64" and is_model_input(node.inputs[0])


def _sums_int64_input(node: ir.Node) -> bool:
    """Whether it sums an int64 model input into a model output, directly or through nodes that only reshape."""
    x = [None, *upstream(node.inputs[0], lambda before: before.inputs[0] if _only_moves(before) else None)][-1]
    after = filter(_only_moves, reachable(node, readers, _only_moves))
    return type_name(x) == "int64" and is_model_input(x) and any(map(is_returned, (node, *after)))


def _only_moves(node: ir.Node) -> bool:
    return node.op_type in ("Expand", "Identity", "Reshape") and bool(node.inputs)


QUIRKS = [
    Quirk(
        "Max Min",
        "Max and Min can drop a NaN that the caller passes",
        Effect.WRONG,
        releases("cpu", last="1.18"),
        _compares_float_inputs,
        example=Example(
            13,
            "(float[4] a, float[4] b) => (y) { y = Max(a, b) }",
            a=[np.nan, 1],
            b=[1, np.nan],
        ),
    ),
    Quirk(
        "Mod",
        "Mod with fmod rounds the caller's int64 to float64",
        Effect.WRONG,
        releases("cpu", last="1.31"),
        lambda node: attribute(node, "fmod") and _reads_int64_input(node),
        example=Example(13, "(int64[2] x) => (y) { y = Mod<fmod = 1>(x, by) }", x=[2**60 + 1], by=[10]),
    ),
    Quirk(
        "ReduceSum",
        "ReduceSum rounds the caller's int64 to float64",
        Effect.WRONG,
        releases("cpu", first="1.27"),
        _sums_int64_input,
        example=Example(13, "(int64[2, 2] x) => (y) { y = ReduceSum(x, axes) }", x=[2**53 + 1, 2], axes=[1]),
    ),
]
