"""Quirks that several providers have in ExpandDims, Split and Squeeze."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, type_name
from onnxfix.graph.folded import is_constant
from onnxfix.legality.conditions.operands import fixed
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases


def _lists_axes_out_of_order(squeeze: ir.Node) -> bool:
    axes: list[int] = attribute(squeeze, "axes", [])
    return (squeeze.version or 1) < 11 and axes != sorted(axes)


def reduced_type(node: ir.Node) -> str | None:
    """The type in which a scatter adds, multiplies or compares, if it does."""
    return type_name(node.inputs[0]) if attribute(node, "reduction") in ("add", "mul", "max", "min") else None


QUIRKS = [
    Quirk(
        "Squeeze",
        "before opset 11, a Squeeze's shape is inferred wrongly if its axes are out of order",
        Effect.WRONG,
        releases(),
        _lists_axes_out_of_order,
        example=Example(
            10, "(float[4, 1, 1, 3] x) => (int64[n] y) { s = Squeeze<axes = [2, 1]>(x) y = Shape(s) }", y=[4, 3]
        ),
    ),
    Quirk(
        "Split",
        "Split takes no num_outputs beyond the size of its axis",
        Effect.FAILS,
        releases(last="1.31"),
        lambda node: fixed(node, 0, attribute(node, "axis", 0)) in range(attribute(node, "num_outputs", 0)),
        "Invalid num_outputs value of",
        example=Example(18, "(float[1, 3] x) => (y, rest) { y, rest = Split<num_outputs = 2>(x) }"),
    ),
    Quirk(
        "com.microsoft::ExpandDims",
        "a constant axis for ExpandDims can crash the process",
        Effect.FAILS,
        releases(last="1.27"),
        lambda node: is_constant(node.inputs[1]),
        example=Example(13, "(float[2, 3] x) => (y) { y = com.microsoft.ExpandDims(x, axis) }", axis=np.int32(-1)),
    ),
]
