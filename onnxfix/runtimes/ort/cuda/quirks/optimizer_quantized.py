"""From 1.21 the optimizer quantizes the float bias of a quantized layer to int32, which CUDA cannot dequantize."""

import numpy as np

from onnxfix.legality.conditions.quantized_bias import bias_to_quantize, feeds_quantizer
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

_LAYERS = "Conv ConvTranspose Gemm Add"
_MESSAGE = "the optimizer gives a quantized layer an int32 bias, which CUDA cannot dequantize"
_ERROR = "CUDA kernel not found in registries for Op type: DequantizeLinear"


QUIRKS = [
    Quirk(
        _LAYERS,
        _MESSAGE,
        Effect.STRANDED,
        releases("cuda", first="1.21"),
        lambda node: bias_to_quantize(node) and feeds_quantizer(node),
        _ERROR,
        example=Example(
            13,
            "(float[2, 4] x) => (y) <int8[4, 3] codes, float[3] bias>"
            " { q = QuantizeLinear(x, scale, zero) a = DequantizeLinear(q, scale, zero)"
            " w = DequantizeLinear(codes, scale, zero) h = Gemm(a, w, bias) y = QuantizeLinear(h, scale, zero) }",
            scale=0.125,
            zero=np.int8(0),
        ),
    ),
    Quirk(  # 1.21 does not look at what follows the layer
        _LAYERS,
        _MESSAGE,
        Effect.STRANDED,
        releases("cuda", first="1.21", last="1.21"),
        lambda node: bias_to_quantize(node) and not feeds_quantizer(node),
        _ERROR,
        example=Example(
            13,
            "(float[2, 4] x) => (y) <int8[4, 3] codes, float[3] bias>"
            " { q = QuantizeLinear(x, scale, zero) a = DequantizeLinear(q, scale, zero)"
            " w = DequantizeLinear(codes, scale, zero) y = Gemm(a, w, bias) }",
            scale=0.125,
            zero=np.int8(0),
        ),
    ),
]
