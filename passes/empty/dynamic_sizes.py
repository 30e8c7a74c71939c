"""Rewrites that keep reductions and other operators right when a dynamic size is 0 at run time."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dims, subgraphs, wants
from onnxfix.graph.inference import infer_node
from onnxfix.graph.nodes import detach
from onnxfix.graph.terms import Term, operands
from onnxfix.graph.values import Dim
from onnxfix.legality.conditions.empty import PADDABLE, REDUCTIONS, named_axes, vanishing_axes
from onnxfix.legality.kinds import OBSERVED
from onnxfix.passes.operators.reduce import neutral_element
from onnxfix.rewrite import rewrites
from onnxfix.rewrite.pass_forms import ANY_OP

Shape = tuple[Dim, ...]
# `fill_empty_batch` skips these operators: its rewrite is made of them, or padding one size could change their others.
_SHAPE_OPS = frozenset("Concat Expand Flatten Identity Reshape Slice Split Squeeze Unsqueeze".split())


@rewrites(*REDUCTIONS.split())
def count_axes_from_front(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Count the reduction's axes from the front.

    Given an empty tensor, the CPU kernels of many releases do not reduce along a negative axis.
    """
    x, axes = Term(op, *filter(None, node.inputs[:1])), named_axes(node) or []
    if min(axes, default=0) < 0:
        axes = [axis % x.rank for axis in axes]
        if "axis" in node.attributes:
            yield op.like(node, axis=axes[0])
        else:
            yield op.like(node, axes=axes) if "axes" in node.attributes else op.like(node, [x, axes])


@rewrites(*PADDABLE.split(), opset=18)
def reduce_at_least_one(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Append a neutral element to each reduced axis that the data can leave empty.

    CUDA and old CPU releases fail on an empty axis, as when a detector finds nothing. The pass fires only after
    NonZero, Compress or NonMaxSuppression, and costs one copy of the selected tensor.
    """
    x = Term(op, *filter(None, node.inputs[:1]))
    if axes := vanishing_axes(node):
        for axis in axes:
            padding = x.like(neutral_element(node.op_type, x.dtype))
            x = x.Concat(
                padding.Expand([1 if other == axis else size for other, size in enumerate(x.sizes)]), axis=axis
            )
        yield op.like(node, [x, *node.inputs[1:]])


@rewrites(ANY_OP, only_for=OBSERVED)
def fill_empty_batch(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Pad an empty batch to one element, and slice that element off the results.

    Many kernels refuse an empty tensor. Any dynamic size that appears in an input and in all results counts as a batch.
    """
    if node.op_type in _SHAPE_OPS or subgraphs(node):
        return
    before, after = _named_sizes(node)
    sources = {size: (x, axis) for x, shape in zip(node.inputs, before, strict=True) for axis, size in enumerate(shape)}
    results = [shape for position, shape in enumerate(after) if wants(node, position)]
    shared_sizes = {size for size in sources if isinstance(size, str) and all(size in shape for shape in results)}
    if not shared_sizes:
        return

    def axes_in(shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if size in shared_sizes]

    def cropped(y: ir.Value, shape: Shape) -> ir.Value | None:
        places = (sources[shape[axis]] for axis in axes_in(shape))
        ends = [Term(op, x).size(axis) for x, axis in places if x]
        return op.emit("Slice", [y, [0] * len(ends), ends, axes_in(shape)], version=13)[0] if ends else None

    # 1 avoids a division by zero, and 0 is a valid index.
    filler = int(node.op_type in ("Div", "Mod"))
    padded = [
        x and _padded_if_empty(Term(op, x), axes_in(shape), filler)
        for x, shape in zip(node.inputs, before, strict=True)
    ]
    yield list(map(cropped, op.like(node, padded), after))


def _named_sizes(node: ir.Node) -> tuple[list[Shape], list[Shape]]:
    """Infer the shapes of the inputs and outputs, after giving a name to each unnamed dynamic size of an input."""

    def named(x: ir.Value | None) -> ir.Value | None:
        if x is None or None not in (shape := dims(x) or ()):
            return x
        names = [f"axis {axis} of {id(x)}" if size is None else size for axis, size in enumerate(shape)]
        return ir.Value(type=x.type, shape=ir.Shape(names))

    probe = ir.Node(
        node.domain, node.op_type, list(map(named, node.inputs)), node.attributes, num_outputs=len(node.outputs)
    )
    probe.version = node.version
    infer_node(probe)
    shapes = [dims(x) or () for x in probe.inputs], [dims(y) or () for y in probe.outputs]
    detach([probe])
    return shapes


@rewrites(*PADDABLE.split(), "MatMul", opset=18, only_for=OBSERVED)
def fill_empty_sum(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Give an empty axis that is summed or reduced one neutral element.

    Kernels refuse such an axis, or leave the result uninitialized.
    """
    x, other = operands(op, node, 2)
    if node.op_type == "MatMul":
        if _possibly_empty_axes(x, [-1]) and (inner := _possibly_empty_axes(other, [max(-2, -other.rank)])):
            yield op.like(node, [_padded_if_empty(x, [x.rank - 1], 0), _padded_if_empty(other, inner, 0)])
    elif (named := named_axes(node)) is not None:
        reduced = named or ([] if attribute(node, "noop_with_empty_axes") else list(range(x.rank)))
        if axes := _possibly_empty_axes(x, reduced):
            yield op.like(node, [_padded_if_empty(x, axes, neutral_element(node.op_type, x.dtype)), other])


def _possibly_empty_axes(x: Term, axes: list[int]) -> list[int]:
    """The given axes that may have size 0, counted from the front."""
    sizes = dims(x.value) or ()
    return [axis % x.rank for axis in axes if x.rank and not (isinstance(sizes[axis], int) and sizes[axis])]


def _padded_if_empty(x: Term, axes: list[int], filler: float) -> Term:
    for axis in axes:
        sizes = x.sizes
        size = sizes[axis]
        sizes[axis] = size.Equal(0).to(ir.DataType.INT64) if isinstance(size, Term) else int(not size)
        x = x.Concat(x.like(filler).Expand(sizes), axis=axis)
    return x
