"""Reductions that stay right when a dynamic size turns out to be 0."""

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
# What `_filled` and the crop are made of, and operators whose other sizes may follow from the filled one.
_SHAPING = frozenset("Concat Expand Flatten Identity Reshape Slice Split Squeeze Unsqueeze".split())


@rewrites(*REDUCTIONS.split())
def count_axes_from_front(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Count the reduction's axes from the front.

    Given an empty tensor, the CPU's kernels of many releases leave a negative axis as long as it was.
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

    CUDA and old CPU releases fail on such an axis, as when a detector finds nothing. It fires only behind NonZero,
    Compress or NonMaxSuppression, and copies the tensor that they selected.
    """
    x = Term(op, *filter(None, node.inputs[:1]))
    if axes := vanishing_axes(node):
        for axis in axes:
            slab = x.like(neutral_element(node.op_type, x.dtype))
            x = x.Concat(slab.Expand([1 if other == axis else size for other, size in enumerate(x.sizes)]), axis=axis)
        yield op.like(node, [x, *node.inputs[1:]])


@rewrites(ANY_OP, only_for=OBSERVED)
def fill_empty_batch(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Give an empty batch one element, and drop that from the results.

    Many kernels refuse an empty tensor. This serves every dynamic size that the inputs hand on to all results.
    """
    if node.op_type in _SHAPING or subgraphs(node):
        return
    before, after = _named_sizes(node)
    sources = {size: (x, axis) for x, shape in zip(node.inputs, before, strict=True) for axis, size in enumerate(shape)}
    results = [shape for position, shape in enumerate(after) if wants(node, position)]
    handed_on = {size for size in sources if isinstance(size, str) and all(size in shape for shape in results)}
    if not handed_on:
        return

    def axes_in(shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if size in handed_on]

    def cropped(y: ir.Value, shape: Shape) -> ir.Value | None:
        places = (sources[shape[axis]] for axis in axes_in(shape))
        ends = [Term(op, x).size(axis) for x, axis in places if x]
        return op.emit("Slice", [y, [0] * len(ends), ends, axes_in(shape)], version=13)[0] if ends else None

    filler = int(node.op_type in ("Div", "Mod"))  # otherwise 0, which is a valid index too
    filled = [x and _filled(Term(op, x), axes_in(shape), filler) for x, shape in zip(node.inputs, before, strict=True)]
    yield list(map(cropped, op.like(node, filled), after))


def _named_sizes(node: ir.Node) -> tuple[list[Shape], list[Shape]]:
    """The shapes of the inputs and the outputs, once every dynamic size of an input has a name."""

    def named(x: ir.Value | None) -> ir.Value | None:
        if x is None or None not in (shape := dims(x) or ()):
            return x
        names = [f"axis {axis} of {id(x)}" if size is None else size for axis, size in enumerate(shape)]
        return ir.Value(type=x.type, shape=ir.Shape(names))

    twin = ir.Node(
        node.domain, node.op_type, list(map(named, node.inputs)), node.attributes, num_outputs=len(node.outputs)
    )
    twin.version = node.version
    infer_node(twin)
    shapes = [dims(x) or () for x in twin.inputs], [dims(y) or () for y in twin.outputs]
    detach([twin])
    return shapes


@rewrites(*PADDABLE.split(), "MatMul", opset=18, only_for=OBSERVED)
def fill_empty_sum(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Give an empty axis that is summed or reduced one neutral element.

    Kernels refuse such an axis, or leave the result as they found it in memory.
    """
    x, other = operands(op, node, 2)
    if node.op_type == "MatMul":
        if _open_axes(x, [-1]) and (inner := _open_axes(other, [max(-2, -other.rank)])):
            yield op.like(node, [_filled(x, [x.rank - 1], 0), _filled(other, inner, 0)])
    elif (named := named_axes(node)) is not None:
        reduced = named or ([] if attribute(node, "noop_with_empty_axes") else list(range(x.rank)))
        if axes := _open_axes(x, reduced):
            yield op.like(node, [_filled(x, axes, neutral_element(node.op_type, x.dtype)), other])


def _open_axes(x: Term, axes: list[int]) -> list[int]:
    """Those that may be empty, counted from the front."""
    sizes = dims(x.value) or ()
    return [axis % x.rank for axis in axes if x.rank and not (isinstance(sizes[axis], int) and sizes[axis])]


def _filled(x: Term, axes: list[int], filler: float) -> Term:
    for axis in axes:
        sizes = x.sizes
        size = sizes[axis]
        sizes[axis] = size.Equal(0).to(ir.DataType.INT64) if isinstance(size, Term) else int(not size)
        x = x.Concat(x.like(filler).Expand(sizes), axis=axis)
    return x
