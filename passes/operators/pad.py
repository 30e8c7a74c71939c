"""A rewrite for Pad with a mode or with amounts that a kernel refuses."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, constant, need_dim, options
from onnxfix.graph.terms import TO_THE_END, Size, Term, at_least, clamped, const, count_to, operands
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("Pad", opset=19)
def pad_by_gather(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write Pad as a Gather along each padded axis, or, for a constant fill, as a Pad and then a crop.

    It fires where the target lacks the mode or the type, and on amounts that the kernel refuses or gets wrong: a
    reflection or a wrap that goes round more than once, or a crop that is larger than the axis.
    """
    mode = options(node, mode="constant").mode
    x, pads, fill, axes = operands(op, node, 4)
    if mode == "constant":
        begins, ends = zip(*pad_amounts(x, pads, axes), strict=True)
        grown = x.Pad([at_least(amount, 0) for amount in (*begins, *ends)], fill)
        stops = [
            (end < 0).Where(end, TO_THE_END) if isinstance(end, Term) else min(end, 0) or TO_THE_END for end in ends
        ]
        yield grown.Slice([at_least(0 - begin, 0) for begin in begins], stops).value
    y: Term = x
    for axis, (begin, end) in enumerate(pad_amounts(x, pads, axes)):
        if (begin, end) != (0, 0):
            size = x.size(axis)
            positions = count_to(op, begin + size + end) - begin
            if mode == "constant":
                y = y.Concat(_fill_slice(y, axis, fill), axis=axis)
                y = y.Gather(((positions < 0) | (positions > size - 1)).Where(size, positions), axis=axis)
            else:  # a negative amount crops first, and the mode applies to the cropped axis
                first = at_least(0 - begin, 0)
                y = y.Gather(
                    _source_positions(mode, positions - first, size - first - at_least(0 - end, 0)) + first, axis=axis
                )
    yield y.value


def pad_amounts(x: Term, pads: Term, axes: Term | None) -> list[tuple[Size, Size]]:
    """The padding before and after each axis of `x`, including the axes that `axes` leaves out."""
    count = x.rank if axes is None else need_dim(axes.value, 0, "axes")
    given = [(pads.element(position), pads.element(count + position)) for position in range(count)]
    if axes is None:
        return given
    if (known := constant(axes.value)) is not None:
        by_axis = dict(zip((known % x.rank).tolist(), given, strict=True))
        return [by_axis.get(axis, (0, 0)) for axis in range(x.rank)]
    every = count_to(x.op, x.rank)
    chosen = [every.Equal(axes.element(position) % x.rank).to(ir.DataType.INT64) for position in range(count)]
    begins, ends = (
        sum((mask * amounts[side] for mask, amounts in zip(chosen, given, strict=True)), every * 0) for side in (0, 1)
    )
    return [(begins.element(axis), ends.element(axis)) for axis in range(x.rank)]


def _fill_slice(x: Term, axis: int, fill: Term | None) -> Term:
    if fill is None and x.dtype == ir.DataType.STRING:
        raise Unsupported("strings have no zero to fill in")
    scalar = const(x.op, 0, x.dtype) if fill is None else fill
    return scalar.Expand([1 if other == axis else size for other, size in enumerate(x.sizes)])


def _source_positions(mode: str, positions: Term, size: Size) -> Term:
    if mode == "edge":
        return clamped(positions, size - 1)
    if mode == "wrap":
        return positions % const(positions.op, at_least(size, 1))
    if mode == "reflect":
        last: Size = size - 1
        return last - (positions % const(positions.op, at_least(2 * last, 1)) - last).Abs()
    raise Unsupported(f"its mode {mode!r} is unknown")
