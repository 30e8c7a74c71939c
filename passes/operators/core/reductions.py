"""Reductions, running sums, searches and normalizations in terms of fewer operators."""

import math
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dim, dims, need_constant, need_dim, options
from onnxfix.graph.terms import Term, at_least, check_axis, const, count_to, front_axis, operands
from onnxfix.passes.operators.core import decomposes
from onnxfix.passes.operators.core.shapes import filled, joined
from onnxfix.passes.operators.selection import note_nan_order
from onnxfix.passes.precision.type_ranges import fits
from onnxfix.rewrite import rewrites

_OF_TWO = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
_OPPOSITES = {"ReduceMax": "ReduceMin", "ReduceMin": "ReduceMax", "ArgMax": "ArgMin", "ArgMin": "ArgMax"}
_OTHER_ORDER = "it multiplies in another order, so a partial product can overflow where it did not"


def _mirrored(x: Term) -> Term:
    """The elements in the opposite order of size. Applied twice, this gives `x`, and no integer overflows."""
    if x.dtype == ir.DataType.BOOL:
        return x.Not()
    return x * -1 if x.dtype.is_floating_point() else -1 - x


def _read_reduction(op: Builder, node: ir.Node) -> tuple[Term, list[int], int]:
    x, axes = operands(op, node, 2)
    given = options(node, keepdims=1, noop_with_empty_axes=0)
    named = [] if axes is None or dims(axes.value) == (0,) else need_constant(axes.value, "list of axes").tolist()
    every = () if given.noop_with_empty_axes else range(x.rank)
    return x, sorted({check_axis(axis, x.rank) for axis in named or every}), given.keepdims


