"""Where CUDA's reductions give other numbers than the CPU's."""

import math

import onnx_ir as ir

from onnxfix.graph import dims, type_name
from onnxfix.targets.example import Example
from onnxfix.targets.ort.quirks.operands import fixed, reduced_axes
from onnxfix.targets.ort.quirks.standard import reduces_no_axis
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Basis, Quirk, is_model_input

_LARGEST_HALF = 65504
_BRIGHTEST_PIXEL = 255


def reduces_single_elements(node: ir.Node) -> bool:
    axes = reduced_axes(node)
    return axes is not None and all(fixed(node, 0, axis) == 1 for axis in axes)


def _halves_summed(node: ir.Node) -> int:
    """How many float16 values each result is known to have at least."""
    axes = reduced_axes(node) if type_name(node.inputs[0]) == "float16" else None
    return math.prod(fixed(node, 0, axis) or 1 for axis in axes) if axes else 0


def _is_matrix_reduction(node: ir.Node) -> bool:
    """Whether the reduced axes lead or trail. cuDNN takes the other means, and divides in float32."""
    axes = reduced_axes(node) or []
    is_reduced = [axis in axes for axis, size in enumerate(dims(node.inputs[0]) or ()) if size != 1]
    return is_reduced in (sorted(is_reduced), sorted(is_reduced, reverse=True))


def _mean_overflows(node: ir.Node) -> bool:
    """The count itself does, or the sum of what a caller may well pass."""
    largest = _BRIGHTEST_PIXEL if is_model_input(node.inputs[0]) else 1
    return _halves_summed(node) * largest > _LARGEST_HALF and _is_matrix_reduction(node)


QUIRKS = [
    Quirk(
        "ReduceL1 ReduceL2",
        "CUDA's norm of a single element keeps its sign",
        Effect.WRONG,
        runtimes("cuda", last="1.26"),
        lambda node: reduces_single_elements(node) and not reduces_no_axis(node),
        example=Example(13, "(float[2, 1] x) => (y) { y = ReduceL1<axes = [1]>(x) }", x=[-2, 3]),
        basis=Basis.GPU,
    ),
    Quirk(
        "ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare",
        "with noop_with_empty_axes, CUDA's reductions skip the square, magnitude or logarithm too",
        Effect.WRONG,
        runtimes("cuda", first="1.24"),
        reduces_no_axis,
        example=Example(18, "(float[2, 3] x) => (y) { y = ReduceSumSquare<noop_with_empty_axes = 1>(x) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "ReduceMean",
        "CUDA's ReduceMean keeps the sum and the count in float16, which ends at 65,504",
        Effect.WRONG,
        runtimes("cuda"),
        _mean_overflows,
        example=Example(13, "(float16[2, 4000] x) => (y) { y = ReduceMean<axes = [1]>(x) }", x=[100]),
        basis=Basis.GPU,
    ),
    Quirk(
        "ReduceLogSumExp",
        "CUDA's ReduceLogSumExp keeps its sum in float16, which ends at 65,504",
        Effect.WRONG,
        runtimes("cuda"),
        lambda node: _halves_summed(node) > _LARGEST_HALF,
        example=Example(13, "(float16[256, 256] x) => (y) { y = ReduceLogSumExp(x) }", x=[0]),
        basis=Basis.GPU,
    ),
]
