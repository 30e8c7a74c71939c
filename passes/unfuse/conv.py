"""Unfuses FusedConv, NhwcConv and NhwcFusedConv."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxfix.graph import Builder, attribute, attributes, inputs, need_rank, rank
from onnxfix.rewrite import Unsupported, rewrites

_PARAMETER_COUNTS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "HardSwish": 0, "LeakyRelu": 1, "HardSigmoid": 2, "Clip": 2}


@rewrites("com.microsoft::FusedConv", opset=14)
def unfuse_conv(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as Conv, then Add for the residual input, then the activation.

    Without an `activation`, FusedConv means Identity on the CPU and fails on CUDA. Filling in `activation="Identity"`
    would not help, since both providers refuse that string: the only way to say Identity is a plain Conv. CUDA also
    refuses every activation but Relu. ONNX Runtime fuses the parts again wherever the provider can run them.
    """
    x, weight, bias, residual = inputs(node, 4)
    y = op.Conv(x, weight, bias, **attributes(node, "activation", "activation_params"))
    if residual is not None:
        y = op.Add(y, residual)
    return activate(op, y, attribute(node, "activation"), attribute(node, "activation_params", ()))


@rewrites("com.microsoft::NhwcConv", "com.microsoft::NhwcFusedConv", opset=14)
def unfuse_channels_last_conv(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as Conv between Transposes, then Add for the residual input, then the activation.

    NhwcConv keeps its weight channels-last too, and NhwcFusedConv does not.
    """
    x, weight, bias, residual = inputs(node, 4)
    last = (rank(x) or need_rank(weight, "weight")) - 1
    channels_first = [0, last, *range(1, last)]
    if node.op_type == "NhwcConv":
        weight = op.Transpose(weight, perm=channels_first)
    x = op.Transpose(x, perm=channels_first)
    y = op.Conv(x, weight, bias, **attributes(node, "activation", "activation_params"))
    if residual is not None:
        y = op.Add(y, op.Transpose(residual, perm=channels_first))
    y = activate(op, y, attribute(node, "activation"), attribute(node, "activation_params", ()))
    return op.Transpose(y, perm=[0, *range(2, last + 1), 1])


def activate(op: Builder, x: ir.Value, name: str | None, parameters: Sequence[float]) -> ir.Value:
    """Apply the activation that a fused convolution names in its `activation` and `activation_params` attributes."""
    if name in (None, "Identity"):
        return x
    if name not in _PARAMETER_COUNTS:
        raise Unsupported(f"its activation {name!r} is unknown")
    if _PARAMETER_COUNTS[name] not in (0, len(parameters)):
        raise Unsupported(f"its activation {name} needs {_PARAMETER_COUNTS[name]} parameters")
    match name:
        case "Clip":
            return op.Clip(x, *parameters)
        case "LeakyRelu" | "HardSigmoid":
            return op.emit(name, [x], dict(zip(("alpha", "beta"), parameters, strict=False)))[0]
    return op.emit(name, [x])[0]
