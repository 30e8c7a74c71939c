"""Rewrites for Einsum: as Transpose, ReduceSum and MatMul, or with lowercase labels."""

import math
import string
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute
from onnxfix.graph.einsum_equations import equation
from onnxfix.graph.terms import TO_THE_END, Term, operands
from onnxfix.rewrite import Unsupported, rewrites
from onnxfix.rewrite.pass_forms import goes_first


class _Factor(NamedTuple):
    x: Term
    labels: list[str]  # one for each axis of x

    def ordered(self, labels: Sequence[str]) -> Term:
        order = [self.labels.index(label) for label in labels]
        return self.x if order == sorted(order) else self.x.Transpose(perm=order)


@rewrites("Einsum", opset=18)
def einsum_by_matmul(op: Builder, node: ir.Node) -> ir.Value:
    """Write Einsum as Transpose, ReduceSum and MatMul, from left to right.

    Einsum kernels limit the number of labels, and do not handle all diagonals and all broadcasting.
    """
    terms, (subscripts, wanted) = operands(op, node, len(node.inputs)), equation(node)
    if len(terms) > 1 and terms[0].value.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        raise Unsupported("the optimizer would fuse its steps into a kernel that lacks the type")
    if [x.rank for x in terms] != list(map(len, subscripts)):
        raise Unsupported("its equation does not fit its operands")
    factors = list(map(_Factor, terms, subscripts))

    product, *rest = map(_diagonal, factors)
    while rest:
        factor, *rest = rest
        later = {*wanted, *(label for other in rest for label in other.labels)}
        product = _contracted(
            _summed(product, {*later, *factor.labels}), _summed(factor, {*later, *product.labels}), later
        )
    return _summed(product, wanted).ordered(wanted).value


def _diagonal(factor: _Factor) -> _Factor:
    x, labels = factor
    for label in [label for label, count in Counter(labels).items() for _ in range(count - 1)]:
        pair = [axis for axis, other in enumerate(labels) if other == label][:2]
        others = [axis for axis in range(len(labels)) if axis not in pair]
        *sizes, side, _ = (x := x.Transpose(perm=others + pair)).sizes
        x = x.shaped([*sizes, side * side]).Slice([0], [TO_THE_END], [len(sizes)], [side + 1])
        labels = [*(labels[axis] for axis in others), label]
    return _Factor(x, labels)


def _summed(factor: _Factor, kept: Collection[str]) -> _Factor:
    axes = [axis for axis, label in enumerate(factor.labels) if label not in kept]
    x = factor.x.ReduceSum(axes, keepdims=0) if axes else factor.x
    return _Factor(x, [label for label in factor.labels if label in kept])


def _contracted(left: _Factor, right: _Factor, kept: Collection[str]) -> _Factor:
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    rows, columns = ([label for label in side.labels if label not in shared] for side in (left, right))
    a, b = left.ordered(batch + rows + inner), right.ordered(batch + columns + inner)
    # MatMul does not broadcast its inner axis.
    if inner and (ends := a.sizes[-len(inner) :]) != (others := b.sizes[-len(inner) :]):
        a, b = a.Expand(others), b.Expand(ends)

    def matrices(x: Term, outer: int) -> Term:
        sizes, middle = x.sizes, len(batch) + outer
        return x.shaped([*sizes[: len(batch)], math.prod(sizes[len(batch) : middle]), math.prod(sizes[middle:])])

    y = matrices(a, len(rows)).MatMul(
        matrices(b, len(columns)).Transpose(perm=[*range(len(batch)), len(batch) + 1, len(batch)])
    )
    outer = [*a.sizes[len(batch) :][: len(rows)], *b.sizes[len(batch) :][: len(columns)]]
    return _Factor(y.shaped([*y.sizes[: len(batch)], *outer]), batch + rows + columns)


@goes_first
@rewrites("Einsum")
def lowercase_einsum(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Name Einsum's axes with lowercase letters.

    TensorRT accepts no uppercase letters. The new letters sort as the old ones did, since that order decides the axes
    of an implicit output.
    """
    equation = attribute(node, "equation")
    letters = "".join(sorted(set(filter(str.isalpha, equation))))
    if letters != letters.lower() and len(letters) <= len(string.ascii_lowercase):
        yield op.like(node, equation=equation.translate(str.maketrans(letters, string.ascii_lowercase[: len(letters)])))
