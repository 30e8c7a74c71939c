"""Rewrites that insert a copy between two nodes, so that a faulty fusion no longer matches them."""

import itertools
from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, subgraphs
from onnxfix.graph.chains import barrier
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.rewrite import rewrites
from onnxfix.rewrite.pass_forms import ANY_OP


@rewrites("BatchNormalization", only_for=OPTIMIZER_BUG)
def shield_matmul_from_batch_norm(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Put a copy before the BatchNormalization, so that the optimizer does not merge it into the MatMul.

    The fusion writes a Gemm even if an operand is not a matrix, and scales the weight's columns even if a Reshape or
    Transpose has moved the channels to another axis.
    """
    return _with_copies(op, node)


@rewrites("MaxPool", "AveragePool", only_for=OPTIMIZER_BUG)
def shield_pad_from_pooling(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Put a copy between the Pad and the pooling, so that the optimizer does not merge them.

    PadFusion moves a Pad's zeros into the pooling's own padding, which is not zeros: MaxPool ignores it, and
    AveragePool may leave it out of the average. With `ceil_mode` the last window changes too, and padding as wide as
    the kernel keeps the model from loading.
    """
    return _with_copies(op, node)


@rewrites(ANY_OP, only_for=OPTIMIZER_BUG)
def shield_from_fusion(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Put a copy beside the node, so that the optimizer does not fuse it with its neighbour.

    It fires where a release fuses correct nodes into a wrong one, or into a kernel that lacks their type. A fusion
    needs its nodes to be adjacent, so one copy of one tensor is the smallest change that stops it.
    """
    if not subgraphs(node) and node.op_type not in (*shield_matmul_from_batch_norm.ops, *shield_pad_from_pooling.ops):
        yield from _with_copies(op, node)


def _with_copies(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Yield the node with a copy of each computed input in turn, then of all of them, then of its first output."""
    computed = [value for value in dict.fromkeys(node.inputs) if value and value.producer() and _is_tensor(value)]
    for chosen in itertools.chain(([value] for value in computed), [computed] * (len(computed) > 1)):
        yield op.like(node, [barrier(op, value) if value and value in chosen else value for value in node.inputs])
    first, *others = op.like(node)
    if _is_tensor(first):
        yield [barrier(op, first), *others]


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)
