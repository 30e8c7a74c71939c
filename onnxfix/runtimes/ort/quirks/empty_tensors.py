"""Kernels that go wrong on a tensor whose fixed shape has a 0 in it."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, type_name, wants
from onnxfix.legality.conditions.empty import is_empty
from onnxfix.legality.conditions.operands import fixed
from onnxfix.legality.example import Example
from onnxfix.legality.folding import is_known_at_load
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.releases import ORT, releases

_CUDA = releases("cuda")
_NO_THREADS = "invalid configuration argument"
_IMAGES = "(float[0, 2, 4, 4] x) => (y)"


def _broadcasts_empty_batch(matmul: ir.Node) -> bool:
    if rank(matmul.inputs[1]) == 1:  # against a vector, the rows count as a batch too
        return 0 in (dims(matmul.inputs[0]) or ())[:-1]
    left, right = ((dims(value) or ())[:-2] for value in matmul.inputs)
    return 0 in (*left, *right) and left != right and rank(matmul.inputs[1]) != 2


def _has_one_empty_constant(node: ir.Node) -> bool:
    return any(map(is_empty, node.inputs)) and [is_empty(x) for x in node.inputs if is_known_at_load(x)] == [True]


def _refused(
    ops: str,
    on: frozenset[Release],
    example: Example,
    error: str = "",
    also: Callable[[ir.Node], object] = lambda node: True,
    basis: Basis = Basis.MEASURED,
) -> Quirk:
    """A kernel that fails, or crashes the process, if its first input is empty."""
    *others, last = ops.split()
    subject = f"{', '.join(others)} and {last} take" if others else f"{last} takes"
    return Quirk(
        ops,
        f"{subject} no empty tensor",
        Effect.FAILS,
        on,
        lambda node: is_empty(node.inputs[0]) and also(node),
        error,
        example=example,
        basis=basis,
    )


QUIRKS = [
    _refused("EyeLike ReverseSequence Shrink Trilu", _CUDA, Example(13, f"{_IMAGES} {{ y = Shrink(x) }}"), _NO_THREADS),
    _refused(
        "Max Min Sum",
        _CUDA,
        Example(13, f"{_IMAGES} {{ y = Sum(x, x, x) }}"),
        _NO_THREADS,
        lambda node: len(node.inputs) > 2,
    ),
    _refused(
        "MaxPool",
        _CUDA,
        Example(13, "(float[0, 2, 4, 4] x) => (y, at) { y, at = MaxPool<kernel_shape = [2, 2]>(x) }"),
        also=lambda node: wants(node, 1),
    ),
    _refused(
        "BatchNormalization LRN",
        _CUDA,
        Example(13, f"{_IMAGES} {{ y = LRN<size = 3>(x) }}"),
        "cudnnSetTensorNdDescriptor",
        basis=Basis.GPU,
    ),
    _refused(
        "Compress",
        _CUDA,
        Example(13, f"{_IMAGES} {{ y = Compress<axis = 1>(x, keep) }}", keep=[False, True]),
        basis=Basis.GPU,
    ),
    _refused(
        "InstanceNormalization",
        releases("cuda", last="1.28"),
        Example(13, f"{_IMAGES} <float[2] p> {{ y = InstanceNormalization(x, p, p) }}"),
    ),
    _refused(
        "InstanceNormalization",
        releases("cpu"),
        Example(13, "(float[2, 2, 0] x) => (y) <float[2] p> { a = Abs(x) y = InstanceNormalization(a, p, p) }"),
        also=lambda node: 0 in (dims(node.inputs[0]) or ())[2:],
    ),
    _refused(
        "LpNormalization",
        releases("cpu", last="1.29"),
        Example(13, "(float[2, 0] x) => (y) { y = LpNormalization(x) }"),
        also=lambda node: fixed(node, 0, attribute(node, "axis", -1)) == 0,
    ),
    Quirk(
        "Pad",
        "Pad cannot wrap an empty tensor",
        Effect.FAILS,
        ORT,
        lambda node: is_empty(node.inputs[0]) and attribute(node, "mode") == "wrap",
        "Unexpected mode of 3",
        example=Example(19, f'{_IMAGES} {{ y = Pad<mode = "wrap">(x, pads) }}', pads=[0, 0, 1, 1] * 2),
    ),
    Quirk(
        "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool",
        "a pooling takes no empty axis but the batch",
        Effect.FAILS,
        ORT,
        lambda node: is_empty(node.inputs[0]) and fixed(node, 0, 0) != 0,
        "Only N can be zero",
        example=Example(13, "(float[2, 0, 4] x) => (y) { y = MaxPool<kernel_shape = [2]>(x) }", y=np.empty((2, 0, 3))),
    ),
    Quirk(
        "Compress",
        "Compress takes no empty condition",
        Effect.FAILS,
        _CUDA,
        lambda node: is_empty(node.inputs[1]),
        example=Example(13, "(float[2, 3] x) => (y) <bool[0] keep> { y = Compress<axis = 1>(x, keep) }"),
    ),
    Quirk(
        "Add Div Mul Sub",
        "the optimizer takes an empty constant for a neutral operand",
        Effect.FAILS,
        releases(last="1.26"),
        _has_one_empty_constant,
        "Should be unreachable if CanRemoveNodeAndMergeEdges",
        example=Example(13, "(float[2, 0] x) => (y) <float[2, 0] w> { y = Add(x, w) }"),
    ),
    _refused(
        "TopK",
        releases("cuda", last="1.17") | releases("cpu", last="1.30"),
        Example(13, "(float[0, 4] x) => (y, at) { y, at = TopK(x, k) }", k=[1]),
    ),
    _refused(
        "Attention",
        releases(first="1.23"),
        Example(23, f"{_IMAGES} {{ y = Attention(x, x, x) }}"),
        "must be greater than 0",
    ),
    _refused(
        "OneHot",
        releases(last="1.26"),
        Example(11, "(int64[0, 2] x) => (y) { y = OneHot(x, depth, values) }", depth=3, values=[0.0, 1.0]),
    ),
    _refused(
        "LogSoftmax Softmax",
        releases("cpu", last="1.20"),
        Example(13, "(float16[0, 2] x) => (y) { y = LogSoftmax<axis = 0>(x) }"),
        also=lambda node: type_name(node.inputs[0]) == "float16" and fixed(node, 0, attribute(node, "axis", -1)) == 0,
    ),
    _refused(
        "LayerNormalization",
        releases(first="1.21"),
        Example(17, "(float[2, 0] x, float[0] scale) => (y) { y = LayerNormalization(x, scale) }", y=[[], []]),
        "Size of X.shape[axis:] must be",
        lambda node: 0 in (dims(node.inputs[0]) or ())[attribute(node, "axis", -1) :],
    ),
    _refused(
        "RNN GRU LSTM",
        _CUDA | releases("cpu", last="1.25"),
        Example(
            13,
            '(float[0, 1, 2] x) => (y) <float[1, 2, 2] w> { "", y = RNN<hidden_size = 2>(x, w, w) }',
            y=[[[0, 0]]],
        ),
        "cudnnSetRNNDataDescriptor",
        basis=Basis.GPU,
    ),
    Quirk(
        "LSTM",
        "LSTM leaves its last cell state unwritten after no steps",
        Effect.WRONG,
        releases("cpu", first="1.26"),
        lambda node: is_empty(node.inputs[0]) and wants(node, 2),
        example=Example(
            13,
            # The state gets the memory that `used` has had.
            """(float[0, 1, 2] x, float[1, 1, 2] z) => (y) <float[1, 8, 2] weights> {
            used = Exp(z) w = Mul(weights, used) "", "", state = LSTM<hidden_size = 2>(x, w, w) y = Abs(state) }""",
            y=[[[0, 0]]],
        ),
    ),
    Quirk(
        "Conv",
        "cuDNN takes no Conv without filters",
        Effect.FAILS,
        releases("cuda", last="1.19"),  # from 1.20 on, an empty result is returned before cuDNN is asked
        lambda node: is_empty(node.inputs[1]),
        "cudnnSetFilterNdDescriptor",
        example=Example(13, "(float[1, 2, 4, 4] x, float[0, 2, 1, 1] w) => (y) { y = Conv(x, w) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "Einsum",
        "Einsum can crash the process on an empty tensor",
        Effect.FAILS,
        releases("cpu"),
        lambda node: any(map(is_empty, node.inputs)),
        example=Example(13, f'{_IMAGES} {{ y = Einsum<equation = "abij,abkj->abik">(x, x) }}'),
    ),
    Quirk(
        "MatMul",
        "MatMul cannot broadcast over an empty batch",
        Effect.FAILS,
        releases(last="1.31"),
        _broadcasts_empty_batch,
        "operand cannot broadcast on dim",
        example=Example(13, f"{_IMAGES} <float[1, 2, 4, 3] w> {{ y = MatMul(x, w) }}"),
    ),
    Quirk(
        "MatMul",
        "cuBLAS refuses a MatMul whose inner axis is empty",
        Effect.FAILS,
        releases("cuda", last="1.19"),  # from 1.20 on, a kernel of its own fills in zeros
        lambda node: fixed(node, 0, -1) == 0,
        "CUBLAS_STATUS_INVALID_VALUE",
        example=Example(13, "(float[2, 0] x, float[0, 3] w) => (y) { y = MatMul(x, w) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "ReduceSum",
        "ReduceSum of an empty tensor ignores noop_with_empty_axes",
        Effect.WRONG,
        releases("cpu", first="1.17", last="1.29"),
        lambda node: is_empty(node.inputs[0]) and attribute(node, "noop_with_empty_axes") and fixed(node, 1, 0) == 0,
        example=Example(13, f"{_IMAGES} <int64[0] axes> {{ y = ReduceSum<noop_with_empty_axes = 1>(x, axes) }}"),
    ),
    Quirk(
        "Split",
        "Split takes no num_outputs beyond the size of its axis",
        Effect.FAILS,
        releases(last="1.31"),
        lambda node: fixed(node, 0, attribute(node, "axis", 0)) in range(attribute(node, "num_outputs", 0)),
        "Invalid num_outputs value of",
        example=Example(18, "(float[1, 3] x) => (y, rest) { y, rest = Split<num_outputs = 2>(x) }"),
    ),
]
