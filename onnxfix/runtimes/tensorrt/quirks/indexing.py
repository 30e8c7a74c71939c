"""TensorRT's quirks in Scatter, ScatterElements, ScatterND and Slice."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import NEEDS_PLUGIN
from onnxfix.runtimes.tensorrt.quirks import refused


def _slices_leading_axes(node: ir.Node) -> bool:
    starts = dims(operand(node, 1)) if operand(node, 3) is None else None
    return bool(starts) and starts != (rank(node.inputs[0]),) and rank(node.inputs[0]) is not None


def _scatters_more_than_the_data(node: ir.Node) -> bool:
    pairs = zip(dims(node.inputs[0]) or (), dims(node.inputs[1]) or (), strict=False)
    return any(isinstance(data, int) and isinstance(indices, int) and indices > data for data, indices in pairs)


QUIRKS = [
    refused(
        "Slice",
        "needs the axes of a Slice that does not cut them all",
        _slices_leading_axes,
        Example(13, "(float[4, 4] x) => (y) { y = Slice(x, starts, ends) }", starts=[1], ends=[3]),
    ),
    refused(
        "ScatterElements ScatterND",
        "has no scatter with a reduction, short of a plugin",
        lambda node: attribute(node, "reduction", "none") != "none",
        Example(
            16, '(float[4] x, int64[3, 1] at, float[3] new) => (y) { y = ScatterND<reduction = "add">(x, at, new) }'
        ),
        kind=NEEDS_PLUGIN,
    ),
    refused(
        "Scatter ScatterElements",
        "scatters no more elements along an axis than the data has",
        _scatters_more_than_the_data,
        Example(13, "(float[4] x, int64[5] at, float[5] new) => (y) { y = ScatterElements(x, at, new) }", new=1),
    ),
]
