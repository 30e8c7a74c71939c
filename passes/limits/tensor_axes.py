"""Rewrites for tensors with more axes than a kernel supports.

They merge axes with Reshape, which takes any rank and moves no data.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dims, need_constant, need_dim, options, same_size
from onnxfix.graph.axes import broadcast_runs
from onnxfix.graph.limits import Limit
from onnxfix.graph.terms import Size, Term, at_least, check_axis, operands
from onnxfix.legality.conditions.axes import BROADCASTING, REDUCTIONS
from onnxfix.legality.kinds import TOO_MANY_AXES
from onnxfix.passes.operators.pad import pad_amounts
from onnxfix.rewrite import Unsupported, rewrites

Step = Callable[[Term], Term]


def _as_three_axes(x: Term, sizes: Sequence[Size], axis: int) -> Term:
    """Reshape to `[product of the earlier sizes, size of the axis, product of the later sizes]`."""
    return x.shaped([math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])])


def _axis_by_axis(x: Term, sizes: Sequence[Size], steps: Mapping[int, Step]) -> ir.Value:
    """Apply each step to a 3-D view that has the step's axis in the middle. A step may resize that axis."""
    sizes = list(sizes)
    for axis, step in steps.items():
        x = step(_as_three_axes(x, sizes, axis))
        sizes[axis] = x.size(1)
    return x.shaped(sizes).value


def _elements(vector: Term) -> list[Size]:
    return [vector.element(position) for position in range(need_dim(vector.value, 0, "list of sizes"))]


def _axes(x: Term, given: Term) -> list[int]:
    return [check_axis(axis, x.rank) for axis in need_constant(given.value, "list of axes").ravel().tolist()]


def _padded_to(sizes: Sequence[Size], rank: int) -> list[Size]:
    return [*[1] * (rank - len(sizes)), *sizes]


@rewrites(*BROADCASTING, only_for=TOO_MANY_AXES)
def merge_broadcast_axes(op: Builder, node: ir.Node) -> ir.Value:
    """Merge the neighbouring axes along which the operands broadcast alike.

    It fires beyond the target's limit on axes, such as the eight that CUDA's kernels can index. If too many remain, the
    operands are expanded to the result's size.
    """
    terms: list[Term] = operands(op, node, len(node.inputs))
    rank = max(term.rank for term in terms)
    shapes = [_padded_to(term.sizes, rank) for term in terms]
    groups = broadcast_runs([dims(term.value) or () for term in terms])
    if len(groups) > op.limit(Limit.AXES):
        full = list(map(_broadcast_size, *shapes))
        flat = [term.Expand(full).shaped([math.prod(full)]).value if term.rank else term.value for term in terms]
        return Term(op, op.like(node, flat)[0]).shaped(full).value
    merged = [
        term.shaped([math.prod(shape[axis] for axis in group) for group in groups]).value
        for term, shape in zip(terms, shapes, strict=True)
    ]
    return Term(op, op.like(node, merged)[0]).shaped(list(map(_broadcast_size, *shapes))).value


def _broadcast_size(size: Size, *others: Size) -> Size:
    for other in others:
        if size == 1 or (isinstance(other, int) and other != 1):
            size = other
        elif isinstance(size, Term) and isinstance(other, Term):
            size = size.Equal(1).Where(other, size)
    return size


