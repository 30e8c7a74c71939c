"""Replaces com.microsoft operators by their later standard equivalents, and refuses nodes that hold an engine."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attributes, inputs, need_constant, options, rank
from onnxfix.rewrite import Unsupported, rewrites


@rewrites(
    "com.microsoft::GridSample",
    "com.microsoft::Trilu",
    "com.microsoft::Range",
    "com.microsoft::Pad",
    "com.microsoft::GatherND",
    "com.microsoft::ExpandDims",
    "com.microsoft::Unique",
    "com.microsoft::ConvTransposeWithDynamicPads",
    opset=16,
)
def standard_twin(op: Builder, node: ir.Node) -> Outputs:
    """Use the standard operator that does the same.

    ONNX Runtime had these operators before ONNX did. Most of them have only a CPU kernel, so a CUDA session falls
    back to the CPU, and other runtimes do not know them.
    """
    match node.op_type:
        case "Range":
            start, limit, delta = (_scalar(op, value) for value in inputs(node, 3))
            return op.Range(start, limit, 1 if delta is None else delta)
        case "Pad":
            x, pads, value = inputs(node, 3)
            return op.Pad(
                x, pads if rank(pads) == 1 else op.Reshape(pads, [-1]), _scalar(op, value), **attributes(node)
            )
        case "GatherND":
            x, indices = inputs(node, 2)
            return op.GatherND(x, op.cast(indices, ir.DataType.INT64))
        case "ExpandDims":
            x, axis = inputs(node, 2)
            return op.Unsqueeze(x, need_constant(axis, "axis").astype(np.int64).reshape(1))
        case "Unique":
            values, _, inverse, counts = op.emit("Unique", inputs(node, 1), {"sorted": 0}, outputs=4)
            return values, inverse, counts
        case "ConvTransposeWithDynamicPads":
            x, weight, pads, bias = inputs(node, 4)
            return op.ConvTranspose(x, weight, bias, pads=need_constant(pads, "padding").tolist(), **attributes(node))
        case "Trilu":
            x, diagonal = inputs(node, 2)
            return op.Trilu(x, _scalar(op, diagonal), upper=options(node, upper=None).upper)
    return op.emit(node.op_type, node.inputs, attributes(node))


@rewrites("com.microsoft::EPContext", "com.microsoft::Snpe")
def compiled_context(op: Builder, node: ir.Node) -> Outputs:
    """Nothing: the node holds what one provider compiled for one device, not the operators that it was made from.

    It fires on a model that was saved with its compiled engine, so that the finding says why there is no repair.
    """
    raise Unsupported("it holds a provider's compiled engine, which cannot be undone; start from the model before it")


def _scalar(op: Builder, value: ir.Value | None) -> ir.Value | None:
    """ONNX Runtime's own operators also take a vector of one element."""
    return value if value is None or rank(value) == 0 else op.Reshape(value, np.zeros(0, np.int64))
