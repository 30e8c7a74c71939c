"""Quirks that several providers have in reductions."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims
from onnxfix.legality.conditions.axes import REDUCTIONS
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases


def reduces_no_axis(node: ir.Node) -> bool:
    axes = operand(node, 1)
    if not attribute(node, "noop_with_empty_axes"):
        return False
    return axes is None or (dims(axes) == (0,) and node.op_type != "ReduceSum")


QUIRKS = [
    Quirk(
        " ".join(REDUCTIONS),
        "a reduction mishandles noop_with_empty_axes",
        Effect.WRONG,
        releases(last="1.23"),
        reduces_no_axis,
        "Reduction on all axes, output size should be 1",
        example=Example(18, "(float[2, 3] x) => (y) { y = ReduceSumSquare<noop_with_empty_axes = 1>(x) }"),
    ),
]
