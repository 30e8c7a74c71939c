"""Nodes that cannot take the shapes that reach them."""

import math
import re
from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import all_nodes, dims, label, op_name
from onnxfix.graph.inference import inference_error, rejected_at_load
from onnxfix.rewrite import Context, Defect, Stage, repairs
from onnxfix.targets import Problem, legality


@repairs(Stage.TYPES, order=4)
def name_impossible_shapes(context: Context) -> Iterator[Defect]:
    """Name each node whose inputs do not fit it. Only the model's author knows which shape is the wrong one."""
    graph = context.model.graph
    errors = {
        node: error
        for node in all_nodes(graph)
        if (error := inference_error(node) or _reshape_error(node)) and not legality.violation(node, node.version or 1)
    }
    # A branch may be meant for other shapes than these; it does harm only if the error shows when the model loads.
    at_load = rejected_at_load(graph) if any(node.graph is not graph for node in errors) else set()
    for node, error in errors.items():
        if node.graph is graph or node in at_load:
            message = "[ShapeInferenceError]" if inference_error(node) else "The input tensor cannot be reshaped"
            problem = Problem("damaged", f"{op_name(node)} cannot take its inputs", error=message)
            shapes = ", ".join(_spelled(value) for value in node.inputs if value is not None)
            detail = re.sub(r"^(\[\w+\] )+", "", " ".join(error.split())).rstrip(".")
            yield Defect(problem, label(node), reason=f"{detail} (input shapes {shapes})")


def _reshape_error(node: ir.Node) -> str | None:
    """onnx takes a Reshape's word for its output, so this fails only when the model runs."""
    if op_name(node) != "Reshape" or not (node.inputs and node.outputs):
        return None
    before, after = _elements(node.inputs[0]), _elements(node.outputs[0])
    return None if None in (before, after) or before == after else f"{before} elements cannot become {after}"


def _elements(value: ir.Value | None) -> int | None:
    shape = dims(value)
    sizes = [size for size in shape or () if isinstance(size, int)]
    return math.prod(sizes) if shape is not None and len(sizes) == len(shape) else None


def _spelled(value: ir.Value) -> str:
    shape = dims(value)
    return "unknown" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
