"""Operators that only move elements, written with Reshape, Slice, Concat and Gather."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, constant, dims, need_constant, need_dim, options, stored_tensor
from onnxfix.graph.terms import TO_THE_END, Size, Term, check_axis, const, count_to, operands
from onnxfix.passes.operators.core import decomposes
from onnxfix.passes.operators.gather_and_slice import sliced_by_gather
from onnxfix.passes.operators.pad import pad_amounts
from onnxfix.rewrite import Unsupported

_MOST_PIECES = 64
_LARGEST_FILL = 2**16  # elements that are stored, and not expanded at run time
_SUMMED_EXACTLY = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)  # kernels may sum integers as floats


def fixed_sizes(value: ir.Value | None) -> list[int] | None:
    shape: Any = dims(value)
    return list(shape) if shape is not None and all(isinstance(size, int) for size in shape) else None


def filled(fill: Term, sizes: list[Size]) -> Term:
    """A tensor of one value, which is stored if it is small and known."""
    known, fixed = constant(fill.value), [size for size in sizes if isinstance(size, int)]
    if known is not None and len(fixed) == len(sizes) and math.prod(fixed) <= _LARGEST_FILL:
        return fill.like(np.full(fixed, known.reshape(())))
    return fill.shaped([]).Expand(sizes)


def joined(pieces: list[Term], axis: int) -> Term:
    return pieces[0].Concat(*pieces[1:], axis=axis) if len(pieces) > 1 else pieces[0]


@decomposes("Squeeze", "Unsqueeze", "Flatten", "Identity", "Reshape", opset=21)
def reshape_to_stated_sizes(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write the node as a Reshape that states every size of its result.

    Runtimes differ on several axes at once, on negative axes, and on a 0 or -1 in a shape.
    """
    x, axes = operands(op, node, 2)
    sizes: Any = fixed_sizes(node.outputs[0])
    if not isinstance(x.value.type, ir.TensorType):
        return
    if node.op_type == "Reshape":
        is_stated = stored_tensor(axes.value) is not None and need_constant(axes.value, "shape").tolist() == sizes
        if sizes is None or (is_stated and not (attribute(node, "allowzero") and all(sizes))):
            return
    elif sizes is None:
        sizes = _reshaped_sizes(node, x, axes)
        if len(open_sizes := [size for size in sizes if not isinstance(size, int)]) == 1 and 0 not in sizes:
            sizes = [-1 if size is open_sizes[0] else size for size in sizes]
    may_hold_zero = any(isinstance(size, Term) or size == 0 for size in sizes)
    yield op.Reshape(x, sizes, allowzero=may_hold_zero or None)


