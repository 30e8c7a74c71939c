"""Equivalent forms of a node that avoid an optimizer bug, and cost less than the copy that `shields` inserts."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, dims, inputs, need_dtype
from onnxfix.graph.folded import is_number, source
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.passes.versions.padding import pads_of_every_axis
from onnxfix.passes.versions.sampling import operands_of_every_axis
from onnxfix.rewrite import rewrites


@rewrites("Pow", only_for=OPTIMIZER_BUG)
def respell_half_precision_square(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Square the normalization's input without a float16 exponent.

    The CPU provider of some releases casts a shared float16 exponent to float32, then fuses the normalization and fails
    on that Cast.
    """
    x, exponent = inputs(node, 2)
    if is_number(exponent, 2) and dims(exponent) in ((), (1,)):
        if op.opset >= 12:  # a float32 exponent keeps the fusion
            yield op.Pow(x, np.float32(2))
        yield op.Mul(x, x)


@rewrites("Mul", only_for=OPTIMIZER_BUG)
def skip_idle_operands(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Connect the Mul to the input of the Identity, or other no-op, before it.

    The optimizer turns `y * (1 / x)` into `y / x`. If it then removes the node that produces `y`, the model does not
    load.
    """
    if (operands := tuple(map(source, node.inputs))) != tuple(node.inputs):
        yield op.like(node, operands)


@rewrites("Pad", "Resize", only_for=OPTIMIZER_BUG)
def list_every_axis(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """List the pads, scales or sizes of every axis, in place of `axes`.

    Where it expects to save a Transpose, the optimizer of every release moves one across a Pad or Resize. It then
    permutes the pads, scales or sizes as if they covered all axes.
    """
    if node.op_type == "Pad" and any(node.inputs[3:]):
        x, _, filler, _ = inputs(node, 4)
        yield op.like(node, [x, pads_of_every_axis(op, node), filler])
    elif "axes" in node.attributes:
        yield op.like(node, operands_of_every_axis(op, node), axes=None)


@rewrites("LayerNormalization", only_for=OPTIMIZER_BUG)
def spell_out_zero_bias(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Give the LayerNormalization a bias of zeros.

    The optimizer of old releases looks for attention after any normalization that has several consumers, and reads the
    normalization's bias without checking that it has one.
    """
    x, scale, bias = inputs(node, 3)
    sizes = [size for size in dims(scale) or () if isinstance(size, int)]
    if bias is None and tuple(sizes) == dims(scale):
        yield op.like(node, [x, scale, op.const(np.zeros(sizes), need_dtype(scale))])
