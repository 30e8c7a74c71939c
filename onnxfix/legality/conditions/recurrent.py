"""The operands of recurrent layers."""

import onnx_ir as ir

from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.folding import is_known_at_load


def has_only_a_late_bias(node: ir.Node) -> bool:
    """A recurrent kernel packs constant weights once, with whatever bias it can see then."""
    return has_input(node, 3) and [*map(is_known_at_load, node.inputs[1:4])] == [True, True, False]