@rewrites("Expand", "Pad", "Slice", "Tile", opset=18, only_for=TOO_MANY_AXES)
def resize_axis_by_axis(op: Builder, node: ir.Node) -> ir.Value:
    """Change one axis at a time, with the axes before it merged and the axes after it merged.

    It fires beyond the target's limit on axes, such as the eight that CUDA's kernels can index.
    """
    x, first, *others = operands(op, node, 5)
    sizes = _padded_to(x.sizes, need_dim(first.value, 0, "shape")) if node.op_type == "Expand" else x.sizes
    steps: dict[int, Step] = {}

    def add_step(axis: int, *arguments: object) -> None:
        steps[axis] = lambda view: view.emit(node.op_type, view, *arguments, mode=attribute(node, "mode"))

    if node.op_type == "Slice":
        starts, (ends, axes, strides) = _elements(first), others
        chosen = range(len(starts)) if axes is None else _axes(x, axes)
        for at, axis in enumerate(chosen):
            add_step(axis, [starts[at]], [ends.element(at)], [1], [1 if strides is None else strides.element(at)])
    elif node.op_type == "Pad":
        for axis, (begin, end) in enumerate(pad_amounts(x, first, others[1])):
            if (begin, end) != (0, 0):
                add_step(axis, [0, begin, 0, 0, end, 0], others[0])
    else:
        for axis, count in enumerate(_padded_to(_elements(first), len(sizes))):
            if count != 1 and (node.op_type == "Tile" or count != sizes[axis]):
                add_step(axis, [1, count, 1])
    return _axis_by_axis(x, sizes, steps)


@rewrites("ArgMax", "ArgMin", "TopK", only_for=TOO_MANY_AXES)
def search_between_merged_axes(op: Builder, node: ir.Node) -> Outputs:
    """Merge the axes before the searched axis, and the axes after it.

    It fires beyond the target's limit on axes, such as the eight that CUDA's kernels and cuDNN take.
    """
    x, *_ = operands(op, node, len(node.inputs))
    axis, sizes = check_axis(attribute(node, "axis", -1 if node.op_type == "TopK" else 0), x.rank), x.sizes
    found = [
        Term(op, y) for y in op.like(node, [_as_three_axes(x, sizes, axis), *node.inputs[1:]], axis=1, keepdims=None)
    ]
    sizes[axis : axis + 1] = [found[0].size(1)] * attribute(node, "keepdims", 1)
    return [y.shaped(sizes).value for y in found]


@rewrites(*REDUCTIONS, opset=18, only_for=TOO_MANY_AXES)
def reduce_merged_axes(op: Builder, node: ir.Node) -> ir.Value:
    """Bring the reduced axes together, and reduce them as one.

    It fires beyond the target's limit on axes, such as the eight that cuDNN takes.
    """
    x, axes = operands(op, node, 2)
    given, sizes = options(node, keepdims=1, noop_with_empty_axes=0), x.sizes
    reduced = sorted(set([] if axes is None else _axes(x, axes)))
    if not reduced and given.noop_with_empty_axes:
        raise Unsupported("it reduces no axis")
    reduced = reduced or list(range(x.rank))
    groups = [range(reduced[0]), reduced, [axis for axis in range(reduced[0], x.rank) if axis not in reduced]]
    order = list(itertools.chain(*groups))
    together = x if order == sorted(order) else x.Transpose(perm=order)
    y: Term = x.emit(node.op_type, together.shaped([math.prod(sizes[axis] for axis in group) for group in groups]), [1])
    kept = [1 if axis in reduced else size for axis, size in enumerate(sizes) if given.keepdims or axis not in reduced]
    return y.shaped(kept).value


@rewrites("Transpose", only_for=TOO_MANY_AXES)
def transpose_in_steps(op: Builder, node: ir.Node) -> ir.Value:
    """Move the first axes into place one by one, and then the others at once.

    It fires where more groups of axes move separately than the target allows. CUDA's kernel can index eight.
    """
    (x,) = operands(op, node, 1)
    sizes, order = x.sizes, list(range(x.rank))
    wanted = attribute(node, "perm") or order[::-1]

    def merged(*groups: Sequence[int]) -> list[Size]:
        return [math.prod(sizes[axis] for axis in group) for group in groups]

    placed = max(len(order) - op.limit(Limit.AXES) + 1, 1)
    for position, axis in enumerate(wanted[:placed]):
        if (at := order.index(axis)) != position:
            x = x.shaped(merged(order[:position], order[position:at], [axis], order[at + 1 :]))
            x = x.Transpose(perm=[0, 2, 1, 3])
            order.insert(position, order.pop(at))
    x = x.shaped(merged(order[:placed], *([axis] for axis in order[placed:])))
    x = x.Transpose(perm=[0, *(order.index(axis) - placed + 1 for axis in wanted[placed:])])
    y: Term = x.shaped([sizes[axis] for axis in wanted])
    return y.value


