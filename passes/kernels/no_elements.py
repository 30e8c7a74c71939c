"""Reductions that stay right when a dynamic size turns out to be 0."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs
from onnxfix.graph.terms import Term
from onnxfix.passes.kernels.emptiness import neutral_element
from onnxfix.rewrite import rewrites
from onnxfix.targets.ort.quirks.no_elements import PADDABLE, REDUCTIONS, named_axes, vanishing_axes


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
