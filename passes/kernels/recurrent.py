"""RNN, GRU and LSTM."""

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, need_dim
from onnxfix.rewrite import Unsupported, rewrites

_BATCH_FIRST_INPUTS = (0, 5, 6)  # X, initial_h, initial_c


@rewrites("RNN", "GRU", "LSTM", opset=22)
def sequence_first_recurrence(op: Builder, node: ir.Node) -> Outputs:
    """Run a recurrent layer with `layout=0`, between Transposes, and with its `hidden_size` stated.

    No provider takes `layout=1` or infers the hidden size, although the standard allows both.
    """
    hidden_size = attribute(node, "hidden_size") or need_dim(node.inputs[2], -1, "recurrence weights")
    if not attribute(node, "layout"):
        if "hidden_size" in node.attributes:
            raise Unsupported("a loop over the time steps would launch dozens of kernels for each of them")
        return op.like(node, hidden_size=hidden_size)
    operands = [
        op.Transpose(value, perm=[1, 0, 2]) if value is not None and position in _BATCH_FIRST_INPUTS else value
        for position, value in enumerate(node.inputs)
    ]
    return [
        None if value.name == "" else op.Transpose(value, perm=[1, 0, 2] if position else [2, 0, 1, 3])
        for position, value in enumerate(op.like(node, operands, layout=None, hidden_size=hidden_size))
    ]
