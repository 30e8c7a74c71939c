"""Replaces an operator by the function body that ONNX defines for it, with constant folding."""

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, all_nodes, attribute, constant, functions, op_name, rank, stored_tensor
from onnxfix.graph.nodes import detach
from onnxfix.passes.versions.padding import pads_of_every_axis
from onnxfix.rewrite import Unsupported, rewrites
from onnxfix.rewrite.pass_forms import ANY_OP

_WORSE_THAN_THE_OPERATOR = {
    "DynamicQuantizeLinear": "keeps the CPU from fusing it with the integer product after it",
    "GroupNormalization": "loses the variance when the mean is large",
    "GroupedMatMul": "copies a weight matrix for every token",
    "LayerNormalization": "loses the variance when the mean is large",
    "MeanVarianceNormalization": "loses the variance when the mean is large",
    "Range": "runs a Loop with one iteration for each element",
    "ReduceL2": "takes the root in float32 whatever the type",
    "ReduceLogSumExp": "overflows for large inputs",
    "Softplus": "overflows for large inputs",
}
# In float16 these bodies overflow or round their counts, so the node has to be widened first.
_UNSAFE_IN_HALF = frozenset(
    """AffineGrid LogSoftmax NegativeLogLikelihoodLoss ReduceL1 ReduceLogSum ReduceSumSquare Softmax
    SoftmaxCrossEntropyLoss""".split()
)


@rewrites(ANY_OP)
def expand_function_body(op: Builder, node: ir.Node) -> Outputs:
    """Replace the node by the function body that ONNX defines for its operator.

    Values that follow from types, attributes and fixed shapes are folded into constants, and an If with a known
    condition is replaced by its branch. Bodies that overflow or are far slower than the operator are not used.
    """
    name = op_name(node)
    if name in _WORSE_THAN_THE_OPERATOR:
        raise Unsupported(f"ONNX's function body {_WORSE_THAN_THE_OPERATOR[name]}")
    if name in _UNSAFE_IN_HALF and (attribute(node, "noop_with_empty_axes") or _is_half(node.inputs[0])):
        raise Unsupported("ONNX's function body does not match the operator for these types and attributes")
    nodes, outputs = functions.standard_body(node)
    if name.endswith("Window") and rank(node.inputs[0]) == 0 and constant(node.inputs[0]) is None:
        _read_size_on_host(op, node.inputs[0], nodes)
    replacements: dict[ir.Value | None, ir.Value] = {}
    try:
        _emit_folded(op, nodes, replacements)
    except Unsupported:
        detach(nodes)
        raise
    results = [replacements.get(value, value) for value in outputs]
    if rank(node.outputs[0]) == 0 and rank(results[0]) == 1:  # Celu's body has its alpha as a vector
        results[0] = op.Reshape(results[0], [])
    return results


def _read_size_on_host(op: Builder, size: ir.Value | None, body: list[ir.Node]) -> None:
    """Make the body read a window's size as the length of a Range, which is in host memory.

    Otherwise the device would cast the size, and the result would be copied back to the host for the body's Range.
    """
    length = op.Gather(op.Shape(op.Range(0, size, 1)), op.const(0))
    for cast in body:
        if cast.op_type == "Cast" and cast.inputs[0] is size:
            cast.replace_input_with(0, length)


def _is_half(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def _emit_folded(op: Builder, nodes: list[ir.Node], replacements: dict[ir.Value | None, ir.Value]) -> None:
    for node in nodes:
        if node.op_type == "If" and (condition := constant(node.inputs[0])) is not None:
            branch = attribute(node, "then_branch" if condition.item() else "else_branch")
            inner, results = list(branch), list(branch.outputs)
            branch.outputs.clear()
            branch.remove(inner)
            detach([node])
            _emit_folded(op, inner, replacements)
            simpler = [replacements.get(value, value) for value in results]
        else:
            if node.op_type == "Range":
                _make_scalars(op, node)
            op.adopt([node])
            scans = [inner for inner in all_nodes([node]) if op_name(inner) == "Scan"]
            if any(rank(value) is None for scan in scans for value in attribute(scan, "body").outputs):
                raise Unsupported("its function body is a Scan, which ONNX Runtime runs only for inputs of known rank")
            simpler = _simplified_outputs(op, node)
        for old, new in zip(node.outputs, simpler, strict=False):
            old.replace_all_uses_with(new)
            replacements[old] = new


def _make_scalars(op: Builder, node: ir.Node) -> None:
    """AffineGrid's body gives Range vectors of one element, which shape inference rejects once it can see them."""
    for position, value in enumerate(node.inputs):
        if rank(value) == 1:
            known = constant(value)
            node.replace_input_with(position, op.Reshape(value, []) if known is None else op.const(known.reshape(())))


def _simplified_outputs(op: Builder, node: ir.Node) -> list[ir.Value]:
    """Simpler values to replace the node's outputs, or an empty list if there are none."""
    x, y = next(iter(node.inputs), None), node.outputs[0]
    if (tensor := stored_tensor(y)) is not None:
        return [op.tensor(tensor)]
    if (known := constant(y)) is not None and node.op_type != "Identity":
        return [op.const(known)]
    if node.op_type == "Pad" and any(node.inputs[3:]) and rank(x) is not None:
        # ONNX Runtime overlooks `axes` when it moves a Transpose past a Pad.
        return list(op.like(node, [x, pads_of_every_axis(op, node), node.inputs[2]]))
    if x is None or node.op_type not in ("Cast", "CastLike", "Identity") or y.dtype is None:
        return []
    return [] if node.attributes.keys() - {"to"} else [op.cast(x, y.dtype)]
