"""TensorRT's quirks in QuantizeLinear and DequantizeLinear. Its quantization is signed and symmetric."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import dims, rank, type_name
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.conditions.quantized import has_partial_block
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import QUANTIZED_FORM
from onnxfix.runtimes.tensorrt.quirks import refused, stored_weight

_PAIR = "(float[2, 4] x) => (y) { codes = QuantizeLinear(x, scale, zero) y = DequantizeLinear(codes, scale, zero) }"


def _code_type(node: ir.Node) -> str | None:
    return type_name(node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0])


def _is_asymmetric(node: ir.Node) -> bool:
    """A uint8 zero point of 0 gets past the parser, which then quantizes to int8 and so loses the upper half."""
    if _code_type(node) in ("uint8", "uint4", "int32"):
        return True
    if (zero_point := operand(node, 2)) is None:
        return False
    stored = stored_weight(zero_point)
    return stored is None or bool(stored.numpy().astype(np.float32).any())


def _has_nonpositive_scale(node: ir.Node) -> bool:
    stored = stored_weight(node.inputs[1])
    return stored is not None and _code_type(node) != "int4" and not (stored.numpy().astype(np.float32) > 0).all()


def _has_odd_count_of_4_bit_codes(node: ir.Node) -> bool:
    sizes = dims(node.inputs[0]) or ()
    return _code_type(node) in ("int4", "float4e2m1") and all(isinstance(size, int) and size % 2 for size in sizes)


QUIRKS = [
    refused(
        "QuantizeLinear DequantizeLinear",
        "quantizes only in whole blocks",
        has_partial_block,
        Example(
            21,
            "(int8[2, 5] x) => (y) { y = DequantizeLinear<block_size = 4>(x, scale) }",
            scale=[[0.1, 0.2], [0.3, 0.4]],
        ),
        kind=QUANTIZED_FORM,
        is_regional=True,
    ),
    refused(
        "QuantizeLinear DequantizeLinear",
        "takes 4-bit codes only in pairs",
        lambda node: dims(node.inputs[0]) and _has_odd_count_of_4_bit_codes(node),
        Example(21, "(float[3] x) => (y) <int4[3] w> { k = DequantizeLinear(w, scale) y = Add(x, k) }", scale=0.1),
        kind=QUANTIZED_FORM,
        is_regional=True,
    ),
    refused(
        "QuantizeLinear DequantizeLinear",
        "takes only int8, int4 and float codes, with a stored zero point of 0",
        _is_asymmetric,
        Example(13, _PAIR, scale=0.1, zero=np.uint8(128)),
        kind=QUANTIZED_FORM,
        is_regional=True,
    ),
    refused(
        "QuantizeLinear DequantizeLinear",
        "takes only positive scales for 8-bit codes",
        _has_nonpositive_scale,
        Example(13, _PAIR, scale=-0.1, zero=np.int8(0)),
        kind=QUANTIZED_FORM,
        is_regional=True,
    ),
    refused(
        "QuantizeLinear DequantizeLinear",
        "makes a vector of a quantized scalar, and refuses a stored one",
        lambda node: rank(node.inputs[0]) == 0,
        Example(13, "(float[2] x) => (y) { k = DequantizeLinear(c, scale) y = Add(x, k) }", c=np.int8(3), scale=0.1),
        kind=QUANTIZED_FORM,
        is_regional=True,
    ),
]
