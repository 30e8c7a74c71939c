"""Unfuses BiasSoftmax, which adds a bias before a Softmax."""

import itertools

import onnx_ir as ir

from onnxfix.graph import Builder, dims, inputs, options
from onnxfix.graph.terms import Term, at_least, size
from onnxfix.rewrite import rewrites


@rewrites("com.microsoft::BiasSoftmax", opset=11)  # in opset 11, Softmax also spans all axes from `axis` on
def unfuse_bias_softmax(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as Add, then Softmax.

    The kernel, which only CUDA has, ignores the shape of the bias: it either repeats each of its rows or cycles
    through them. Where the shapes do not show that Add broadcasts in the same way, both inputs are reshaped to rows.
    """
    x, bias = inputs(node, 2)
    given = options(node, axis=1, is_inner_broadcast=0)
    if _broadcasts_alike(x, bias, given.axis, repeats=given.is_inner_broadcast):
        return op.Softmax(op.Add(x, bias), axis=given.axis)
    count, width = Term(op, op.Flatten(x, axis=given.axis)).sizes
    bias_rows = size(op, op.Reshape(bias, [-1]), 0) // at_least(width, 1)
    repeats_per_row = count // at_least(bias_rows, 1)
    groups, rows = (
        ([bias_rows, repeats_per_row], [bias_rows, 1])
        if given.is_inner_broadcast
        else ([repeats_per_row, bias_rows], [1, bias_rows])
    )
    biased = Term(op, x).shaped([*groups, width]) + Term(op, bias).shaped([*rows, width])
    return biased.Softmax(axis=2).shaped(Term(op, x).shape).value


def _broadcasts_alike(x: ir.Value, bias: ir.Value, axis: int, *, repeats: int) -> bool:
    """Whether Add broadcasts the bias as the kernel does.

    The bias must have the input's sizes, except for sizes of 1 just before `axis` (with `repeats`) or at the front.
    """
    full, short = dims(x), dims(bias)
    if full is None or short is None or len(short) > len(full):
        return False
    pairs = list(zip(full, (1,) * (len(full) - len(short)) + short, strict=True))
    leading = pairs[:axis][::-1] if repeats else pairs[:axis]
    unbroadcast = [*itertools.dropwhile(lambda pair: pair[1] == 1, leading), *pairs[axis:]]
    return all(a == b or not (isinstance(b, int) and (b == 1 or isinstance(a, int))) for a, b in unbroadcast)
