"""What may be computed on the CPU: integer arithmetic on shapes and inputs, and the few floats that sizes pass through.

This goes by what a value depends on, so no rewrite and no opset changes the answer.
"""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import all_nodes, op_name
from onnxfix.graph.nodes import ASK_FOR_SIZES, replaced
from onnxfix.legality.data_flow import LAYERS, is_data
from onnxfix.legality.folding import is_known_at_load
from onnxfix.runtimes.ort.placement_log import LoggedPlacement, Placed
from onnxfix.runtimes.ort.tables import table
from onnxfix.runtimes.ort.webgpu import RUNTIME

_CAST = table(RUNTIME.versions[-1]).kernels(RUNTIME.name, "Cast")[-1]
CAST_SOURCES, CAST_RESULTS = ({ir.DataType[name.upper()] for name in _CAST.types[side]} for side in ("T1", "T2"))


def may_stay_on_host(node: ir.Node) -> bool:
    """Whether it does no harm that WebGPU has no kernel for the node."""
    if op_name(node) == "Cast":
        return not is_data(node.inputs[0]) or _is_between_device_nodes(node)
    values = [*filter(None, node.inputs), *node.outputs]
    return op_name(node) not in LAYERS and not any(map(is_data, values))


def stranded(placement: LoggedPlacement, graph: ir.Graph) -> Iterator[Placed]:
    """A real session's read-backs, and the nodes on its CPU that work on the model's data."""
    nodes = {node.name: node for node in all_nodes(graph)}
    for placed in (*placement.refused, *placement.chosen):
        node = nodes.get(placed[1])
        seen = node.inputs if node and op_name(node) not in ASK_FOR_SIZES else ()
        if any(is_data(value) and not is_known_at_load(value) for value in seen):
            yield placed
    yield from placement.read_backs


def _is_between_device_nodes(cast: ir.Node) -> bool:
    """Whether the Cast converts to or from a type that WebGPU lacks, and will cancel after neighbouring rewrites."""
    (source,), result = cast.inputs, replaced(cast.outputs[0])
    if source is None or source.producer() is None:
        return False
    if result.dtype not in CAST_RESULTS:
        return not result.is_graph_output()
    return source.dtype not in CAST_SOURCES