@decomposes("Squeeze", "Reshape", opset=21)
def reduce_to_scalar(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Drop the axes of a single element by summing over them.

    Old runtimes take an empty shape for no shape at all.
    """
    x, _ = operands(op, node, 2)
    if dims(node.outputs[0]) == () and x.dtype in _SUMMED_EXACTLY:
        yield op.ReduceSum(x, keepdims=0)


def _reshaped_sizes(node: ir.Node, x: Term, axes: Any) -> list[Any]:
    sizes: list[Any] = x.sizes
    if node.op_type == "Identity":
        return sizes
    if node.op_type == "Flatten":
        axis = attribute(node, "axis", 1)
        return [math.prod(sizes[:axis]), math.prod(sizes[axis:])]
    named = need_constant(axes and axes.value, "list of axes").ravel().tolist()
    if node.op_type == "Squeeze":
        if not named:
            raise Unsupported("its list of axes is empty")
        return [size for axis, size in enumerate(sizes) if not {axis, axis - x.rank} & set(named)]
    for axis in sorted(check_axis(axis, x.rank + len(named)) for axis in named):
        sizes.insert(axis, 1)
    return sizes


@decomposes("Split", opset=18)
def split_by_slices(op: Builder, node: ir.Node) -> Outputs:
    """Write Split as a Slice for each part.

    Some runtimes split only into equal parts.
    """
    x, parts = operands(op, node, 2)
    axis, count = check_axis(attribute(node, "axis", 0), x.rank), len(node.outputs)
    lengths = [parts.element(at) for at in range(count)] if parts else [(x.size(axis) + count - 1) // count] * count
    bounds = [0, *itertools.accumulate(lengths[:-1]), x.size(axis)]
    return [x.part(start, end, axis).value for start, end in itertools.pairwise(bounds)]


@decomposes("Slice", opset=13)
def slice_plainly(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Slice one axis at a time with bounds that lie inside it, or gather the positions.

    Runtimes differ on negative bounds, on bounds beyond the end, and on steps.
    """
    x, starts, ends, axes, steps = operands(op, node, 5)
    known = [constant(term.value) for term in (starts, ends, axes, steps) if term]
    if all(array is not None for array in known) and (sizes := fixed_sizes(x.value)):
        for may_slice in (True, False):
            y: Term = x
            for at in range(need_dim(starts.value, 0, "starts")):
                axis, step = check_axis(axes.element(at) if axes else at, x.rank), steps.element(at) if steps else 1
                start, end = starts.element(at), ends.element(at)
                if step < 0 and end >= 2**31 - 1:
                    raise Unsupported("runtimes disagree on where a backward Slice to the largest integer ends")
                kept = range(sizes[axis])[max(start, -sizes[axis]) : end : step]
                if not kept or (may_slice and step == 1):
                    y = y.part(kept[0], kept[-1] + 1, axis) if kept else y.part(0, 0, axis)
                else:
                    y = y.Gather(const(op, kept), axis=axis)
            yield y.value
    else:
        yield sliced_by_gather(x, starts, ends, axes, steps).value


@decomposes("Tile", opset=13)
def tile_by_copies(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write Tile as a Concat of copies along each axis, or as a Gather.

    Neither needs more axes than the tensor has.
    """
    x, repeats = operands(op, node, 2)
    for may_join in (True, False):
        y: Term = x
        for axis in range(x.rank):
            times, size = repeats.element(axis), x.size(axis)
            if isinstance(times, int) and 0 < times <= (_MOST_PIECES if may_join else 1):
                y = joined([y] * times, axis)
            elif isinstance(times, int) and isinstance(size, int):
                y = y.Gather(const(op, np.tile(np.arange(size), times)), axis=axis)
            else:
                y = y.Gather(count_to(op, size).Expand([times, 1]).shaped([size * times]), axis=axis)
        yield y.value


@decomposes("Expand", opset=13)
def expand_by_broadcasting(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write Expand as a Tile, or as a product with ones.

    The Tile needs fixed sizes.
    """
    x, shape = operands(op, node, 2)
    if (old := fixed_sizes(x.value)) is not None and (new := fixed_sizes(node.outputs[0])) is not None:
        old = [1] * (len(new) - len(old)) + old
        repeats = [after if before == 1 else 1 for before, after in zip(old, new, strict=True)]
        yield (x.shaped(old) if old == new else x.shaped(old).Tile(repeats)).value
    if x.dtype.is_floating_point() or x.dtype.is_integer():
        yield (x * shape.ConstantOfShape(value=np.ones(1, x.dtype.numpy()))).value


@decomposes("Pad", opset=19)
def pad_by_slices(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write Pad as a Concat of the tensor with its fill, or with slices of itself. A negative amount is a Slice.

    It needs constant amounts. For the modes that copy elements, the padded axes must have fixed sizes.
    """
    mode = options(node, mode="constant").mode
    x, pads, fill, axes = operands(op, node, 4)
    y: Term = x
    for axis, (begin, end) in enumerate(pad_amounts(x, pads, axes)):
        if not (isinstance(begin, int) and isinstance(end, int)) or x.dtype == ir.DataType.STRING:
            return
        if mode == "constant":
            sides = [
                [filled(fill or x.like(0), [*y.sizes[:axis], amount, *y.sizes[axis + 1 :]])] if amount > 0 else []
                for amount in (begin, end)
            ]
            y = joined([*sides[0], y, *sides[1]], axis)
        if min(begin, end) < 0:
            y = y.part(max(-begin, 0), min(end, 0) or TO_THE_END, axis)
        if mode != "constant" and max(begin, end) > 0:
            if not (size := need_dim(y.value, axis)):
                return
            sources = np.pad(np.arange(size), (max(begin, 0), max(end, 0)), mode)
            runs = np.split(sources, np.flatnonzero(np.diff(sources) != 1) + 1)
            if len(runs) > _MOST_PIECES:
                raise Unsupported(f"it would take more than {_MOST_PIECES} slices")
            y = joined([y if len(run) == size else y.part(int(run[0]), int(run[-1]) + 1, axis) for run in runs], axis)
    yield y.value


@decomposes("DepthToSpace", "SpaceToDepth", opset=28)
def move_blocks_in_four_axes(op: Builder, node: ir.Node) -> ir.Value:
    """Move the blocks between channels and space with Transposes of at most four axes.

    ONNX's own function body needs six axes, which many accelerators do not have.
    """
    (x,) = operands(op, node, 1)
    given = options(node, blocksize=1, mode="DCR")
    block, (batch, channels, height, width) = given.blocksize, map(x.size, range(4))
    spreads = node.op_type == "DepthToSpace"
    if spreads:
        channels = channels // (block * block)
    else:
        height, width = height // block, width // block
    # Each step swaps the two middle axes of this view. Together, they lead from depth to space.
    views = [[batch, block * block, channels, height * width]] if given.mode == "DCR" else []
    views += [[batch * channels, block * block, height * width, 1], [batch * channels * height, width, block, block]]
    y: Term = x
    for first, second, third, last in views if spreads else views[::-1]:
        y = y.shaped([first, *([second, third] if spreads else [third, second]), last]).Transpose(perm=[0, 2, 1, 3])
    if spreads:
        return y.shaped([batch, channels, height * block, width * block]).value
    return y.shaped([batch, channels * block * block, height, width]).value
