"""Rewrites for operands and shapes that the target needs to know when it loads the model."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Outputs,
    attribute,
    constant,
    dims,
    need_rank,
    op_name,
    rank,
    stored_tensor,
    subgraphs,
)
from onnxfix.graph.inference import declared
from onnxfix.graph.terms import count_to, operands
from onnxfix.legality.conditions.slices import squeezes_unknown_axes
from onnxfix.legality.kinds import NEEDS_CONSTANT
from onnxfix.rewrite import rewrites
from onnxfix.rewrite.pass_forms import ANY_OP


@rewrites(ANY_OP, only_for=NEEDS_CONSTANT)
def store_known_operands(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Replace the operands that follow from constants and fixed shapes by initializers.

    Exporters compute axes and sizes with Shape, Gather and arithmetic, where TensorRT needs an initializer.
    """

    def stored(value: ir.Value | None) -> ir.Value | None:
        known = constant(value) if stored_tensor(value) is None else None
        return value if known is None else op.const(known)

    # A copy would share the node's subgraphs, and take them apart when it is discarded.
    if not subgraphs(node) and (given := list(map(stored, node.inputs))) != list(node.inputs):
        yield op.like(node, given)


@rewrites("Squeeze", opset=13)
def state_squeezed_axes(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Name the axes of size 1 that a Squeeze without axes drops.

    TensorRT has to know every rank while it builds. This is exact if the model declares the rank of the result. If it
    does not, a dynamic size of 1 would no longer be dropped, so that needs `--allow-lossy`.
    """
    if not squeezes_unknown_axes(node):
        return
    x, _ = operands(op, node, 2)
    sizes = dims(x.value) or ()
    ones = [axis for axis, size in enumerate(sizes) if size == 1]
    ones_or_dynamic = [axis for axis, size in enumerate(sizes) if size == 1 or not isinstance(size, int)]
    stated = found.shape if (found := declared(node.outputs[0])) else None
    dropped = None if stated is None else need_rank(x.value) - len(stated)
    if dropped == len(ones_or_dynamic):
        ones = ones_or_dynamic
    elif dropped != len(ones):
        op.lossy("it keeps a dynamic axis whose size is 1; --freeze-shape can settle that size instead")
    op.caveat("inputs for which the result had another rank than now are not served any more")
    yield x.Squeeze(ones).value if ones else x.value


@rewrites("NonZero", opset=13)
def nonzero_at_known_positions(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Work out the NonZero of a constant, and write that of a vector of ones as a Range.

    Before opset 11, PyTorch exported `arange` as the NonZero of a ConstantOfShape. TensorRT has NonZero only as a
    plugin.
    """
    (x,) = operands(op, node, 1)
    source = x.value.producer()
    fill = attribute(source, "value") if source and op_name(source) == "ConstantOfShape" else None
    if (known := constant(x.value)) is not None and known.ndim:
        yield op.const(np.array(np.nonzero(known), np.int64))
    elif fill is not None and fill.numpy().all() and rank(x.value) == 1:
        yield count_to(op, x.size(0)).Unsqueeze([0]).value
