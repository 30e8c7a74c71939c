"""Finds the sizes for which neither onnx's inference nor the file's declarations can be trusted.

A rewrite turns known sizes into constants, so a wrong size would give a wrong model.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph.nodes import ASK_FOR_SIZES, all_nodes, attribute
from onnxfix.graph.values import Dim, constant, dims, stored_tensor
from onnxfix.graph.windows import window_axes

UNSTEADY = "onnxfix.unsteady"  # on a value whose sizes may differ from the declared ones in a model that runs
MISINFERRED = "onnxfix.misinferred"  # on a value for which ONNX Runtime infers a size that its kernels do not give
SELECTED = "onnxfix.selected"  # on a value that is empty when an operator such as NonZero selects nothing
UNCONFIRMED = "onnxfix.unconfirmed"  # on a value whose declared sizes may hold only for the exporter's example
SELECTING = ("Compress", "NonMaxSuppression", "NonZero")
_SIZED_BY_DATA = frozenset("Compress Loop NonMaxSuppression NonZero SequenceAt Unique".split())
# The first of the operands whose elements decide the size of the result.
_SIZED_BY_OPERANDS = {
    **dict.fromkeys(["ConstantOfShape", "Range"], 0),
    **dict.fromkeys("CenterCropPad Expand Pad Reshape Resize Slice Split Tile Upsample".split(), 1),
}
_POOLS = ("AveragePool", "LpPool", "MaxPool")
_MAY_BE_UNRELIABLE = _SIZED_BY_DATA | {*_POOLS, "Resize", "STFT", "TopK", "Upsample"}


def concern(node: ir.Node) -> bool:
    """Whether the node's output sizes may be unreliable. This is a quick test that rules out most nodes."""
    return node.op_type in _MAY_BE_UNRELIABLE or reads(node, UNSTEADY)


def is_sized_by_data(node: ir.Node) -> bool:
    """Whether the node's output sizes depend on the data. Exporters declare the sizes that their example gave."""
    if node.op_type in _SIZED_BY_DATA:
        return True
    if node.op_type == "TopK" and len(node.inputs) > 1 and constant(node.inputs[1]) is None:
        return True
    return reads(node, UNSTEADY)


def is_doubted(value: ir.Value) -> bool:
    """Whether a value's declared sizes may be used only where inference confirms them."""
    return UNSTEADY in value.meta.data or UNCONFIRMED in value.meta.data


def sized_by_inputs(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values whose sizes can follow the elements of an input, such as the end of a Slice."""
    data: set[ir.Value | None] = {value for value in graph.inputs if stored_tensor(value) is None}
    sized: set[ir.Value | None] = set()
    for node in all_nodes(graph):
        sizing = node.inputs[_SIZED_BY_OPERANDS.get(node.op_type, len(node.inputs)) :]
        if not (data.isdisjoint(sizing) and sized.isdisjoint(node.inputs)):
            sized.update(node.outputs)
            yield from node.outputs
        if node.op_type not in ASK_FOR_SIZES and not data.isdisjoint(node.inputs):
            data.update(node.outputs)


def is_selected(node: ir.Node) -> bool:
    """Whether the node's output is sized by a selection such as NonZero.

    A scatter's is sized by its first input alone.
    """
    if node.op_type.startswith("Scatter"):
        return node.inputs[0] is not None and SELECTED in node.inputs[0].meta
    return node.op_type in SELECTING or reads(node, SELECTED)


def reads(node: ir.Node, mark: str) -> bool:
    return any(value is not None and mark in value.meta.data for value in node.inputs)


def asks_for_size(node: ir.Node, mark: str) -> bool:
    """Whether this is a Shape or Size of a marked value.

    ONNX Runtime folds those at load, from the sizes it assumes.
    """
    return node.op_type in ASK_FOR_SIZES and reads(node, mark)


def unbinds(node: ir.Node) -> bool:
    """Whether the node is a SplitToSequence whose pieces lose the axis.

    With a length given, onnx ignores `keepdims`. ONNX Runtime does not, and PyTorch's `unbind` relies on that.
    """
    if node.op_type != "SplitToSequence" or attribute(node, "keepdims", 1):
        return False
    return all(length is None or dims(length) == () for length in node.inputs[1:])


def disputed_axes(node: ir.Node, inferred: tuple[Dim, ...]) -> list[int]:
    """The axes of the output on which onnx and a release of ONNX Runtime disagree."""
    if node.op_type in _POOLS and attribute(node, "ceil_mode") and (node.version or 1) < 22:
        windows = enumerate(window_axes(node), start=2)
        return [axis for axis, window in windows if window.size is not None and window.may_start_in_padding]
    if node.op_type == "STFT" and "onesided" not in node.attributes:  # inference forgets that the default is 1
        return [2]
    if node.op_type not in ("Resize", "Upsample"):
        return []
    # The kernel multiplies in float32: 10 times 0.7 is 7 there, and 6 in onnx.
    given = node.inputs[1:2] if len(node.inputs) == 2 else node.inputs[2:3]
    scales, before = constant(given[0]) if given else None, dims(node.inputs[0])
    if scales is None or before is None or len(before) != len(inferred):
        return []
    axes = [axis % len(before) for axis in attribute(node, "axes") or range(len(before))]
    return [
        axis
        for axis, scale in zip(axes, scales.flat, strict=False)
        if isinstance(size := before[axis], int) and np.trunc(np.float32(scale) * np.float32(size)) != inferred[axis]
    ]
