"""The CPU provider's quirks in ReverseSequence, ScatterElements and ScatterND."""

import onnx_ir as ir

from onnxfix.graph import attribute, type_name
from onnxfix.graph.folded import folded_constant
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk, is_model_input
from onnxfix.runtimes.ort.quirks.indexing import reduced_type
from onnxfix.runtimes.ort.releases import releases


def _may_have_empty_sequence(node: ir.Node) -> bool:
    lengths = folded_constant(node.inputs[1])
    return is_model_input(node.inputs[1]) if lengths is None else 0 in lengths


QUIRKS = [
    Quirk(
        "ScatterElements ScatterND",
        "the CPU's scatter takes no minimum or maximum of booleans",
        Effect.FAILS,
        releases("cpu"),
        lambda node: attribute(node, "reduction") in ("min", "max") and type_name(node.inputs[0]) == "bool",
        "bool data type is not supported with Scatter",
        example=Example(
            18, '(bool[3] x, bool[2] new) => (y) { y = ScatterElements<reduction = "min">(x, at, new) }', at=[0, 2]
        ),
    ),
    Quirk(
        "ScatterElements ScatterND",
        "the CPU's scatter lacks reductions in half precision",
        Effect.FAILS,
        releases("cpu"),
        lambda node: reduced_type(node) in ("float16", "bfloat16"),
        "data type is not supported with Scatter",
        example=Example(
            16, '(float16[4] x, float16[2] u) => (y) { y = ScatterElements<reduction = "add">(x, at, u) }', at=[1, 3]
        ),
    ),
    Quirk(
        "ReverseSequence",
        "ReverseSequence loses a sequence whose length is 0",
        Effect.WRONG,
        releases("cpu", last="1.27"),
        _may_have_empty_sequence,
        example=Example(
            13, "(float[3, 2] x, int64[2] lengths) => (y) { y = ReverseSequence(x, lengths) }", lengths=[0, 2]
        ),
    ),
]
