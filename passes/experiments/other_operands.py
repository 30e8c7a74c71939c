"""Rewrites that give the same operator a positive axis, fewer operands, or operands of another shape or type."""

import functools
from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dims, need_dtype, need_rank
from onnxfix.graph.terms import Term, check_axis, operands
from onnxfix.legality.conditions.axes import BROADCASTING
from onnxfix.legality.kinds import OBSERVED, UNSUPPORTED
from onnxfix.passes.precision.casts import STAYS
from onnxfix.rewrite import rewrites

# The `axis` attribute of these operators refers to their first input.
_ALONG_AN_AXIS = """Compress Concat DequantizeLinear Gather GatherElements Hardmax LayerNormalization LogSoftmax
    LpNormalization QuantizeLinear RMSNormalization ScatterElements Softmax Split TopK""".split()


@rewrites(*_ALONG_AN_AXIS, only_for=OBSERVED)
def use_positive_axis(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Count the axis from the front.

    ONNX added negative axes late, and not every code path of a kernel converts them.
    """
    if (axis := attribute(node, "axis", 0)) < 0:
        yield op.like(node, axis=check_axis(axis, need_rank(node.inputs[0])))


@rewrites("Concat", "Max", "Min", "Sum", only_for=OBSERVED)
def join_in_pairs(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Take the operands two at a time.

    Kernels have separate code for more than two, and some have a limit on their number.
    """
    values = list(filter(None, node.inputs))
    if len(values) > 2:
        while len(values) > 1:
            pairs = (values[at : at + 2] for at in range(0, len(values), 2))
            values = [op.like(node, pair)[0] if len(pair) > 1 else pair[0] for pair in pairs]
        yield values[0]


@rewrites(*BROADCASTING, only_for=OBSERVED)
def broadcast_beforehand(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Expand the operands to the size of the result.

    Kernels have separate code for each pattern of broadcasting, and the code for equal shapes is the simplest.
    """
    terms: list[Term] = operands(op, node, len(node.inputs))
    if len({dims(term.value) for term in terms}) > 1 and not attribute(node, "broadcast"):
        full = functools.reduce(lambda grown, other: grown.Expand(other.shape), terms)
        yield op.like(node, [full, *(term.Expand(full.shape) for term in terms[1:])])


@rewrites("MatMul", opset=13, only_for=OBSERVED)
def stack_weight_matrix(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Give the matrix of weights a leading axis of size 1.

    Runtimes run a product with a plain matrix as a fully connected layer, and merge the Reshapes around that. On
    Qualcomm's NPU, the graph can then fail to compile.
    """
    x, weights = operands(op, node, 2)
    if weights.rank == 2 and x.rank > 2:
        yield x.MatMul(weights.Unsqueeze([0])).value


@rewrites("Cast", opset=13, only_for=UNSUPPORTED)
def cast_by_way_of_int32(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Cast a small integer to int32 first, and then to a float.

    Qualcomm's NPU gives wrong numbers for a Cast from uint8, such as an image, straight to float32.
    """
    (x,), result = operands(op, node, 1), need_dtype(node.outputs[0])
    if x.dtype.is_integer() and x.dtype.bitwidth in (8, 16) and result.is_floating_point():
        wide = op.Cast(x.value, to=ir.DataType.INT32)
        first = wide.producer()
        assert first
        first.meta[STAYS] = True
        yield op.Cast(wide, to=result)
