"""The WebGPU provider's quirks in reductions."""

import math

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, op_name, rank, type_name
from onnxfix.graph.chains import producers, readers
from onnxfix.legality.conditions.operands import fixed, reduced_axes
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.optimizer_normalization import is_in_layer_norm
from onnxfix.runtimes.ort.quirks.reductions import reduces_no_axis
from onnxfix.runtimes.ort.releases import releases

_MOST_FLOAT16_TERMS = 256  # this many pixels of 255 add up to about the largest float16
_ROOT_MEAN_SQUARE = ("Pow", "ReduceMean", "Add", "Sqrt")


def _sums_many_float16(node: ir.Node) -> bool:
    if type_name(node.inputs[0]) != "float16" or is_in_layer_norm(node):
        return False
    if node.op_type == "AveragePool":
        return bool(math.prod(attribute(node, "kernel_shape")) >= _MOST_FLOAT16_TERMS)
    axes = list(range(2, rank(node.inputs[0]) or 3)) if node.op_type == "GlobalAveragePool" else reduced_axes(node)
    return axes is None or math.prod(fixed(node, 0, axis) or math.inf for axis in axes) >= _MOST_FLOAT16_TERMS


def _is_in_root_mean_square(node: ir.Node) -> bool:
    """Whether the node belongs to an RMS norm whose mean overflows. Widening only the mean would not be enough."""
    place = _ROOT_MEAN_SQUARE.index(node.op_type)
    found = [reader for reader in readers(node) if op_name(reader) == "ReduceMean"] if place == 0 else [node]
    for name in reversed(_ROOT_MEAN_SQUARE[1:place]):
        found = [source for step in found for source in producers(step) if op_name(source) == name]
    return any(_sums_many_float16(mean) and "Pow" in map(op_name, producers(mean)) for mean in found)


QUIRKS = [
    Quirk(
        "ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare",
        "WebGPU's reduction over no axis is a copy",
        Effect.WRONG,
        releases("webgpu"),
        reduces_no_axis,
        example=Example(18, "(float[3] x) => (y) { y = ReduceSumSquare<noop_with_empty_axes = 1>(x) }"),
    ),
    Quirk(
        "ReduceLogSumExp",
        "WebGPU's ReduceLogSumExp overflows, in float32 from 89 on",
        Effect.WRONG,
        releases("webgpu"),
        example=Example(13, "(float[3] x) => (y) { y = ReduceLogSumExp(x) }", x=[100, 101, 99]),
    ),
    Quirk(
        "AveragePool GlobalAveragePool ReduceL2 ReduceMean",
        "WebGPU adds float16 in float16, so the sum behind a mean or a norm overflows",
        Effect.WRONG,
        releases("webgpu"),
        _sums_many_float16,
        example=Example(13, "(float16[1, 1, 32, 32] x) => (y) { y = GlobalAveragePool(x) }", x=100),
    ),
    Quirk(
        "Pow Add Sqrt",
        "WebGPU does not fuse this RMS norm, whose squares overflow in float16",
        Effect.WRONG,
        releases("webgpu"),
        lambda node: type_name(node.inputs[0]) == "float16" and _is_in_root_mean_square(node),
        example=Example(
            13,
            "(float16[1, 256] x) => (y) "
            "{ p = Pow(x, two) m = ReduceMean(p) a = Add(m, two) r = Sqrt(a) y = Div(x, r) }",
            x=300,
            two=np.float16(2),
            y=1,
        ),
    ),
]
