"""Local response normalization (LRN) as a sum of slices."""

import onnx_ir as ir

from onnxfix.graph import Builder, options
from onnxfix.graph.terms import Term, operands
from onnxfix.passes.operators.sliding_windows import sum_along
from onnxfix.rewrite import rewrites


@rewrites("LRN", opset=18)
def lrn_by_slices(op: Builder, node: ir.Node) -> ir.Value:
    """Write LRN with a sum over shifted slices of the channels.

    ONNX Runtime's LRN takes only 4-D input and an odd size, where the standard allows any.
    """
    (x,) = operands(op, node, 1)
    given = options(node, alpha=1e-4, beta=0.75, bias=1.0, size=1)
    wide: Term = x.widened()
    others = [0] * (x.rank - 2)
    squares = (wide * wide).Pad([0, (given.size - 1) // 2, *others, 0, given.size // 2, *others])
    energy: Term = given.bias + sum_along(squares, 1, given.size) * (given.alpha / given.size)
    return (wide / energy.Pow(wide.like(given.beta))).to(x.dtype).value
