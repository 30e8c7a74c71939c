"""Rewrites for basic operators, such as Sum, Round and Clip, that a runtime with few kernels lacks."""

import functools
import operator
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, constant, options
from onnxfix.graph.terms import Term, const, count_to, operands
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("Sum", opset=13)
def sum_by_add(op: Builder, node: ir.Node) -> ir.Value:
    """Write Sum as a chain of Adds.

    WebGPU has no Sum, so it would run on the CPU. float16 is summed in float32.
    """
    terms = operands(op, node, len(node.inputs))
    total: Term = functools.reduce(operator.add, [term.widened() for term in terms] if len(terms) > 2 else terms)
    return total.to(terms[0].dtype).value


@rewrites("Or", "Xor", opset=16)
def logic_by_and(op: Builder, node: ir.Node) -> ir.Value:
    """Write Or and Xor with And and Not.

    And and Not are WebGPU's only logical operators.
    """
    a, b = operands(op, node, 2)
    either: Term = (a.Not() & b.Not()).Not()
    return (either if node.op_type == "Or" else either & (a & b).Not()).value


@rewrites("Neg", "Abs", "Relu", opset=14)
def integer_sign_by_sub(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write Neg, Abs and Relu of 32-bit integers with Sub and Max.

    WebGPU has these three only for floats.
    """
    (x,) = operands(op, node, 1)
    if x.dtype == ir.DataType.UINT32:
        yield x.value
    elif x.dtype == ir.DataType.INT32:
        yield (0 - x if node.op_type == "Neg" else x.Max(0 - x if node.op_type == "Abs" else 0)).value


@rewrites("Round", opset=22)
def round_by_floor(op: Builder, node: ir.Node) -> ir.Value:
    """Write Round as a choice between Floor and Ceil, with halves going to the even one.

    WebGPU has no Round, which the rewrite of QuantizeLinear needs too. Every step is exact, so the result is the same
    on any GPU.
    """
    (x,) = operands(op, node, 1)
    wide: Term = x.widened()
    below = wide.Floor()
    half = below * 0.5
    short_of_half = np.nextafter(*np.array([0.5, 0], wide.dtype.numpy()))
    threshold = (half.Floor() < half).Where(wide.like(short_of_half), 0.5)
    return (wide - below > threshold).Where(wide.Ceil(), below).to(x.dtype).value


@rewrites("Clip", opset=13)
def clip_by_extremes(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write Clip as a Max and a Min.

    WebGPU's Clip wants its bounds in the CPU's memory, so bounds that the GPU computes would be read back.
    """
    x, low, high = operands(op, node, 3)
    if any(bound is not None and constant(bound.value) is None for bound in (low, high)):
        op.caveat("a NaN can become a bound")
        raised = x if low is None else x.Max(low.Reshape([]))
        yield (raised if high is None else raised.Min(high.Reshape([]))).value


@rewrites("ConstantOfShape", opset=21)
def fill_by_expand(op: Builder, node: ir.Node) -> ir.Value:
    """Write ConstantOfShape as an Expand of its value.

    WebGPU has no ConstantOfShape, so the CPU would fill the tensor and upload it in every run.
    """
    fill = attribute(node, "value")
    return op.Expand(op.const(np.float32(0) if fill is None else fill.numpy().reshape(())), node.inputs[0])


@rewrites("Size", opset=21)
def size_by_shape(op: Builder, node: ir.Node) -> ir.Value:
    """Write Size as the product of a Shape.

    WebGPU has no Size, so the whole tensor would be read back for the CPU to count it.
    """
    (x,) = operands(op, node, 1)
    return const(op, functools.reduce(operator.mul, x.sizes, 1)).value


@rewrites("EyeLike", opset=22)
def eye_by_comparison(op: Builder, node: ir.Node) -> ir.Value:
    """Write EyeLike as a comparison of row and column.

    WebGPU has no EyeLike, so its input would be read back only for its shape.
    """
    (x,) = operands(op, node, 1)
    given = options(node, dtype=x.dtype, k=0)
    diagonal: Term = count_to(op, x.size(0)).Unsqueeze([1]) + given.k
    return diagonal.Equal(count_to(op, x.size(1))).to(ir.DataType(given.dtype)).value


@rewrites("Dropout", opset=22)
def skip_dropout(op: Builder, node: ir.Node) -> Outputs:
    """Pass the input of a Dropout on, since it is not in training mode.

    WebGPU has no Dropout, and ONNX Runtime removes one only if its mask is unused and other nodes follow it.
    """
    x, _, is_training = operands(op, node, 3)
    if is_training is not None and ((known := constant(is_training.value)) is None or known.any()):
        raise Unsupported("no other operator draws the same random numbers")
    return x.value, op.Expand(np.array(True), x.shape)


@rewrites("SpaceToDepth", opset=13)
def space_to_depth_by_transpose(op: Builder, node: ir.Node) -> ir.Value:
    """Write SpaceToDepth as a Transpose between two Reshapes.

    WebGPU has DepthToSpace but no SpaceToDepth.
    """
    (x,) = operands(op, node, 1)
    block = options(node, blocksize=1).blocksize
    batch, channels, height, width = map(x.size, range(4))
    rows, columns = height // block, width // block
    tiles: Term = x.shaped([batch, channels, rows, block, columns, block]).Transpose(perm=[0, 3, 5, 1, 2, 4])
    return tiles.shaped([batch, channels * block * block, rows, columns]).value
