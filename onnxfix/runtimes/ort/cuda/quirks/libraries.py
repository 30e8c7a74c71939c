"""The limits of cuDNN and cuBLAS, which ONNX Runtime passes on, and what it gets wrong in calling them."""

import math

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank
from onnxfix.graph.chains import home
from onnxfix.graph.limits import Limit
from onnxfix.legality.conditions.dynamic_sizes import ordinary_count
from onnxfix.legality.conditions.operands import fixed
from onnxfix.legality.conditions.recurrent import has_only_a_late_bias
from onnxfix.legality.conditions.types import compares_doubles_as_floats
from onnxfix.legality.conditions.windows import skips_the_start
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Basis, Quirk
from onnxfix.runtimes.ort.quirks.windows import on_any_axis
from onnxfix.runtimes.ort.releases import releases

MOST_ROWS = 65535
_CUDA = releases("cuda")


def _is_beyond_cudnn_lrn(node: ir.Node) -> bool:
    """CUDNN_LRN_MAX_N, CUDNN_LRN_MIN_K and CUDNN_LRN_MIN_BETA."""
    return bool(
        attribute(node, "size") > 16 or attribute(node, "bias", 1) < 1e-5 or attribute(node, "beta", 0.75) < 0.01
    )


def _multiplies_too_many_rows(node: ir.Node) -> bool | Avoid:
    """With a single matrix on the right, the batch counts as rows."""
    rows = (dims(node.inputs[0]) or ())[0 if rank(node.inputs[1]) in (1, 2) else -2 : -1]
    is_certain = math.prod(size for size in rows if isinstance(size, int)) > MOST_ROWS
    return is_certain or (ordinary_count(rows) > MOST_ROWS and Avoid("a batch that has more rows in all"))


def _normalizes_any_number_of_rows(node: ir.Node) -> bool:
    """A table or a point cloud has that many; a batch of images or sequences does not."""
    if rank(node.inputs[0]) != 2 or fixed(node, 0, 0) is not None or (graph := home(node)) is None:
        return False
    return any(rank(value) == 2 and value.dtype == node.outputs[0].dtype for value in graph.inputs[:1])


QUIRKS = [
    Quirk(
        "BatchNormalization",
        "cuDNN's BatchNormalization takes a batch of at most 65,535",
        Effect.FAILS,
        _CUDA,
        lambda node: (fixed(node, 0, 0) or 0) > MOST_ROWS,
        "BatchNormalizationForwardInferenceHelper",
        example=Example(13, "(float[70000, 2] x) => (y) { y = BatchNormalization(x, p, p, p, p) }", p=[1.0, 2]),
        basis=Basis.GPU,
    ),
    Quirk(
        "BatchNormalization",
        "cuDNN's BatchNormalization fails if one run has more than 65,535 rows; --inputs of that size lead to a repair",
        Effect.HINT,
        _CUDA,
        _normalizes_any_number_of_rows,
        "BatchNormalizationForwardInferenceHelper",
        example=Example(13, "(float[n, 2] x) => (y) { y = BatchNormalization(x, p, p, p, p) }", n=70000, p=[1.0, 2]),
        basis=Basis.GPU,
    ),
    Quirk(
        "RNN GRU LSTM",
        "cuDNN's recurrent layers take at most 65,535 steps",
        Effect.FAILS,
        releases("cuda", first="1.18"),  # older ones describe the steps one by one
        lambda node: (fixed(node, 0, attribute(node, "layout", 0)) or 0) > MOST_ROWS,
        "cudnnSetRNNDataDescriptor",
        limit=(Limit.STEPS, MOST_ROWS),
        example=Example(
            13,
            "(float[70000, 1, 2] x) => (y) <float[1, 2, 2] w, float[1, 2, 2] r> { y = RNN<hidden_size = 2>(x, w, r) }",
            r=[0.1, -0.2, 0.3],
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "RNN GRU LSTM",
        "CUDA's recurrent layers ignore a bias that arrives at run time, if their weights are constant",
        Effect.WRONG,
        _CUDA,
        has_only_a_late_bias,
        example=Example(
            13,
            """(float[4, 3, 2] x, float[1, 6] b) => (y) <float[1, 3, 2] w, float[1, 3, 3] r> {
            y = RNN<hidden_size = 3>(x, w, r, b) }""",
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "MatMulInteger",
        "cuBLAS multiplies at most 65,535 rows of int8",
        Effect.FAILS,
        _CUDA,
        _multiplies_too_many_rows,
        "cublasGemmEx",
        example=Example(13, "(int8[70000, 4] x) => (y) <int8[4, 3] w> { y = MatMulInteger(x, w) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "LRN",
        "cuDNN's LRN takes no size above 16, bias below 1e-5 or beta below 0.01",
        Effect.FAILS,
        _CUDA,
        _is_beyond_cudnn_lrn,
        "norm_desc_.Set(",
        example=Example(13, "(float[1, 20, 2, 2] x) => (y) { y = LRN<size = 17>(x) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "Conv",
        "cuDNN refuses the negative padding that SAME becomes with a stride beyond the kernel",
        Effect.FAILS,
        _CUDA,
        on_any_axis(skips_the_start),
        "cudnnSetConvolutionNdDescriptor",
        example=Example(
            13,
            """(float[1, 1, 8, 8] x) => (y) <float[1, 1, 1, 1] w> {
            y = Conv<auto_pad = "SAME_UPPER", strides = [4, 4]>(x, w) }""",
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "Conv ConvTranspose",
        "cuDNN convolves along at most three axes",
        Effect.FAILS,
        _CUDA,
        lambda node: (rank(node.inputs[1]) or 0) > 5,
        "Input X must be 3-, 4- or 5-dimensional",
        example=Example(13, "(float[1, 2, 3, 3, 3, 3] x) => (y) <float[2, 2, 2, 2, 2, 2] w> { y = Conv(x, w) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "MaxPool",
        "with indices or dilations, CUDA's MaxPool compares float64 values with a maximum rounded to float32",
        Effect.WRONG,
        releases("cuda", last="1.31"),  # 1.32 is right; no earlier release is known to have the fix
        compares_doubles_as_floats,
        example=Example(
            13,
            "(double[1, 1, 4, 4] x) => (y, at) { y, at = MaxPool<kernel_shape = [2, 2]>(x) }",
            x=1 + np.arange(16, 0, -1) * 1e-10,
        ),
        basis=Basis.GPU,
    ),
]
