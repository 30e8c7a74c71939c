"""Conditions on the scales, zero points and blocks of quantized nodes."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dim, dims, rank, type_name
from onnxfix.graph.folded import folded_constant
from onnxfix.legality.conditions.operands import has_input, operand


def is_vector(value: ir.Value | None) -> bool:
    """Whether a scale or zero point has, or may have, more than one element."""
    return any(size != 1 for size in dims(value) or ())


def may_differ(zero_point: ir.Value | None) -> bool:
    """Whether the channels can have different zero points."""
    return is_vector(zero_point) and ((known := folded_constant(zero_point)) is None or len(set(known.flat)) > 1)


def loses_zero_points(node: ir.Node) -> bool:
    """Whether a MatMulNBits has g_idx and packed zero points other than 8, which is what the CPU's kernel assumes."""
    if not has_input(node, 4) or type_name(operand(node, 3)) != "uint8":
        return False
    packed, rows = folded_constant(node.inputs[3]), attribute(node, "N", 0)
    if packed is None or rows < 1 or packed.size % rows:
        return True
    blocks = -(-attribute(node, "K", 0) // (attribute(node, "block_size") or 1))
    zeros = np.stack([packed & 15, packed >> 4], axis=-1).reshape(rows, -1)
    return bool((zeros[:, :blocks] != 8).any())


def implies_zero_points(gather: ir.Node) -> bool:
    return type_name(gather.inputs[0]) == "uint8" and not has_input(gather, 3)


def has_partial_block(node: ir.Node) -> bool:
    """Whether the last block is incomplete. TensorRT refuses such a node, or assumes smaller blocks."""
    block_size = attribute(node, "block_size")
    axis, count = attribute(node, "axis", 1), rank(node.inputs[0]) or 0
    size = dim(node.inputs[0], axis) if block_size and -count <= axis < count else None
    return isinstance(size, int) and size % block_size != 0
