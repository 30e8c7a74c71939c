"""Whether a value depends on the model's data, or only on sizes and integer inputs. No rewrite changes the answer."""

import enum

import onnx_ir as ir

from onnxfix.graph import dims, op_name, rank, stored_tensor, subgraphs, type_name
from onnxfix.graph.nodes import ASK_FOR_SIZES, SMALL
from onnxfix.graph.values import element_count
from onnxfix.legality.folding import is_known_at_load

_SOURCE = "onnxfix.webgpu.source"
LAYERS = ("ConvInteger", "MatMulInteger")  # integer arithmetic, but the bulk of a model's work
_SELECTIONS = ("NonMaxSuppression", "NonZero", "Unique")  # only the CPU runs these, so their results start there


class Source(enum.IntEnum):
    """What a value depends on. With several sources, the highest one counts."""

    SIZES = 0  # and constants
    INTEGER_INPUTS = 1
    DATA = 2


def is_data(value: ir.Value | None) -> bool:
    return value is not None and _source(value) == Source.DATA


def _source(value: ir.Value) -> Source:
    pending = [] if _SOURCE in value.meta else [value]
    while pending:
        current = pending[-1]
        operands = _operands(current)
        current.meta[_SOURCE] = Source.DATA  # provisional; this also stops the walk at a cycle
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
    if node is not None and (subgraphs(node) or op_name(node) in LAYERS):
        return Source.DATA
    found = max(operands, default=Source.SIZES)
    if _counts_as_float(value) and not (_is_small(value) if found == Source.SIZES else dims(value) == ()):
        return Source.DATA
    return Source.SIZES if is_known_at_load(value) else found


def _counts_as_float(value: ir.Value) -> bool:
    """Whether the value is a float, other than a Cast to float64, which is used to keep a value on the CPU."""
    node = value.producer()
    return _is_float(value) and not (node and op_name(node) == "Cast" and value.dtype == ir.DataType.DOUBLE)


def _is_float(value: ir.Value) -> bool:
    """Whether the value is a float, or its type is unknown."""
    name = type_name(value)
    return value.name != "" and (name is None or "float" in name or "double" in name)


def _is_small(value: ir.Value) -> bool:
    return rank(value) in (0, 1) and element_count(value) <= SMALL
