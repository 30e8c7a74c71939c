"""Softmax fused with an additive mask."""

import itertools

import onnx_ir as ir

from onnxfix.graph import Builder, dims, inputs, options
from onnxfix.passes.fusions.sizes import size, vector
from onnxfix.rewrite import rewrites


@rewrites("com.microsoft::BiasSoftmax", opset=11)  # whose Softmax also spans every axis from `axis` on
def unfuse_bias_softmax(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as Add, then Softmax.

    The kernel, which only CUDA has, ignores the shape of the bias: it either repeats each of its rows or cycles
    through them. Where the shapes do not show that Add broadcasts in the same way, both inputs are reshaped to rows.
    """
    x, bias = inputs(node, 2)
    given = options(node, axis=1, is_inner_broadcast=0)
    if _broadcasts_alike(x, bias, given.axis, repeats=given.is_inner_broadcast):
        return op.Softmax(op.Add(x, bias), axis=given.axis)
    width = size(op, op.Flatten(x, axis=given.axis), 1)
    rows = op.Reshape(bias, vector(op, -1, 1, width) if given.is_inner_broadcast else vector(op, 1, -1, width))
    groups = (size(op, rows, 0), -1) if given.is_inner_broadcast else (-1, size(op, rows, 1))
    return op.Reshape(op.Softmax(op.Add(op.Reshape(x, vector(op, *groups, width)), rows), axis=2), op.Shape(x))


def _broadcasts_alike(x: ir.Value, bias: ir.Value, axis: int, *, repeats: int) -> bool:
    """Whether the bias has the input's sizes, but for ones just before `axis` (if it repeats) or at the front."""
    full, short = dims(x), dims(bias)
    if full is None or short is None or len(short) > len(full):
        return False
    pairs = list(zip(full, (1,) * (len(full) - len(short)) + short, strict=True))
    leading = pairs[:axis][::-1] if repeats else pairs[:axis]
    unbroadcast = [*itertools.dropwhile(lambda pair: pair[1] == 1, leading), *pairs[axis:]]
    return all(a == b or not (isinstance(b, int) and (b == 1 or isinstance(a, int))) for a, b in unbroadcast)
