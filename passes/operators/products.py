"""Rewrites for ReduceProd, CumProd, Gemm and GroupedMatMul, and for operators that refuse a vector."""

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Outputs,
    constant,
    dims,
    inputs,
    need_dim,
    need_dtype,
    need_rank,
    options,
    rank,
)
from onnxfix.graph.terms import TO_THE_END, Term, count_to, operands, size
from onnxfix.passes.operators.layer_norm import working_type
from onnxfix.passes.unfuse.matmul import scaled_product
from onnxfix.passes.versions.shared_steps import INT64, folded
from onnxfix.rewrite import Unsupported, rewrites

_MOST_FACTORS = 16


@rewrites("ReduceProd", opset=17)
def multiply_out(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Multiply the few slices of a short axis one by one, as in the product of a shape, which is exact for integers.

    It fires where the target has no ReduceProd for an integer type, as CUDA has none for int64. Going through floats
    would round a large product.
    """
    (x,), given = inputs(node, 1), options(node, axes=None, keepdims=1)
    axes, shape = given.axes or list(range(len(dims(x) or ()))), dims(x) or ()
    sizes = [shape[axis] for axis in axes] if shape else [None]
    if need_dtype(x).is_integer() and all(isinstance(count, int) and 0 < count <= _MOST_FACTORS for count in sizes):
        for axis in axes:
            x = functools.reduce(op.Mul, [op.Slice(x, [at], [at + 1], [axis]) for at in range(need_dim(x, axis))])
        yield x if given.keepdims else op.Squeeze(x, axes)


@rewrites("CumProd", opset=26)
def cumprod_by_scan(op: Builder, node: ir.Node) -> ir.Value:
    """Multiply along the axis with a Scan.

    It takes one iteration for each position. Logarithms would be faster, but not exact; and multiplying in another
    order can overflow where the operator does not.
    """
    given, axis = inputs(node, 2)
    wanted = options(node, exclusive=0, reverse=0)
    dtype = working_type(given) if need_dtype(given).is_floating_point() else need_dtype(given)
    known = constant(axis)

    def multiplied(x: Term) -> Term:
        if known is not None:
            return Term(
                op, _scan_products(op, x.value, known.item() % need_rank(given), wanted.exclusive, wanted.reverse)
            )
        around = x.Reshape(_three_axis_shape(op, x.value, axis))
        return Term(op, _scan_products(op, around.value, 1, wanted.exclusive, wanted.reverse)).Reshape(x.shape)

    # A Scan over empty slices crashes the process.
    return Term(op, given).to(dtype).never_empty(multiplied).to(need_dtype(given)).value


def _three_axis_shape(op: Builder, x: ir.Value, axis: ir.Value) -> ir.Value:
    """The shape `[all before, the axis, all after]` for an axis that is known only at run time."""
    count = need_rank(x)
    # sides[axis, other] is 0, 1 or 2 as `other` is before, at or after `axis`.
    sides = np.sign(np.arange(count) - np.arange(count)[:, None]) + 1
    # Reading the axis as the length of a Range brings it to the host without a copy from the device.
    behind = size(op, op.Range(axis if rank(axis) == 0 else op.Reshape(axis, []), count, 1), 0)
    belongs = op.Gather(np.eye(3, dtype=np.int64)[sides], op.Sub(op.const(count), behind))
    factors = op.Add(op.Mul(belongs, op.Unsqueeze(op.Sub(op.Shape(x), 1), [1])), 1)
    return functools.reduce(op.Mul, (op.Gather(factors, position) for position in range(count)))


def _scan_products(op: Builder, x: ir.Value, axis: int, exclusive: int, reverse: int) -> ir.Value:
    """Scan with a slice of ones first, which is the first exclusive product and keeps the Scan from being empty."""
    is_other = [int(position != axis) for position in range(need_rank(x))]
    shape = op.Add(op.Mul(op.Shape(x), is_other), [1 - flag for flag in is_other])
    ones = op.Expand(op.const(1, x.dtype), folded(op, shape))
    factors = op.Concat(*([x, ones] if reverse else [ones, x]), axis=axis)

    step = Builder(op.opset)
    so_far, factor = ir.Value(type=x.type), ir.Value(type=x.type)
    product = step.Mul(so_far, factor)
    body = ir.Graph([so_far, factor], [product, step.Identity(product)], nodes=step.take(), name="multiply")
    settings = {"scan_input_axes": [axis], "scan_input_directions": [reverse]}
    settings |= {"scan_output_axes": [axis], "scan_output_directions": [reverse]}
    _, products = op.emit(
        "Scan", [op.Squeeze(ones, [axis]), factors], {"body": body, "num_scan_inputs": 1, **settings}, outputs=2
    )
    start, end = (0, -1) if exclusive != reverse else (1, TO_THE_END)
    return op.Slice(products, [start], [end], [axis])


@rewrites("GroupedMatMul", opset=29)
def grouped_matmul_by_sorting(op: Builder, node: ir.Node) -> ir.Value:
    """Sort the tokens by group, multiply each group's tokens by its matrix, and restore their order.

    ONNX's own function body copies a whole weight matrix for every token.
    """
    x, weights, selections, bias = inputs(node, 4)
    transposed, groups = options(node, transB=0).transB, need_dim(weights, 0, "weights")
    chosen = op.Reshape(op.cast(selections, INT64), [-1])

    def order_of(keys: ir.Value) -> ir.Value:
        return op.emit("TopK", [keys, op.Shape(keys)], {"largest": 0}, outputs=2)[1]

    order = order_of(chosen)
    is_in_group = op.Equal(chosen, np.arange(groups, dtype=np.int64)[:, None])
    counts = op.Squeeze(op.ReduceSum(op.cast(is_in_group, INT64), [1]), [1])  # 1.16 cannot drop an empty axis itself
    rows = op.Expand(op.Unsqueeze(count_to(op, size(op, x, 0)), [1]), op.Shape(selections))
    tokens = op.Gather(x, op.Gather(op.Reshape(rows, [-1]), order))
    shares = op.emit("Split", [tokens, counts], outputs=groups)
    products = [op.Gemm(share, op.Gather(weights, group), transB=transposed) for group, share in enumerate(shares)]
    places = Term(op, order_of(order)).shaped(Term(op, selections).shape)
    y = op.Gather(op.Concat(*products, axis=0), places)
    return y if bias is None else op.Add(y, op.Gather(bias, selections))


@rewrites("Gemm", opset=13)
def gemm_by_matmul(op: Builder, node: ir.Node) -> ir.Value:
    """Write Gemm as MatMul and Add.

    It fires for integers, which no ONNX Runtime provider's Gemm takes, and for an empty inner axis in old releases.
    """
    a, b, c = operands(op, node, 3)
    given = options(node, alpha=1.0, beta=1.0, transA=0, transB=0)
    if a.dtype.is_integer() and not (given.alpha.is_integer() and given.beta.is_integer()):
        raise Unsupported("it scales integers by a fraction")
    left, right = (x.Transpose(perm=[1, 0]) if flag else x for x, flag in ((a, given.transA), (b, given.transB)))
    y = Term(op, scaled_product(op, left.value, right.value, given.alpha))
    return y.value if c is None or given.beta == 0 else (y + (c if given.beta == 1 else c * given.beta)).value


@rewrites("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "MatMul", "Softmax", opset=13)
def vector_as_row(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Treat the vector as a matrix of one row.

    TensorRT's layers for these operators need at least two axes.
    """
    x, w = inputs(node, 2)
    if rank(x) == 1 and w is None:
        yield op.Squeeze(op.like(node, [op.Unsqueeze(x, [0])], axis=1)[0], [0])
    elif rank(x) == 1 and (count := rank(w) or 0) > 2:
        yield op.Squeeze(op.MatMul(op.Unsqueeze(x, [0]), w), [count - 2])
