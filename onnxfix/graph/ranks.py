"""The ranks that onnx's inference leaves open when axes, pads or sizes are known only at run time."""

import onnx_ir as ir

from onnxfix.graph.nodes import attribute
from onnxfix.graph.values import dims, rank

_KEEP_THE_RANK = frozenset("CumProd CumSum DFT Pad Resize Slice Split Tile TopK Upsample".split())


def output_rank(node: ir.Node) -> int | None:
    """The rank that every output of a standard node has, whatever the values of its inputs."""
    given = rank(node.inputs[0]) if node.inputs and not node.domain else None
    if given is None:
        return None
    is_reduction = node.op_type.startswith("Reduce")
    if node.op_type in _KEEP_THE_RANK or (is_reduction and attribute(node, "keepdims", 1)):
        return given
    axes = dims(node.inputs[1]) if len(node.inputs) > 1 else None
    if axes is None or len(axes) != 1 or not isinstance(axes[0], int) or axes[0] == 0:
        return None
    if node.op_type == "Unsqueeze":
        return given + axes[0]
    return given - axes[0] if (is_reduction or node.op_type == "Squeeze") and axes[0] <= given else None
