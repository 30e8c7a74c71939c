"""The CUDA provider's quirks in reductions."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, op_name, rank, type_name
from onnxfix.legality.conditions.dynamic_sizes import LONG, length, may_be_one, ordinary_count
from onnxfix.legality.conditions.operands import reduced_axes
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk, is_model_input
from onnxfix.runtimes.ort.cuda.quirks import NO_KERNEL_FITS
from onnxfix.runtimes.ort.quirks.optimizer_normalization import is_in_layer_norm, is_in_rms_norm
from onnxfix.runtimes.ort.quirks.reductions import reduces_no_axis
from onnxfix.runtimes.ort.releases import releases

_LARGEST_FLOAT16 = 65504
_BRIGHTEST_PIXEL, _LARGE_ACTIVATION = 255, 16
_NEVER_NEGATIVE = ("Abs", "Exp", "Relu", "Sigmoid", "Softmax")


def _may_keep_a_sign(norm: ir.Node) -> bool:
    axes, source = reduced_axes(norm), norm.inputs[0].producer() if norm.inputs[0] else None
    if axes is None or reduces_no_axis(norm) or (source is not None and op_name(source) in _NEVER_NEGATIVE):
        return False
    return all(may_be_one(length(norm.inputs[0], axis)) for axis in axes)


def _float16_terms(node: ir.Node) -> int:
    """How many float16 values are summed into each result, with dynamic sizes at an ordinary value."""
    if type_name(node.inputs[0]) != "float16":
        return 0
    axes = reduced_axes(node)
    return LONG if axes is None else ordinary_count(length(node.inputs[0], axis) for axis in axes)


def _is_matrix_reduction(node: ir.Node) -> bool:
    """Whether the reduced axes can be the first or the last ones. Other means go to cuDNN, which divides in float32."""
    axes, sizes = reduced_axes(node) or [], enumerate(dims(node.inputs[0]) or ())
    is_reduced = [axis in axes for axis, size in sizes if (size != 1 if axis in axes else not may_be_one(size))]
    return is_reduced in (sorted(is_reduced), sorted(is_reduced, reverse=True))


def _mean_overflows(node: ir.Node) -> bool:
    """Whether a sum of ordinary values overflows. A normalization is safe, since its fused kernel adds in float32."""
    largest = _BRIGHTEST_PIXEL if is_model_input(node.inputs[0]) else _LARGE_ACTIVATION
    if _float16_terms(node) * largest <= _LARGEST_FLOAT16 or not _is_matrix_reduction(node):
        return False
    is_by_rows = reduced_axes(node) in (None, [(rank(node.inputs[0]) or 0) - 1])
    return not (is_by_rows and (is_in_layer_norm(node) or is_in_rms_norm(node)))


QUIRKS = [
    Quirk(
        "ReduceL1 ReduceL2",
        "CUDA's norm of a single element keeps its sign",
        Effect.WRONG,
        releases("cuda", last="1.26"),
        _may_keep_a_sign,
        example=Example(13, "(float[2, 1] x) => (y) { y = ReduceL1<axes = [1]>(x) }", x=[-2, 3]),
        basis=Basis.GPU,
    ),
    Quirk(
        "ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare",
        "with noop_with_empty_axes, CUDA's reductions skip the square, magnitude or logarithm too",
        Effect.WRONG,
        releases("cuda", first="1.24"),
        reduces_no_axis,
        example=Example(18, "(float[2, 3] x) => (y) { y = ReduceSumSquare<noop_with_empty_axes = 1>(x) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "ReduceMean",
        "CUDA's ReduceMean keeps the sum and the count in float16, which ends at 65,504",
        Effect.WRONG,
        releases("cuda"),
        _mean_overflows,
        example=Example(13, "(float16[2, 4000] x) => (y) { y = ReduceMean<axes = [1]>(x) }", x=[100]),
        basis=Basis.GPU,
    ),
    Quirk(
        "ReduceLogSumExp",
        "CUDA's ReduceLogSumExp keeps its sum in float16, which ends at 65,504",
        Effect.WRONG,
        releases("cuda"),
        lambda node: _float16_terms(node) > _LARGEST_FLOAT16,
        example=Example(13, "(float16[256, 256] x) => (y) { y = ReduceLogSumExp(x) }", x=[0]),
        basis=Basis.GPU,
    ),
    Quirk(
        "ArgMax ArgMin",
        "CUDA has no kernel for select_last_index",
        Effect.STRANDED,
        releases("cuda"),
        lambda node: attribute(node, "select_last_index"),
        NO_KERNEL_FITS,
        example=Example(13, "(float[2, 3] x) => (y) { y = ArgMax<select_last_index = 1>(x) }"),
    ),
]
