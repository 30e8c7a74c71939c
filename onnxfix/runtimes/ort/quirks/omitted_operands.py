"""Quirks that several providers have with an optional last input or output that is given as an empty name.

ONNX Runtime often goes by the length of the node's list, and so uses an operand that is not there.
"""

import numpy as np

from onnxfix.legality.conditions.axes import REDUCTIONS
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.releases import ORT, releases


def fails_on_trailing_empty_input(ops: str, on: frozenset[Release], example: Example) -> Quirk:
    message = "a trailing empty input is refused, or crashes the process"
    return Quirk(ops, message, Effect.FAILS, on, lambda node: node.inputs and node.inputs[-1] is None, example=example)


QUIRKS = [
    fails_on_trailing_empty_input(
        "Concat DFT LayerNormalization Max MaxUnpool Mean Min Sum",
        ORT,
        Example(17, '(float[2, 4] x) => (y) <float[4] scale> { y = LayerNormalization(x, scale, "") }'),
    ),
    fails_on_trailing_empty_input(
        "com.microsoft::QLinearAdd com.microsoft::QLinearMul",
        ORT,
        Example(
            13,
            '(uint8[4] x) => (y) <uint8 zero> { y = com.microsoft.QLinearAdd(x, one, zero, x, one, zero, one, "") }',
            one=1.0,
        ),
    ),
    fails_on_trailing_empty_input(
        "DequantizeLinear",
        releases(last="1.16"),
        Example(
            13,
            '(float[4] x) => (y) <int8 zero> { q = QuantizeLinear(x, scale, zero) h = DequantizeLinear(q, scale, "")'
            " y = Abs(h) }",
            scale=0.5,
        ),
    ),
    fails_on_trailing_empty_input(
        "Squeeze",
        releases("cpu") | releases("cuda", last="1.30"),
        Example(13, '(float[1, 4] x) => (float[4] y) { y = Squeeze(x, "") }'),
    ),
    fails_on_trailing_empty_input(
        " ".join(REDUCTIONS),
        releases("cpu", last="1.16") | releases("cuda", last="1.19"),
        Example(13, '(float[2, 4] x) => (y) { y = ReduceSum(x, "") }'),
    ),
    Quirk(
        "BatchNormalization",
        "BatchNormalization takes trailing empty outputs for a request to train",
        Effect.FAILS,
        ORT,
        lambda node: len(node.outputs) > 1 and all(value.name == "" for value in node.outputs[1:]),
        example=Example(
            15, '(float[2, 3, 4] x) => (y) <float[3] w> { y, "", "" = BatchNormalization(x, w, w, w, w) }', w=1
        ),
    ),
    Quirk(
        "com.microsoft::GroupQueryAttention",
        "GroupQueryAttention takes a trailing empty output for a request for its scores",
        Effect.FAILS,
        releases("cpu", first="1.23", last="1.30") | releases("cuda", first="1.23"),
        lambda node: len(node.outputs) > 3 and node.outputs[-1].name == "",
        "buffer was provided but qk_output attribute was not configured",
        example=Example(
            13,
            '(float16[1, 1, 32] q, float16[1, 1, 16] k, float16[1, 1, 4, 16] past) => (y) { y, keys, values, "" ='
            " com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(q, k, k, past, past, last, total) }",
            last=np.array([3], np.int32),
            total=np.int32(4),
        ),
    ),
]
