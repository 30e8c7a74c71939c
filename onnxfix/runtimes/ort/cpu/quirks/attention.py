"""The CPU provider's quirks in the standard Attention."""

import onnx_ir as ir

from onnxfix.graph import attribute, type_name
from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.attention import LENGTHS, MASK, scores_mode
from onnxfix.runtimes.ort.releases import releases


def _builds_a_mask(node: ir.Node) -> bool:
    is_boolean = has_input(node, MASK) and type_name(node.inputs[MASK]) == "bool"
    return is_boolean or has_input(node, LENGTHS) or bool(attribute(node, "is_causal"))


QUIRKS = [
    Quirk(
        "Attention",
        "Attention returns the lowest float for a masked score, not -inf",
        Effect.WRONG,
        releases("cpu", first="1.24"),
        lambda node: scores_mode(node) == 2 and _builds_a_mask(node),
        example=Example(
            23,
            "(float[1, 2, 3, 8] q, float[1, 2, 3, 8] k) => (y, scores)"
            ' { y, "", "", scores = Attention<is_causal = 1, qk_matmul_output_mode = 2>(q, k, k) }',
        ),
    ),
]
