"""The WebGPU provider's quirks in ScatterND, Slice and Trilu."""

import onnx_ir as ir

from onnxfix.graph import attribute, type_name
from onnxfix.graph.folded import folded_constant
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.conditions.slices import may_step_back_from_within
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases


def _has_far_diagonal(trilu: ir.Node) -> bool:
    known = folded_constant(operand(trilu, 1))
    return known is not None and bool((abs(known.astype(float)) >= 2**31).any())


QUIRKS = [
    Quirk(
        "Slice",
        "WebGPU's Slice starts a negative step at the end of the axis, whatever it is told",
        Effect.WRONG,
        releases("webgpu"),
        may_step_back_from_within,
        example=Example(13, "(float[5] x) => (y) { y = Slice(x, s, e, a, t) }", s=[3], e=[0], a=[0], t=[-1]),
    ),
    Quirk(
        "ScatterND",
        "WebGPU's ScatterND reduces no float16",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: type_name(node.inputs[0]) == "float16" and attribute(node, "reduction", "none") != "none",
        "Reduction is not supported for data type",
        example=Example(
            16, '(float16[4] x, float16[1] u) => (y) { y = ScatterND<reduction = "add">(x, i, u) }', i=[[1]]
        ),
    ),
    Quirk(
        "Trilu",
        "WebGPU's Trilu takes no diagonal beyond int32",
        Effect.FAILS,
        releases("webgpu"),
        _has_far_diagonal,
        "k is out of range for WebGPU Trilu",
        example=Example(14, "(float[2, 3] x) => (y) { y = Trilu<upper = 0>(x, k) }", k=2**40),
    ),
]
