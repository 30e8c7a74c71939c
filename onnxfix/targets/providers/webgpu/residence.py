"""What may be computed on the CPU: integer arithmetic on shapes and inputs, and the few floats that sizes pass through.

This goes by what a value depends on, so no rewrite and no opset changes the answer.
"""

import enum
from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import all_nodes, dims, op_name, rank, stored_tensor, subgraphs, type_name
from onnxfix.graph.marks import REPLACES
from onnxfix.graph.nodes import ASK_FOR_SIZES, SMALL
from onnxfix.graph.values import element_count
from onnxfix.runtime.placement import LoggedPlacement, Placed
from onnxfix.tables import table
from onnxfix.targets.ort.folding import is_known_at_load
from onnxfix.targets.providers.webgpu import PROVIDER

_SOURCE = "onnxfix.webgpu.source"
_LAYERS = ("ConvInteger", "MatMulInteger")  # integer arithmetic, but the bulk of a model's work
_SELECTIONS = ("NonMaxSuppression", "NonZero", "Unique")  # only the CPU runs these, so their results start there
_CAST = table(PROVIDER.releases[-1]).kernels(PROVIDER.name, "Cast")[-1]
CAST_SOURCES, CAST_RESULTS = ({ir.DataType[name.upper()] for name in _CAST.types[side]} for side in ("T1", "T2"))


class Source(enum.IntEnum):
    """What a value depends on. The last of these that it sees decides."""

    SIZES = 0  # and constants
    INTEGER_INPUTS = 1
    DATA = 2


def is_data(value: ir.Value | None) -> bool:
    return value is not None and _source(value) == Source.DATA


def may_stay_on_host(node: ir.Node) -> bool:
    """Whether it does no harm that WebGPU has no kernel for the node."""
    if op_name(node) == "Cast":
        return not is_data(node.inputs[0]) or _is_between_device_nodes(node)
    values = [*filter(None, node.inputs), *node.outputs]
    return op_name(node) not in _LAYERS and not any(map(is_data, values))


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
    """A rewrite leaves Casts to and from the types that WebGPU lacks. They cancel once its neighbours are rewritten."""
    (source,), (result,) = cast.inputs, cast.outputs
    while REPLACES in result.meta:
        result = result.meta[REPLACES]
    if source is None or source.producer() is None:
        return False
    if result.dtype not in CAST_RESULTS:
        return not result.is_graph_output()
    return source.dtype not in CAST_SOURCES


def _source(value: ir.Value) -> Source:
    pending = [] if _SOURCE in value.meta else [value]
    while pending:
        current = pending[-1]
        operands = _operands(current)
        current.meta[_SOURCE] = Source.DATA  # for now; this also ends a walk around a cycle
        if unseen := next((operand for operand in operands if _SOURCE not in operand.meta), None):
            pending.append(unseen)
        else:
            current.meta[_SOURCE] = _derived(current, [operand.meta[_SOURCE] for operand in operands])
            pending.pop()
    found: Source = value.meta[_SOURCE]
    return found


def _operands(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    if node is None or op_name(node) in ASK_FOR_SIZES or (_counts_as_float(value) and not _is_small(value)):
        return []
    return list(filter(None, node.inputs))


def _derived(value: ir.Value, operands: list[Source]) -> Source:
    node = value.producer()
    if node is None and stored_tensor(value) is None:
        return Source.DATA if _is_float(value) else Source.INTEGER_INPUTS
    if node is not None and op_name(node) in _SELECTIONS and not _is_float(value):
        return Source.INTEGER_INPUTS
    if node is not None and (subgraphs(node) or op_name(node) in _LAYERS):
        return Source.DATA
    found = max(operands, default=Source.SIZES)
    if _counts_as_float(value) and not (_is_small(value) if found == Source.SIZES else dims(value) == ()):
        return Source.DATA
    return Source.SIZES if is_known_at_load(value) else found


def _counts_as_float(value: ir.Value) -> bool:
    """A Cast to float64 is how a value is kept from the GPU."""
    node = value.producer()
    return _is_float(value) and not (node and op_name(node) == "Cast" and value.dtype == ir.DataType.DOUBLE)


def _is_float(value: ir.Value) -> bool:
    """Or of a type that is unknown."""
    name = type_name(value)
    return value.name != "" and (name is None or "float" in name or "double" in name)


def _is_small(value: ir.Value) -> bool:
    return rank(value) in (0, 1) and element_count(value) <= SMALL
