"""Rewrites that give an operand or attribute the form that a fusion expects, so that the fusion still applies."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dims, inputs, need_dim, need_dtype, need_rank, rank
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.passes.quantized.scaling import reshaped
from onnxfix.rewrite import rewrites


@rewrites("Conv", only_for=OPTIMIZER_BUG)
def add_zero_bias(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Give the Conv a bias of zeros.

    Old CUDA releases fuse a Conv, an Add and a Relu by appending the Add's other operand to the Conv's inputs. If the
    Conv has no bias, that operand is taken for the bias, and the first run fails.
    """
    x, w, bias = inputs(node, 3)
    if bias is None:
        yield op.like(node, [x, w, op.const(np.zeros(need_dim(w, 0, "weight")), need_dtype(w))])


@rewrites("DequantizeLinear", only_for=OPTIMIZER_BUG)
def add_zero_point(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Give DequantizeLinear a zero point of 0.

    The optimizer repeats a quantization after a Reshape, Transpose, Slice or MaxPool, and takes its type from the zero
    point; without one, signed values become uint8. The fused QGemm needs a zero point for each scale.
    """
    codes, scale, zero_point = inputs(node, 3)
    if zero_point is None:
        shape = [need_dim(scale, axis, "scale") for axis in range(need_rank(scale, "scale"))]
        yield op.like(node, [codes, scale, op.const(np.zeros(shape, np.int8), need_dtype(codes))])


@rewrites("LayerNormalization", only_for=OPTIMIZER_BUG)
def flatten_norm_weights(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Drop the leading axes of size 1 from the normalization's scale and bias.

    The optimizer fuses the normalization and the Add before it into SkipLayerNormalization, which takes only vectors as
    its scale and bias.
    """
    x, *weights = filter(None, node.inputs)
    is_by_rows = attribute(node, "axis", -1) in (-1, (rank(x) or 0) - 1)
    if is_by_rows and all(set((dims(weight) or (None, None))[:-1]) <= {1} for weight in weights):
        yield op.like(node, [x, *(reshaped(op, weight, [need_dim(weight, -1, "weight")]) for weight in weights)])


@rewrites("AveragePool", only_for=OPTIMIZER_BUG)
def drop_unit_dilations(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Leave out the AveragePool's dilations, which are all 1.

    The optimizer fuses an AveragePool between DequantizeLinear and QuantizeLinear into a kernel that has no such
    attribute.
    """
    if set(attribute(node, "dilations", [])) == {1}:
        yield op.like(node, dilations=None)
