"""GlobalLpPool and LpNormalization as sums of powers."""

import onnx_ir as ir

from onnxfix.graph import Builder, options
from onnxfix.graph.terms import Term, operands
from onnxfix.rewrite import Unsupported, rewrites


def power(x: Term, p: int) -> Term:
    if p < 1:
        raise Unsupported(f"there is no norm with p={p}")
    return x.Abs() if p == 1 else x * x if p == 2 else x.Abs().Pow(x.like(p))


def root(x: Term, p: int) -> Term:
    return x if p == 1 else x.Sqrt() if p == 2 else x.Pow(x.like(1 / p))


def _norm(x: Term, axes: list[int], p: int) -> Term:
    return root(power(x, p).ReduceSum(axes), p)


@rewrites("GlobalLpPool", opset=22)
def global_lp_pool_by_sum(op: Builder, node: ir.Node) -> ir.Value:
    """Write GlobalLpPool as the root of a sum of powers.

    CUDA has no GlobalLpPool, so the whole feature map would be copied to the CPU.
    """
    (x,) = operands(op, node, 1)
    if x.rank < 3:
        raise Unsupported("its input has no spatial axis")
    return _norm(x.widened(), list(range(2, x.rank)), options(node, p=2).p).to(x.dtype).value


@rewrites("LpNormalization", opset=22)
def lp_normalization_by_sum(op: Builder, node: ir.Node) -> ir.Value:
    """Write LpNormalization as a division by the norm. A vector of zeros stays zero.

    Only recent releases have it on CUDA. In the others it runs on the CPU, between two copies.
    """
    (x,) = operands(op, node, 1)
    given = options(node, axis=-1, p=2)
    wide: Term = x.widened()
    norm = _norm(wide, [given.axis], given.p)
    return (wide / norm.Equal(0).Where(1, norm)).to(x.dtype).value
