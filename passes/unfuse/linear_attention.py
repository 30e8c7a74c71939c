"""Converts between ONNX Runtime's and the standard's linear-attention operators, and unfuses GatedRMSNorm."""

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, attributes, dim, inputs, need_dim, need_dtype, options, wants
from onnxfix.graph.terms import Term
from onnxfix.passes.unfuse.activations import swish
from onnxfix.rewrite import Unsupported, rewrites

# The attributes that only ONNX Runtime's operators have, each with the value at which it has no effect.
_EXTENSIONS = {
    "ndim": 1,
    "channels_last": 0,
    "state_channels_last": -1,
    "state_window": 0,
    "state_length": 0,
    "state_update_capacity": 0,
    "input_channels": 0,
    "input_channel_offset": 0,
}


@rewrites("com.microsoft::LinearAttention", "com.microsoft::CausalConvWithState", opset=29)
def standard_stateful_operator(op: Builder, node: ir.Node) -> Outputs:
    """Use the standard operator of the same name.

    It fires for a target that lacks ONNX Runtime's own operator, as older releases do. The standard one can be
    rewritten further, down to what the target has.
    """
    for name, default in _EXTENSIONS.items():
        if attribute(node, name, default) != default:
            raise Unsupported(f"the standard operator has no {name}")
    if attribute(node, "kv_num_heads", 0) > attribute(node, "q_num_heads", 0):
        raise Unsupported("it has more key heads than query heads")
    if node.op_type == "LinearAttention":
        query, key = node.inputs[:2]
        query_size = need_dim(query, 2, "query") // attribute(node, "q_num_heads")
        if need_dim(key, 2, "key") != query_size * attribute(node, "kv_num_heads"):
            raise Unsupported("it has fewer key heads than value heads")
    return op.emit(node.op_type, node.inputs, attributes(node, *_EXTENSIONS), outputs=2)


@rewrites("LinearAttention", opset=29)
def contrib_linear_attention(op: Builder, node: ir.Node) -> Outputs:
    """Use ONNX Runtime's own LinearAttention, which is one kernel.

    The standard operator has no kernel on WebGPU, and its function body is a Scan, which the CPU would drive token by
    token.
    """
    if attribute(node, "v_num_heads") or wants(node, 2):
        raise Unsupported("ONNX Runtime's own LinearAttention has no v_num_heads, and returns only the last state")
    if len({need_dtype(value) for value in node.inputs if value is not None}) > 1:
        raise Unsupported("its state has another type than its query")
    *others, beta = inputs(node, 6)
    if beta is not None and dim(beta, -1) != (heads := attribute(node, "kv_num_heads")):
        beta = op.Expand(beta, [heads])
    return op.emit("com.microsoft::LinearAttention", [*others, beta], attributes(node, "v_num_heads"), outputs=2)


@rewrites("com.microsoft::GatedRMSNorm", opset=23)
def unfuse_gated_rms_norm(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as RMSNormalization of each head, times the activated gate, in float32.

    Only recent releases know this operator, so a model that was built for them does not load in the others.
    """
    x, scale, gate = (op.cast(value, ir.DataType.FLOAT) for value in inputs(node, 3))
    given = options(node, activation="silu", epsilon=None)
    if given.activation not in ("silu", "swish", "sigmoid"):
        raise Unsupported(f"its activation {given.activation!r} is unknown")
    heads = op.Reshape(x, [-1, need_dim(scale, 0, "scale")])
    normal = Term(op, heads).RMSNormalization(scale, epsilon=given.epsilon).shaped(Term(op, x).shape)
    y = op.Mul(normal, op.Sigmoid(gate) if given.activation == "sigmoid" else swish(op, gate))
    return op.cast(y, need_dtype(node.inputs[0]))