@decomposes("ReduceMean", "ReduceL2", "ReduceMax", "ReduceMin", "ReduceSum", opset=20)
def use_other_reduction(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write the reduction with another: a mean or a norm with a sum, a minimum with a maximum, and the reverse.

    A sum of floats also becomes a MatMul with ones.
    """
    name, x, settings = node.op_type, operands(op, node, 2)[0], {key: attribute(node, key) for key in node.attributes}
    is_float = x.dtype.is_floating_point()
    if name in _OPPOSITES:
        yield _mirrored(x.emit(_OPPOSITES[name], _mirrored(x), *node.inputs[1:], **settings)).value
        return
    wide: Term = x.widened() if is_float else x.to(ir.DataType.DOUBLE)
    if not (is_float or fits(x.value, ir.DataType.DOUBLE)):
        op.lossy("an integer beyond 2^53 is rounded")
    if name == "ReduceL2":
        yield (wide * wide).ReduceSum(*node.inputs[1:], **settings).Sqrt().to(x.dtype).value
    elif name == "ReduceMean":
        count = math.prod(map(x.size, _read_reduction(op, node)[1]))
        yield (wide.ReduceSum(*node.inputs[1:], **settings) / wide.like(at_least(count, 1))).to(x.dtype).value
    elif is_float:
        _, axes, keepdims = _read_reduction(op, node)
        kept = [axis for axis in range(x.rank) if axis not in axes]
        rows, count = (math.prod(map(x.size, some)) for some in (kept, axes))
        moved = wide if kept + axes == sorted(kept + axes) else wide.Transpose(perm=kept + axes)
        sums: Term = moved.shaped([rows, count]).MatMul(filled(wide.like(1), [count, 1]))
        yield sums.shaped(_reduced_sizes(x, axes, keepdims)).to(x.dtype).value


def _reduced_sizes(x: Term, axes: list[int], keepdims: int) -> list[Any]:
    return [1 if axis in axes else x.size(axis) for axis in range(x.rank) if keepdims or axis not in axes]


@decomposes(*_OF_TWO, opset=20)
def reduce_by_halving(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Combine the two halves of each reduced axis with an elementwise operator, until one element is left.

    The reduced axes must have fixed sizes.
    """
    x, axes, keepdims = _read_reduction(op, node)
    name = _OF_TWO[node.op_type]
    y: Term = x.widened() if x.dtype.is_floating_point() or x.dtype == ir.DataType.BOOL else x
    if x.dtype.is_floating_point() and name != "Add":
        op.caveat(_OTHER_ORDER if name == "Mul" else "a NaN can give another result than before")
    for axis in axes:
        if not (size := need_dim(x.value, axis)):
            return
        while size > 1:
            half = size // 2
            pairs = y.emit(name, y.part(0, half, axis), y.part(half, 2 * half, axis))
            y, size = joined([pairs, y.part(size - 1, size, axis)] if size % 2 else [pairs], axis), size - half
    yield y.shaped(_reduced_sizes(x, axes, keepdims)).to(x.dtype).value


@decomposes("GlobalAveragePool", "GlobalMaxPool", opset=22)
def global_pool_by_reduction(op: Builder, node: ir.Node) -> ir.Value:
    """Write a global pool as a reduction over the spatial axes.

    It serves any number of them.
    """
    (x,) = operands(op, node, 1)
    name = "ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"
    y: Term = x.emit(name, x, list(range(2, x.rank))) if x.rank > 2 else x
    return y.value


@decomposes("CumSum", "CumProd", opset=26)
def accumulate_by_doubling(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Combine the tensor with itself, shifted by 1, 2, 4 and so on. A dynamic length takes a triangular MatMul.

    The shifts keep integers and infinities exact, and take one step for each doubling of the length.
    """
    x, given_axis = operands(op, node, 2)
    given, is_sum = options(node, exclusive=0, reverse=0), node.op_type == "CumSum"
    axis = check_axis(need_constant(given_axis.value, "axis").item(), x.rank)
    y: Term = x.widened() if x.dtype.is_floating_point() else x

    def shifted(by: int, size: int) -> Term:
        neutral = filled(y.like(0 if is_sum else 1), [*x.sizes[:axis], by, *x.sizes[axis + 1 :]])
        return joined(
            [y.part(by, size, axis), neutral] if given.reverse else [neutral, y.part(0, size - by, axis)], axis
        )

    if isinstance(size := dim(x.value, axis), int):
        if not is_sum and x.dtype.is_floating_point():
            op.caveat(_OTHER_ORDER)
        y = shifted(1, size) if given.exclusive and size else y
        for step in range(max(size - 1, 0).bit_length()):
            y = y.emit("Add" if is_sum else "Mul", y, shifted(2**step, size))
        yield y.to(x.dtype).value
    elif is_sum:
        if x.dtype.is_floating_point():
            op.caveat("an infinity or a NaN makes every sum along its axis NaN")
        at = count_to(op, x.size(axis))
        source, sum_at = (at, at.Unsqueeze([1])) if given.reverse else (at.Unsqueeze([1]), at)
        triangle = (source < sum_at + (1 - given.exclusive)).to(y.dtype)
        yield along_last_axis(y, axis, triangle).to(x.dtype).value


def along_last_axis(x: Term, axis: int, matrix: Term) -> Term:
    """Multiply one axis by a matrix, which has a row for each element of that axis."""
    if axis == x.rank - 1:
        return x.MatMul(matrix)
    swap = [{axis: x.rank - 1, x.rank - 1: axis}.get(position, position) for position in range(x.rank)]
    return x.Transpose(perm=swap).MatMul(matrix).Transpose(perm=swap)


@decomposes("ArgMax", "ArgMin", opset=18)
def find_extreme_by_reduction(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Find the position with the opposite search, or as the extreme one among those that hold the extreme value.

    Neither needs a TopK, which few accelerators have.
    """
    (x,) = operands(op, node, 1)
    given = options(node, axis=0, keepdims=1, select_last_index=0)
    axis = check_axis(given.axis, x.rank)
    note_nan_order(op, x.value)
    yield x.emit(_OPPOSITES[node.op_type], _mirrored(x), **vars(given)).value
    note_nan_order(op, x.value)
    size = x.size(axis)
    dtype = ir.DataType.FLOAT if isinstance(size, int) and size <= 2**24 else ir.DataType.INT64
    at, last = count_to(op, size).to(dtype).along(axis, x.rank), const(op, size - 1, dtype)
    is_extreme = x.Equal(x.emit(node.op_type.replace("Arg", "Reduce"), x, [axis])).to(dtype)
    found = (is_extreme * (at if given.select_last_index else last - at)).ReduceMax([axis], keepdims=given.keepdims)
    yield (found if given.select_last_index else last - found).to(ir.DataType.INT64).value


@decomposes("TopK", opset=18)
def top_k_of_mirrored(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Find the smallest elements as the largest of the negated tensor.

    Some runtimes ignore `largest`.
    """
    x, k = operands(op, node, 2)
    if not attribute(node, "largest", 1):
        note_nan_order(op, x.value)
        values, indices = op.like(node, [_mirrored(x), k], largest=None)
        yield _mirrored(Term(op, values)).value, indices


@decomposes("InstanceNormalization", opset=22)
def instance_norm_by_means(op: Builder, node: ir.Node) -> ir.Value:
    """Write InstanceNormalization with ReduceMean, subtracting the mean before squaring.

    It serves any number of spatial axes.
    """
    x, scale, bias = operands(op, node, 3)
    axes, wide = list(range(2, max(x.rank, 3))), x.widened()
    centred = wide - wide.ReduceMean(axes)
    deviation = ((centred * centred).ReduceMean(axes) + options(node, epsilon=1e-5).epsilon).Sqrt()
    y: Term = centred / deviation * scale.widened().along(1, x.rank) + bias.widened().along(1, x.rank)
    return y.to(x.dtype).value


@rewrites("LogSoftmax", opset=18)
def log_softmax_by_sum(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write LogSoftmax as `(x - max) + log(1 / sum)`.

    Some runtimes take the logarithm of a Softmax, which is minus infinity for a logit far below the largest. They
    recognize ONNX's own function body, and do the same there.
    """
    (x,) = operands(op, node, 1)
    axes, wide = [front_axis(x.value, options(node, axis=-1).axis)], x.widened()
    shifted = wide - wide.ReduceMax(axes)
    yield (shifted + (1 / shifted.Exp().ReduceSum(axes)).Log()).to(x.dtype).value
