"""The ranks that onnx's inference leaves open when axes, pads or sizes are known only at run time."""

import onnx_ir as ir

from onnxfix.graph.nodes import attribute
from onnxfix.graph.values import dims, rank

_KEEP_THE_RANK = frozenset("CumProd CumSum DFT Pad Resize Slice Split Tile TopK Upsample".split())


def output_rank(node: ir.Node) -> int | None:
    """The rank that every output of a standard node has, whatever the values of its inputs."""
    if node.domain or not node.inputs:
        return None
    op, given, listed = node.op_type, rank(node.inputs[0]), _length(node.inputs[1]) if len(node.inputs) > 1 else None
    if op == "Reshape":
        return listed
    if op in _KEEP_THE_RANK or (op.startswith("Reduce") and attribute(node, "keepdims", 1)):
        return given
    if given is None or not listed:
        return None
    if op == "Unsqueeze":
        return given + listed
    return given - listed if (op == "Squeeze" or op.startswith("Reduce")) and listed <= given else None


def _length(vector: ir.Value | None) -> int | None:
    shape = dims(vector) or ()
    return shape[0] if len(shape) == 1 and isinstance(shape[0], int) else None
