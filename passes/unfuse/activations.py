"""Unfuses the Gelu variants, SwiGLU and BiasAdd."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxfix.graph import Builder, inputs, options
from onnxfix.rewrite import rewrites


@rewrites(
    "com.microsoft::Gelu", "com.microsoft::BiasGelu", "com.microsoft::FastGelu", "com.microsoft::GemmFastGelu", opset=20
)
def unfuse_gelu(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as Add for the bias, then the standard Gelu. FastGelu stays the tanh approximation.

    It fires for a type that the fused kernel lacks, for GemmFastGelu, which neither the CPU nor CUDA has, and for a
    target that reads only standard ONNX.
    """
    if node.op_type == "GemmFastGelu":
        x, weight, bias = inputs(node, 3)
        x = op.MatMul(x, weight)
    else:
        x, bias = inputs(node, 2)
    return op.Gelu(plus(op, x, bias), approximate="tanh" if "Fast" in node.op_type else None)


@rewrites("com.microsoft::QuickGelu", opset=13)
def unfuse_quick_gelu(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as `x * Sigmoid(alpha * x)`.

    ONNX Runtime's optimizer writes QuickGelu. It is undone for a target that reads only standard ONNX, or that has no
    kernel for its type.
    """
    return swish(op, *inputs(node, 1), alpha=options(node, alpha=1.702).alpha)


@rewrites("com.microsoft::BiasSplitGelu", opset=20)
def unfuse_bias_split_gelu(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as Add and Split, then the first half times the Gelu of the second.

    Only CUDA has this kernel, and only for the hidden sizes of Stable Diffusion, so the model fails everywhere else.
    """
    linear, gate = _halves(op, op.Add(*inputs(node, 2)))
    return op.Mul(linear, op.Gelu(gate))


@rewrites("com.microsoft::SwiGLU", opset=13)
def unfuse_swiglu(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as `gate * Sigmoid(alpha * gate) * (up + beta)`, with Clip where it has a limit.

    Only the CUDA provider of recent releases has this kernel, so the model does not load anywhere else.
    """
    gate, up = inputs(node, 2)
    given = options(node, activation_alpha=1.0, activation_beta=0.0, limit=0.0, round_activation=0)
    if up is None:
        gate, up = _halves(op, gate)
    if given.limit > 0:
        gate, up = op.Clip(gate, None, given.limit), op.Clip(up, -given.limit, given.limit)
    return op.Mul(swish(op, gate, alpha=given.activation_alpha), plus(op, up, given.activation_beta or None))


@rewrites("com.microsoft::BiasAdd", opset=13)
def unfuse_bias_add(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as two Adds.

    Only CUDA has this kernel, so a diffusion model that was optimized for it does not load on the CPU.
    """
    x, bias, skip = inputs(node, 3)
    return op.Add(op.Add(x, bias), skip)


def _halves(op: Builder, x: ir.Value) -> Sequence[ir.Value]:
    return op.emit("Split", [x], {"axis": -1}, outputs=2, version=13)


def plus(op: Builder, x: ir.Value, bias: ir.Value | float | None) -> ir.Value:
    return x if bias is None else op.Add(x, bias)


def swish(op: Builder, x: ir.Value, *, alpha: float = 1) -> ir.Value:
    return op.Mul(x, op.Sigmoid(x if alpha == 1 else op.Mul(x, alpha)))