@rewrites("GatherElements", opset=13, only_for=TOO_MANY_AXES)
def gather_between_merged_axes(op: Builder, node: ir.Node) -> ir.Value:
    """Cut the data to the size of the indices, and merge the axes on each side of the gathered one.

    It fires where the kernel cannot merge the axes down to the target's limit. CUDA's kernel can index eight.
    """
    x, indices = operands(op, node, 2)
    axis, sizes = check_axis(attribute(node, "axis", 0), x.rank), indices.sizes
    pairs = enumerate(zip(dims(x.value) or (), dims(indices.value) or (), strict=True))
    cut = [other for other, pair in pairs if other != axis and not same_size(*pair)]
    part = x.Slice([0] * len(cut), [sizes[other] for other in cut], cut) if cut else x
    data = _as_three_axes(part, [*sizes[:axis], x.size(axis), *sizes[axis + 1 :]], axis)
    return data.GatherElements(_as_three_axes(indices, sizes, axis), axis=1).shaped(sizes).value


@rewrites("Einsum", only_for=TOO_MANY_AXES)
def merge_ellipsis(op: Builder, node: ir.Node) -> ir.Value:
    """Merge the leading axes that an Einsum of one operand writes as `...`.

    It fires for a diagonal beyond the target's limit on axes, such as the eight that CUDA's kernel can index.
    """
    (x,) = operands(op, node, 1)
    before, arrow, after = attribute(node, "equation").replace(" ", "").partition("->")
    if not before.startswith("...") or (arrow and not after.startswith("...")):
        raise Unsupported("its equation does not begin with an ellipsis on both sides")
    count, sizes = x.rank - len(before.removeprefix("...")), x.sizes
    y = Term(op, op.like(node, [x.shaped([math.prod(sizes[:count]), *sizes[count:]])])[0])
    return y.shaped([*sizes[:count], *y.sizes[1:]]).value


@rewrites("NonZero", opset=13, only_for=TOO_MANY_AXES)
def find_nonzero_in_one_axis(op: Builder, node: ir.Node) -> ir.Value:
    """Search the flattened tensor, and split each position into its coordinates.

    It fires beyond the target's limit on axes, such as the eight that CUDA's kernel can index.
    """
    (x,) = operands(op, node, 1)
    sizes = x.sizes
    divisors = [at_least(size, 1) for size in sizes]
    strides = [math.prod(divisors[axis + 1 :]) for axis in range(x.rank)]
    positions = x.shaped([math.prod(sizes)]).NonZero()
    columns = [Term(op, op.Reshape(numbers, [-1, 1])) for numbers in (strides, divisors)]
    coordinates: Term = positions // columns[0] % columns[1]
    return coordinates.value


@rewrites("BatchNormalization", "InstanceNormalization", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def merge_spatial_axes(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Treat the spatial axes as one column of an image.

    It fires where a kernel takes only two spatial axes. These operators do not depend on how the positions are
    arranged.
    """
    x, *_ = operands(op, node, len(node.inputs))
    # BatchNormalization's kernel adds the fourth axis to a 3-D input itself.
    fitting = (2, 3, 4) if node.op_type == "BatchNormalization" else (2, 4)
    if x.rank not in fitting and attribute(node, "spatial", 1):
        sizes = x.sizes
        y, *statistics = op.like(node, [x.shaped([*sizes[:2], math.prod(sizes[2:]), 1]), *node.inputs[1:]])
        if node.op_type.startswith("Global"):
            sizes[2:] = [1] * (x.rank - 2)
        yield [Term(op, y).shaped(sizes).value, *statistics]
