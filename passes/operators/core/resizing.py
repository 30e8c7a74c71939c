"""Resize with its positions and weights worked out beforehand, and AffineGrid."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix.graph import Builder, attributes, constant, need_constant, need_dim, options
from onnxfix.graph.terms import Term, at_least, const, count_to, operands
from onnxfix.graph.values import Array
from onnxfix.legality.conditions.resize import scales_to_the_same_size
from onnxfix.passes.operators.core import decomposes
from onnxfix.passes.operators.core.reductions import along_last_axis
from onnxfix.passes.operators.core.shapes import filled, joined
from onnxfix.passes.operators.resize import RESIZE_DEFAULTS, nearest_taps, sampled_axes, weighted_taps
from onnxfix.passes.operators.resize_filters import RADII

_LARGEST_MATRIX = 2**22  # elements
_MOST_GATHERS = 4  # for each axis


@decomposes("Resize", opset=19)
def resize_by_tables(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Resize each axis with stored tables: a Gather for each neighbour and a weighted sum, or a MatMul.

    The resized axes must have fixed sizes. The result then holds no arithmetic on positions, and no more axes than the
    input. Wide filters, as with `antialias`, take the MatMul.
    """
    x, roi, scales, sizes = operands(op, node, 4)
    given = options(node, **RESIZE_DEFAULTS)
    is_nearest = given.mode == "nearest"
    if scales_to_the_same_size(node) or not (is_nearest or (given.mode in RADII and x.dtype.is_floating_point())):
        return
    for most_gathers in (_MOST_GATHERS, 0):
        y: Term = x if is_nearest else x.widened()
        outside = []
        for resized, position, is_outside in sampled_axes(x, roi, scales, sizes, given):
            axis, old = resized.axis, need_dim(x.value, resized.axis)
            if is_nearest:
                taps = _computed(nearest_taps(resized, position, given))[:, None]
                weights = np.ones(taps.shape)
            else:
                taps, weights = map(_computed, weighted_taps(resized, position, given))
            trailing = [-1] + [1] * (x.rank - axis - 1)
            outside += [_computed(is_outside).reshape(trailing)] if is_outside else []
            if taps.shape[1] <= most_gathers or taps.size == 0:
                first, *others = (y.Gather(const(op, column), axis=axis) for column in taps.T)
                scaled = (tap * y.like(w.reshape(trailing)) for tap, w in zip(others, weights.T[1:], strict=True))
                y = first if is_nearest else sum(scaled, first * y.like(weights[:, 0].reshape(trailing)))
            elif old * len(taps) <= _LARGEST_MATRIX and y.dtype.is_floating_point():
                op.caveat("an infinity or a NaN spreads along each resized axis")
                matrix = np.zeros((old, len(taps)))
                np.add.at(matrix, (taps, np.arange(len(taps))[:, None]), weights)
                y = along_last_axis(y, axis, y.like(matrix))
            else:
                return
        for mask in filter(np.any, outside):
            y = const(op, mask, ir.DataType.BOOL).Where(y.like(given.extrapolation_value), y)
        yield y.to(x.dtype).value


@decomposes("AffineGrid", opset=20)
def affine_grid_by_matmul(op: Builder, node: ir.Node) -> ir.Value:
    """Write AffineGrid as one MatMul of the regular grid with the matrices.

    ONNX's own function body has over a hundred nodes, some of unknown rank.
    """
    theta, size = operands(op, node, 2)
    count, wide = need_dim(size.value, 0, "size") - 2, theta.widened()
    lengths = [size.element(2 + axis) for axis in range(count)]
    columns = [filled(wide.like(1), [*lengths, 1])]
    for axis, length in enumerate(lengths):
        at = count_to(op, length).to(wide.dtype) * 2
        if options(node, align_corners=0).align_corners:
            position = at / wide.like(at_least(length - 1, 1)) - 1
        else:
            position = (at + 1) / wide.like(length) - 1
        columns.insert(0, position.along(axis, count + 1) * columns[-1])
    grid = joined(columns, count).shaped([math.prod(lengths), count + 1])
    return grid.MatMul(wide.Transpose(perm=[0, 2, 1])).shaped([theta.size(0), *lengths, count]).to(theta.dtype).value


def _computed(term: Term) -> Array:
    """The elements of a term that follows from constants alone."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and every repair imports the passes

    known: dict[ir.Value, Array] = {}

    def of(value: ir.Value) -> Array:
        node = value.producer()
        if node is None or node.graph is not None or constant(value) is not None:
            return need_constant(value, "size, scale or region")
        if value not in known:
            feed = {f"x{at}": of(operand) for at, operand in enumerate(node.inputs) if operand is not None}
            proto = onnx.helper.make_node(node.op_type, list(feed), ["y"])
            proto.attribute.extend(map(ir.serde.serialize_attribute, attributes(node).values()))
            (result,) = ReferenceEvaluator(proto, opsets={"": term.op.opset}).run(None, feed)
            known[value] = np.asarray(result)
        return known[value]

    with np.errstate(all="ignore"):
        return of(term.value)
