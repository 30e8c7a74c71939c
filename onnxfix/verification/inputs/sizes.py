"""Uses shape inference to find how small a generated input may be, and how much work it causes."""

import bisect
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfix.graph import all_nodes, attribute, constant, dims
from onnxfix.graph.values import element_count
from onnxfix.graph.windows import window_axes
from onnxfix.verification.model_under_test import computed_at_run_time

_LONGEST = 1 << 16

Inference = Callable[[Mapping[str, int]], ir.Graph]  # the graph, with its shapes inferred from these lengths


def least_lengths(graph: ir.Graph, names: Sequence[str], inferred: Inference) -> dict[str, int]:
    """For each dynamic length that has to exceed 1, a size from which on every window fits into its input.

    ONNX Runtime does not always check this. It may crash on a smaller image, or return an empty or invented result.
    """
    if not names or not any(map(_has_window, all_nodes(graph))) or not _misfits(inferred({})):
        return {}
    never_fitting = _misfits(inferred(dict.fromkeys(names, _LONGEST)))  # such as those in a branch that is never taken

    def fits(lengths: Mapping[str, int]) -> bool:
        return _misfits(inferred(lengths)) <= never_fitting

    def fit_at(size: int) -> bool:
        return fits(dict.fromkeys(names, size))

    upper = 1
    while not fit_at(upper):
        upper *= 2
    size = bisect.bisect(range(upper), False, lo=upper // 2 + 1, key=fit_at)
    least = dict.fromkeys(names, size)
    for name in names if len(names) > 1 else ():
        others = {other: size for other in least if other != name}
        if fits(others):
            least = others
    return least


def activations(graph: ir.Graph) -> float:
    fed = [value for value in graph.inputs if isinstance(value.type, ir.TensorType) and not value.is_initializer()]
    return sum(element_count(value) for value in {*fed, *computed_at_run_time(graph)} if value.name)


def _has_window(node: ir.Node) -> bool:
    is_conv = "Conv" in node.op_type and "Transpose" not in node.op_type and len(node.inputs) > 1
    return is_conv or ("Pool" in node.op_type and "kernel_shape" in node.attributes) or node.op_type == "TopK"


def _misfits(graph: ir.Graph) -> set[ir.Node]:
    return {node for node in all_nodes(graph) if _has_window(node) and _is_too_small(node)}


def _is_too_small(node: ir.Node) -> bool:
    if node.op_type != "TopK":
        axes = (axis for axis in window_axes(node) if axis.size is not None and not axis.is_same)
        return any((axis.size or 0) + sum(axis.pads) < axis.extent for axis in axes)
    count = constant(node.inputs[1]) if len(node.inputs) > 1 else attribute(node, "k")
    size = (dims(node.inputs[0]) or ())[attribute(node, "axis", -1) :][:1]
    return count is not None and any(isinstance(one, int) and bool(np.any(one < count)) for one in size)
