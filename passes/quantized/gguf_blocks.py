"""Decodes DequantizePacked, whose input holds blocks in one of GGUF's quantization formats."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, inputs, options
from onnxfix.graph.values import Array
from onnxfix.rewrite import Unsupported, rewrites

_BYTE = np.arange(256)
_BLOCK = 32  # elements
_NIBBLE = np.arange(16)
_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_FP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])  # twice their value


class _Layout(NamedTuple):
    """The bytes of one block: the scale, then the optional fields at the given byte offsets, then the codes."""

    size: int  # bytes
    levels: Array | None  # what each 4-bit code stands for; None for 8-bit codes
    minimum_at: int | None = None
    fifth_bits_at: int | None = None
    scale_is_exponent: bool = False


_LAYOUTS = {
    "gguf:q4_0": _Layout(18, _NIBBLE - 8),
    "gguf:q4_1": _Layout(20, _NIBBLE, minimum_at=2),
    "gguf:q5_0": _Layout(22, _NIBBLE - 16, fifth_bits_at=2),
    "gguf:q5_1": _Layout(24, _NIBBLE, minimum_at=2, fifth_bits_at=4),
    "gguf:q8_0": _Layout(34, None),
    "gguf:q8_1": _Layout(36, None),
    "gguf:iq4_nl": _Layout(18, _IQ4_LEVELS),
    "gguf:mxfp4": _Layout(17, _FP4_LEVELS, scale_is_exponent=True),
}


@rewrites("DequantizePacked", opset=29)
def decode_packed_blocks(op: Builder, node: ir.Node) -> ir.Value:
    """Decode the blocks by looking each byte up in a table.

    This covers the formats with 32 elements a block. The file keeps the packed bytes; ONNX Runtime expands a stored
    weight when it loads the model.
    """
    (payload,) = inputs(node, 1)
    given = options(node, format="", shape=[], output_dtype=ir.DataType.FLOAT)
    dtype = ir.DataType(given.output_dtype)
    if math.prod(given.shape) == 0:
        return op.const(np.zeros(given.shape), dtype)
    if (layout := _LAYOUTS.get(given.format)) is None:
        raise Unsupported(f"onnxfix cannot decode the format {given.format}")
    blocks = op.Cast(op.Reshape(payload, [-1, layout.size]), to=ir.DataType.INT32)

    def look_up(table: Array, start: int, count: int = 1) -> ir.Value:
        return op.Gather(table.astype(np.float32), op.Slice(blocks, [start], [start + count], op.const([1])))

    def float16_at(start: int) -> ir.Value:
        # The high byte holds the sign and the exponent, so the value is linear in the low byte.
        first, second = ((_BYTE << 8 | low).astype(np.uint16).view(np.float16).astype(np.float32) for low in (0, 1))
        step = np.subtract(second, first, out=np.zeros_like(first), where=np.isfinite(first))
        return op.Add(look_up(first, start + 1), op.Mul(look_up(step, start + 1), look_up(_BYTE, start)))

    if layout.levels is None:
        codes = look_up(_BYTE.astype(np.int8), layout.size - _BLOCK, _BLOCK)
    else:
        halves = layout.levels[_BYTE % 16], layout.levels[_BYTE // 16]
        codes = op.Concat(*(look_up(half, layout.size - 16, 16) for half in halves), axis=1)
    if layout.fifth_bits_at is not None:
        sixteens = 16 * (_BYTE[:, None] >> np.arange(8) & 1)
        codes = op.Add(codes, op.Reshape(look_up(sixteens, layout.fifth_bits_at, 4), [-1, _BLOCK]))
    y = op.Mul(codes, look_up(2.0 ** (_BYTE - 128), 0) if layout.scale_is_exponent else float16_at(0))
    if layout.minimum_at is not None:
        y = op.Add(y, float16_at(layout.minimum_at))
    return op.cast(op.Reshape(y, given.shape), dtype)
