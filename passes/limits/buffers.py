"""Rewrites for nodes that need more buffers, or larger ones, than the target allows."""

import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, need_dim, stored_tensor
from onnxfix.graph.limits import Limit
from onnxfix.graph.terms import Term, operands
from onnxfix.legality.conditions.types import least_bytes
from onnxfix.legality.kinds import ADAPTER_LIMIT
from onnxfix.passes.quantized.scaling import derived
from onnxfix.rewrite import Unsupported, rewrites

_VECTOR_WIDTH = 4  # vectorized shaders read this many elements at once


def _groups(count: int, most_operands: int) -> list[slice]:
    """Divide `count` operands into at most `most_operands` groups. A group may have to be divided again."""
    length = max(most_operands, math.ceil(count / most_operands))
    return [slice(start, start + length) for start in range(0, count, length)]


def _joined(op: Builder, parts: Sequence[ir.Value | None], axis: int) -> ir.Value:
    if len(parts) > (most_operands := op.limit(Limit.OPERANDS)):
        parts = [_joined(op, parts[group], axis) for group in _groups(len(parts), most_operands)]
    return op.Concat(*parts, axis=axis) if len(parts) > 1 else op.Identity(parts[0])


@rewrites("Concat", opset=13, only_for=ADAPTER_LIMIT)
def concat_in_groups(op: Builder, node: ir.Node) -> ir.Value:
    """Join the tensors a few at a time, and then the groups.

    It fires where the target limits a node's inputs. WebGPU guarantees a shader only eight storage buffers, and the
    result takes one.
    """
    return _joined(op, node.inputs, attribute(node, "axis"))


@rewrites("Split", opset=18, only_for=ADAPTER_LIMIT)
def split_in_groups(op: Builder, node: ir.Node) -> Outputs:
    """Split the tensor into a few groups, and then split each group.

    It fires where the target limits a node's outputs. WebGPU guarantees a shader only eight storage buffers, and the
    input takes one.
    """
    x, given = operands(op, node, 2)
    axis, count = attribute(node, "axis", 0), len(node.outputs)
    if given is None:
        part = (x.size(axis) + count - 1) // count
        lengths = [part] * (count - 1) + [x.size(axis) - part * (count - 1)]
    else:
        lengths = [given.element(position) for position in range(count)]

    def parts(whole: ir.Value, sizes: list[int | Term]) -> Sequence[ir.Value]:
        if len(sizes) <= (most_operands := op.limit(Limit.OPERANDS)):
            return op.emit("Split", [whole, sizes], {"axis": axis}, outputs=len(sizes)) if sizes[1:] else [whole]
        groups = [sizes[group] for group in _groups(len(sizes), most_operands)]
        pairs = zip(parts(whole, [sum(group) for group in groups]), groups, strict=True)
        return [value for piece, group in pairs for value in parts(piece, group)]

    return parts(x.value, lengths)


@rewrites("Gather", "MatMul", opset=13, only_for=ADAPTER_LIMIT)
def split_large_weight(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Cut the weight's columns into parts that fit a buffer, and join the results.

    A large vocabulary makes the embedding and the last layer of a language model larger than the 256 MiB that every
    WebGPU adapter allows.
    """
    position = int(node.op_type == "MatMul")
    weight = node.inputs[position]
    if least_bytes(weight) <= (largest := op.limit(Limit.TENSOR_BYTES)):
        return
    tensor = stored_tensor(weight)
    if tensor is None or len(tensor.shape) != 2 or attribute(node, "axis", 0) not in (0, -2):
        raise Unsupported("the large operand is not a stored matrix that is read by its rows")
    rows, columns = need_dim(weight, 0), need_dim(weight, 1)
    # WebGPU guarantees a binding only half the size of the largest buffer.
    count = math.ceil(2 * least_bytes(weight) / largest)
    width = math.ceil(columns / count / _VECTOR_WIDTH) * _VECTOR_WIDTH
    results = []
    for start in range(0, columns, width):
        cut, given = np.s_[:, start : start + width], list(node.inputs)
        shape = [rows, min(width, columns - start)]
        given[position] = derived(op, tensor, tensor.dtype, shape, operator.itemgetter(cut))
        results.append(op.like(node, given)[0])
    yield _joined(op, results, -1)
