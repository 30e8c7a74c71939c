"""Tests for special floating-point values."""

import onnx_ir as ir

from onnxfix.graph import Builder
from onnxfix.rewrite import rewrites


@rewrites("IsNaN", opset=20)
def is_nan_by_comparison(op: Builder, node: ir.Node) -> ir.Value:
    """Write IsNaN as `x != x`."""
    return op.Not(op.Equal(node.inputs[0], node.inputs[0]))
