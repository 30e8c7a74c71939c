"""The WebGPU provider's kernels that are wrong only for values such as NaN, infinities or very large sums.

The documentation lists these quirks, and a check never reports them.
"""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import type_name
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases


def _wrong_only_with(ops: str, message: str, only_with: str, example: Example, types: str = "") -> Quirk:
    def has_type(node: ir.Node) -> bool:
        return not types or type_name(node.inputs[0]) in types.split()

    return Quirk(ops, message, Effect.WRONG, releases("webgpu"), has_type, example=example, only_with=only_with)


QUIRKS = [
    _wrong_only_with(
        "CumSum MatMul ReduceSumSquare",
        "WebGPU adds float16 in float16, so a long sum loses its small terms",
        "thousands of terms of one sign",
        Example(14, "(float16[4096] x) => (y) { y = CumSum(x, a) }", x=1, a=0, y=np.arange(1, 4097)),
        "float16",
    ),
    _wrong_only_with(
        "com.microsoft::SkipLayerNormalization",
        "WebGPU's SkipLayerNormalization adds its inputs in float16",
        "sums beyond 65,504",
        Example(
            13,
            "(float16[1, 1, 4] x) => (y) { y = com.microsoft.SkipLayerNormalization(x, x, g) }",
            x=[4e4, 6e4],
            g=np.ones(4, np.float16),
            y=[-1, 1],
        ),
        "float16",
    ),
    _wrong_only_with(
        "InstanceNormalization LayerNormalization",
        "WebGPU takes the variance as the mean square less the squared mean",
        "a mean a thousand times the deviation",
        Example(17, "(float[2, 3] x) => (y) <float[3] g> { y = LayerNormalization(x, g) }", x=[1e3, 1001, 999.5]),
    ),
    _wrong_only_with(
        "Pow",
        "WebGPU's Pow of integers goes through float32",
        "results beyond 2^24",
        Example(13, "(int32[1] x) => (y) { y = Pow(x, e) }", x=1001, e=np.int32(3)),
        "int32 uint32",
    ),
    _wrong_only_with(
        "Pow",
        "WebGPU's Pow gives 0 for a negative power of 0",
        "a base of 0",
        Example(13, "(float[2] x) => (y) { y = Pow(x, e) }", x=[0, 2], e=-2.0),
    ),
    _wrong_only_with(
        "TopK",
        "WebGPU's TopK gives the index -1 for an infinity",
        "-inf among the k largest, or inf among the k smallest",
        Example(13, "(float[3] x) => (y, i) { y, i = TopK(x, k) }", x=[-np.inf, 1, -np.inf], k=[3]),
    ),
    _wrong_only_with(
        "MaxPool",
        "WebGPU's MaxPool gives a finite number in place of -inf",
        "a window of -inf",
        Example(13, "(float[1, 1, 2, 2] x) => (y) { y = MaxPool<kernel_shape = [2, 2]>(x) }", x=-np.inf, y=-np.inf),
    ),
    _wrong_only_with(
        "Clip Relu",
        "WebGPU's Clip and Relu give a bound for NaN",
        "NaN",
        Example(13, "(float[2] x) => (y) { y = Relu(x) }", x=[np.nan, 1]),
    ),
    _wrong_only_with(
        "Gemm MatMul",
        "WebGPU's float16 products overflow on the way to a result that would fit",
        "partial sums beyond 65,504",
        Example(
            13,
            "(float16[40, 256] x) => (y) <float16[256, 32] w> { y = MatMul(x, w) }",
            x=[8192] * 128 + [-8192] * 128,
            w=1,
            y=0,
        ),
        "float16",
    ),
]
