"""Conditions on the inputs of RNN, GRU and LSTM."""

import onnx_ir as ir

from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.folding import is_known_at_load


def has_only_a_late_bias(node: ir.Node) -> bool:
    """Whether W and R are constant and the bias is not. CUDA packs constant weights once, before such a bias exists."""
    return has_input(node, 3) and [*map(is_known_at_load, node.inputs[1:4])] == [True, True, False]
