"""Inputs and sizes that TensorRT has to know when it builds the engine."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import attribute, constant, dim, dims, op_name, subgraphs
from onnxfix.graph.meta_keys import MODEL_INPUT
from onnxfix.graph.nodes import ASK_FOR_SIZES
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.conditions.slices import is_dynamic, squeezes_unknown_axes
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import NEEDS_CONSTANT
from onnxfix.runtimes.tensorrt import table
from onnxfix.runtimes.tensorrt.quirks import refused, stored_weight

_MOST_SORTED = 3840
# The positions of the inputs that set the size of a result.
_SIZES = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Upsample": (1,),
}


def _lacks_weight(node: ir.Node) -> bool:
    op, version = op_name(node), node.version or 1
    if (schema := schemas.standard_schema(op, version)) is None:
        return False
    given = zip(schema.inputs, node.inputs, strict=False)
    needed = table.weights(op, schema.since)
    return any(formal.name in needed and value is not None and stored_weight(value) is None for formal, value in given)


def _size_sources(node: ir.Node) -> Iterator[ir.Value]:
    """The inputs, of the model or of a body, whose values go into the size of the node's result."""
    is_roi = {1} if op_name(node) == "Resize" and len(node.inputs) > 2 else set()
    pending = [operand(node, position) for position in _SIZES[node.op_type] if position not in is_roi]
    seen: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        if value is None or stored_weight(value) is not None:
            continue
        if (source := value.producer()) is None:
            yield value
        elif source not in seen and op_name(source) not in ASK_FOR_SIZES and not subgraphs(source):
            seen.add(source)
            pending += source.inputs


def sets_a_size(node: ir.Node) -> bool:
    """Whether the node's values go into the size of a later result."""
    pending, seen = [node], {node}
    while pending:
        for reader, position in (use for value in pending.pop().outputs for use in value.uses()):
            if position in _SIZES.get(reader.op_type, ()):
                return True
            is_integer = all(value.dtype is None or not value.dtype.is_floating_point() for value in reader.outputs)
            if reader not in seen and is_integer and op_name(reader) not in ASK_FOR_SIZES:
                seen.add(reader)
                pending.append(reader)
    return False


def _is_sized_by_data(node: ir.Node) -> bool:
    """TensorRT computes every size on the host, where it can read only the model's integer inputs."""
    integers = (ir.DataType.INT32, ir.DataType.INT64)
    return any(MODEL_INPUT in value.meta and value.dtype not in integers for value in _size_sources(node))


def _is_sized_by_loop_variable(node: ir.Node) -> bool:
    return any(MODEL_INPUT not in value.meta and value.is_graph_input() for value in _size_sources(node))


def _sorts_too_many(node: ir.Node) -> bool:
    known = constant(operand(node, 1))
    return bool((attribute(node, "k", 0) if known is None else known.max(initial=0)) > _MOST_SORTED)


QUIRKS = [
    refused(
        " ".join(table.needing_weights()),
        "needs axes and similar settings as constants; if they follow from a dynamic size, --freeze-shape helps",
        _lacks_weight,
        Example(
            13,
            "(float[1, 3] x) => (y) { axes = Shape(x) first = Gather(axes, at) y = ReduceSum(x, first) }",
            at=[0],
        ),
        kind=NEEDS_CONSTANT,
    ),
    refused(
        " ".join(_SIZES),
        "takes sizes only from shapes, constants and integer inputs, and this one depends on the data",
        _is_sized_by_data,
        Example(13, "(float[2, 2] x, float[2] scales) => (y) { y = Resize(x, , scales) }", scales=2),
    ),
    refused(
        " ".join(_SIZES),
        "takes no size, and no bound of a Slice, from a loop's counter or state",
        _is_sized_by_loop_variable,
        Example(
            13,
            """(int64 n, bool c, float[4] x) => (float[m, 1] y) {
                y = Loop<body = g (int64 i, bool go) => (bool on, float[1] b)
                <int64[1] zero = {0}, int64[1] one = {1}> {
                    on = Identity(go) start = Unsqueeze(i, zero) end = Add(start, one) b = Slice(x, start, end, zero)
                }>(n, c)
            }""",
        ),
    ),
    refused(
        "Squeeze",
        "refuses a Squeeze without axes whenever a dynamic size is 1",
        squeezes_unknown_axes,
        Example(13, "(float[n, 1, 4] x) => (y) { y = Squeeze(x) }", n=1),
    ),
    refused(
        "EyeLike",
        "takes EyeLike only of a fixed shape",
        lambda node: is_dynamic(node.inputs[0]),
        Example(13, "(float[n, 3] x) => (y) { y = EyeLike(x) }"),
    ),
    refused(
        "Conv ConvTranspose",
        "needs a fixed shape for a convolution's filters; --freeze-shape can give them one",
        lambda node: node.inputs[1] is not None and node.inputs[1].producer() is None and is_dynamic(node.inputs[1]),
        Example(13, "(float[1, 1, 4, 4] x, float[1, 1, k, k] w) => (y) { y = Conv(x, w) }"),
    ),
    refused(
        "GatherND",
        "needs a fixed size for the last axis of GatherND's indices; --freeze-shape can give it one",
        lambda node: bool(dims(node.inputs[1])) and isinstance(dim(node.inputs[1], -1), str),
        Example(13, "(float[4, 4] x, int64[2, k] at) => (y) { y = GatherND(x, at) }", k=1),
    ),
    refused(
        "TopK",
        f"finds at most {_MOST_SORTED} elements with TopK",
        _sorts_too_many,
        Example(13, "(float[1, 4000] x) => (y, at) { y, at = TopK(x, k) }", k=[4000]),
    ),
    refused(
        "Dropout",
        "has no Dropout in training mode",
        lambda node: (mode := stored_weight(operand(node, 2))) is not None and bool(mode.numpy().any()),
        Example(13, "(float[4] x) => (y) { y = Dropout(x, ratio, training) }", ratio=0.0, training=np.True_),
    ),
]
