"""MatMul of plain matrices, and Det by elimination."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, dim, need_dim
from onnxfix.graph.terms import Term, const, operands
from onnxfix.passes.operators.core import decomposes
from onnxfix.passes.operators.core.shapes import fixed_sizes
from onnxfix.rewrite import Unsupported

_LARGEST_DETERMINANT = 16  # rows; each takes about twenty nodes


@decomposes("MatMul", opset=13)
def multiply_plain_matrices(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Reshape MatMul's operands to two matrices, or to two stacks of equally many.

    Some runtimes get vectors wrong, or leading axes that broadcast.
    """
    a, b = operands(op, node, 2)
    if a.rank == b.rank == 2:
        yield op.Gemm(a, b)
    elif b.rank <= 2:
        *leading, depth = a.sizes
        columns = b.sizes[1:]
        y = a.shaped([math.prod(leading), depth]).MatMul(b.shaped([depth, math.prod(columns)]))
        yield y.shaped([*leading, *columns]).value
    elif (sizes := fixed_sizes(node.outputs[0])) is not None:
        if a.rank == b.rank == 3 and dim(a.value, 0) == dim(b.value, 0):
            return
        leading = sizes[: max(a.rank, b.rank) - 2]

        def stacked(x: Term) -> Term:
            matrix = [1, *x.sizes][-2:]
            full = x if x.sizes == [*leading, *matrix] else x.Expand([*leading, *matrix])
            return full.shaped([math.prod(leading), *matrix])

        yield stacked(a).MatMul(stacked(b)).shaped(sizes).value


@decomposes("Det", opset=22)
def determinant_by_elimination(op: Builder, node: ir.Node) -> ir.Value:
    """Write out Gaussian elimination with partial pivoting, and multiply the pivots.

    The matrices must have a fixed size of at most 16.
    """
    (x,) = operands(op, node, 1)
    if not 0 < (count := need_dim(x.value, -1)) <= _LARGEST_DETERMINANT:
        raise Unsupported(f"only matrices of 1 to {_LARGEST_DETERMINANT} rows are eliminated")
    op.caveat("an infinity or a NaN can give another result than before")
    rest: Term = x.widened()
    product = rest.like(1)
    for size in range(count, 1, -1):
        chosen = rest.part(0, 1).Abs().ArgMax(axis=x.rank - 2)
        is_pivot = const(op, np.arange(size)[:, None]).Equal(chosen)
        row = is_pivot.Where(rest, 0).ReduceSum([x.rank - 2])
        pivot, others = row.part(0, 1), is_pivot.Where(rest.part(0, 1, -2), rest).part(1, size, -2)
        product = product * chosen.Equal(0).Where(pivot, pivot * -1)
        rest = others.part(1, size) - others.part(0, 1) / pivot.Equal(0).Where(1, pivot) * row.part(1, size)
    return (product * rest).shaped(x.sizes[:-2]).to(x.dtype).value
