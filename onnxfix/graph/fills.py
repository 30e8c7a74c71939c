"""Follows the huge constants that attention masks are filled with."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph.nodes import all_nodes, attribute, op_name
from onnxfix.graph.values import stored_tensor

# These only move the elements of their first input.
MOVES = frozenset("Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Trilu Unsqueeze".split())
LEAST_FILL = 0.99e4  # attention masks use -1e4 and beyond
_LARGEST_TO_READ = 2**22
_PICKS = {
    "Cast": slice(1),
    "Concat": slice(None),
    "Div": slice(1),
    "Mul": slice(None),
    "Neg": slice(1),
    "ScatterND": slice(0, 3, 2),
    "Where": slice(1, 3),
}
_ADDS = ("Add", "Sub", "Sum")


def fills(graph: ir.Graph) -> dict[ir.Value, float]:
    """Each value that may hold a mask's fill, with the largest finite magnitude that the fills in it add up to."""
    found: dict[ir.Value, float] = {}
    scores = [node.inputs[0] for node in all_nodes(graph) if op_name(node) == "Softmax" and node.inputs]

    def fill_of(value: ir.Value | None) -> float:
        if value and value not in found and (fill := _stored_fill(stored_tensor(value))):
            found[value] = fill
        return found.get(value, 0) if value else 0

    for node in all_nodes(graph) if scores else ():
        name, fill = op_name(node), 0.0
        if name in _ADDS:
            fill = sum(map(fill_of, node.inputs))
        elif name in MOVES or name in _PICKS:
            fill = max(map(fill_of, node.inputs[_PICKS.get(name, slice(1))]), default=0)
        elif name in ("Max", "Min"):  # a fill that is cut
            fill = min(map(fill_of, node.inputs), default=0)
        elif name == "ConstantOfShape":
            fill = _stored_fill(attribute(node, "value"))
        found |= {value: fill for value in node.outputs if fill and value.dtype and value.dtype.is_floating_point()}
    return _feeding(scores, found)


def _stored_fill(tensor: ir.TensorProtocol | None) -> float:
    if tensor is None or not tensor.dtype.is_floating_point() or tensor.size > _LARGEST_TO_READ:
        return 0
    elements = tensor.numpy().astype(np.float64)
    largest = float(np.abs(elements[np.isfinite(elements)]).max(initial=0))
    return largest if largest >= LEAST_FILL else 0


def _feeding(scores: list[ir.Value | None], found: dict[ir.Value, float]) -> dict[ir.Value, float]:
    """A huge constant that reaches no Softmax is a factor or an offset, and not a mask."""
    pending, kept = list(scores), {}
    while pending:
        if (value := pending.pop()) and value in found and value not in kept:
            kept[value] = found[value]
            pending += node.inputs if (node := value.producer()) else ()
    return kept
