"""Which products of uint8 by int8 can overflow the 16-bit sums of the x86 integer kernels."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, constant, consumers, dims, op_name, stored_tensor
from onnxfix.graph.chains import ELIMINATED, reachable, readers
from onnxfix.graph.values import Array
from onnxfix.legality.conditions.operands import is_one_number, operand
from onnxfix.legality.folding import is_known_at_load

_INT8, _UINT8 = ir.DataType.INT8, ir.DataType.UINT8
_LARGEST_SAFE = 64  # 2 * 255 * 64 fits in 16 bits; `reduce_range` keeps weights within it
_MAGNITUDE = "onnxfix.reach"  # the key in a value's meta, so that a weight is read only once
# The position of the operand that may be unsigned, then those of each signed operand and its zero point.
INTEGER_KERNELS = {
    **dict.fromkeys(["MatMulInteger", "com.microsoft::DynamicQuantizeMatMul"], (0, [(1, 3)])),
    **dict.fromkeys(
        ["QLinearMatMul", "QLinearConv", "com.microsoft::QLinearConv", "com.microsoft::QGemm"], (0, [(3, 5)])
    ),
    "com.microsoft::MatMulIntegerToFloat": (0, [(1, 5)]),
    "com.microsoft::QAttention": (0, [(1, 7)]),
    "com.microsoft::DynamicQuantizeLSTM": (0, [(1, 9), (2, 11)]),
    "ConvInteger": (1, [(0, 2)]),  # the filters are its first factor, so int8 filters are safe
}
LAYERS = ("Conv", "Gemm", "MatMul")
# The optimizer moves quantizers across these operators.
_MOVING = ELIMINATED | {"MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}


class Signed(NamedTuple):
    """An int8 operand: the node that reads it, and the positions of the codes and their zero point."""

    reader: ir.Node
    codes: int
    zero_point: int


def saturating_operands(node: ir.Node) -> list[Signed]:
    """The int8 operands to make unsigned, if an integer kernel or a layer that is fused into one can saturate."""
    found = list(_signed_operands_of_layer(node) if node.op_type in LAYERS else _signed_operands_of_kernel(node))
    return found if any(_largest_magnitude(one.reader.inputs[one.codes]) > _LARGEST_SAFE for one in found) else []


def _signed_operands_of_kernel(node: ir.Node) -> Iterator[Signed]:
    other, pairs = INTEGER_KERNELS[op_name(node)]
    if _type(node, other) != _INT8 and not (node.op_type == "QLinearConv" and _is_depthwise(node, 3)):
        yield from (Signed(node, *pair) for pair in pairs if _type(node, pair[0]) == _INT8)


def _signed_operands_of_layer(layer: ir.Node) -> Iterator[Signed]:
    left, right = (_source(operand(layer, position), "DequantizeLinear") for position in (0, 1))
    if not (left and right) or _type(right, 0) != _INT8 or attribute(right, "block_size") or _becomes_unsigned(right):
        return
    # On x86 the optimizer makes int8 activations unsigned, between a QuantizeLinear and a DequantizeLinear.
    is_requantized = _source(left.inputs[0], "QuantizeLinear") or left.outputs[0] is not layer.inputs[0]
    is_unsigned = _type(left, 0) == _UINT8 or (_type(left, 0) == _INT8 and is_requantized)
    if is_unsigned and (layer.op_type != "Conv" or (_is_quantized_again(layer) and not _is_depthwise(layer, 1))):
        yield Signed(right, 0, 2)


def _type(node: ir.Node, position: int) -> ir.DataType | None:
    return value.dtype if (value := operand(node, position)) else None


def _source(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node of this operator whose elements the value has."""
    while value and (node := value.producer()):
        if node.op_type not in _MOVING:
            return node if node.op_type == op_type else None
        value = operand(node, 0)
    return None


def _becomes_unsigned(dequantizer: ir.Node) -> bool:
    """Whether the optimizer is sure to convert this Q/DQ pair to uint8: it is on an activation, with single readers."""
    codes, result = dequantizer.inputs[0], dequantizer.outputs[0]
    quantizer = codes.producer() if codes else None
    if not (codes and quantizer and quantizer.op_type == "QuantizeLinear") or is_known_at_load(codes):
        return False
    zeros = [operand(node, 2) for node in (quantizer, dequantizer)]
    is_plain = all(zero and stored_tensor(zero) and is_one_number(zero) for zero in zeros)
    is_alone = all(len(consumers(value)) == 1 and not value.is_graph_output() for value in (codes, result))
    return is_plain and is_alone and constant(zeros[0]) == constant(zeros[1])


def _is_quantized_again(conv: ir.Node) -> bool:
    after = reachable(conv, readers, lambda node: node.op_type in _MOVING or node.op_type in ("Clip", "Relu"))
    return any(node.op_type == "QuantizeLinear" for node in after)


def _is_depthwise(conv: ir.Node, filters: int) -> bool:
    """The depthwise kernel widens its operands first, and so does not saturate."""
    return (dims(operand(conv, filters)) or ())[:2] == (attribute(conv, "group", 1), 1)


def _largest_magnitude(codes: ir.Value | None) -> float:
    """The largest magnitude that int8 codes can have."""
    while codes and (node := codes.producer()) and (node.op_type in _MOVING or node.op_type == "Cast"):
        codes = operand(node, 0)
    if codes is None:
        return np.inf
    if _MAGNITUDE not in codes.meta:
        known = _quantized(node) if node and node.op_type == "QuantizeLinear" else constant(codes)
        if known is None:
            return np.inf
        codes.meta[_MAGNITUDE] = max(float(known.max(initial=0)), -float(known.min(initial=0)))
    return float(codes.meta[_MAGNITUDE])


def _quantized(quantizer: ir.Node) -> Array | None:
    """The codes of a float weight that is quantized at load, as after quantization-aware training."""
    weight, scale, zero_point = (constant(operand(quantizer, position)) for position in range(3))
    if weight is None or scale is None or zero_point is None or scale.ndim > 1:
        return None
    weight = np.moveaxis(weight, attribute(quantizer, "axis", 1), -1) if scale.size > 1 else weight
    return np.asarray(np.rint(weight / scale) + zero_point)
