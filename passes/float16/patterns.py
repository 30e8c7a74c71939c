"""The patterns that float16 cannot compute on ordinary data. They are found without running the model."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import all_nodes, consumers, op_name, origin, stored_tensor
from onnxfix.graph.fills import MOVES, fills
from onnxfix.graph.folded import folded_constant
from onnxfix.graph.spans import span
from onnxfix.graph.values import element_count
from onnxfix.legality.float16 import LARGEST, LARGEST_COUNT

_SUMS = frozenset("Add CumSum GlobalAveragePool ReduceMean ReduceSum Sub Sum".split())
# The results of these are as large, or as small, as their operands.
_CARRIERS = MOVES | _SUMS | frozenset("Abs Cast Clip Concat Div Max Min Mul Neg ReduceMax Where".split())
_PRODUCTS = frozenset(["Einsum", "MatMul"])
_LONGEST_PATH = 10
_LONG_SUM = 1024  # elements: their mean need only be 64 to overflow


class Pattern(NamedTuple):
    message: str
    start: ir.Node
    tensors: set[ir.Value]  # these have to be float32


def patterns(graph: ir.Graph, dtype: ir.DataType) -> Iterator[Pattern]:
    """Among the model's own nodes whose results have this type."""
    nodes = [node for node in all_nodes(graph) if node.outputs and node.outputs[0].dtype == dtype and not origin(node)]
    masks = fills(graph) if nodes else {}
    for node in nodes:
        result = node.outputs[0]
        if _is_square(node) and _feeds_a_sum(result):
            message = "a square that feeds a sum overflows float16 from 256 on, and underflows below 0.008"
            tensors = until_reduced(result)
        elif _is_unbounded_exp(node) and _feeds_a_sum(result):
            message, tensors = "an Exp that feeds a sum overflows float16 from 11.1 on", until_reduced(result)
        elif _is_long_sum(node):
            message, tensors = "a long sum that is scaled down only afterwards overflows float16", {result}
        elif _adds_two_masks(node, masks):
            message, tensors = "two masks add up to -inf in float16", _on_paths(result, _is_softmax, _carries)
        elif _counts_far(node):
            message = f"positions beyond {LARGEST_COUNT:,} lose their last digits in float16"
            tensors = _on_paths(result, _is_periodic, lambda reader, _: op_name(reader) in _CARRIERS | _PRODUCTS)
        else:
            continue
        if tensors:
            yield Pattern(message, node, tensors)


def until_reduced(start: ir.Value) -> set[ir.Value]:
    """The tensors between this one and the roots, logarithms, means or quotients that bring it back into range."""
    return _on_paths(start, _reduces_range, _carries)


_Edge = Callable[[ir.Node, ir.Value], bool]  # asks about a node, and the value that it reads


def _on_paths(start: ir.Value, is_end: _Edge, passes_on: _Edge) -> set[ir.Value]:
    """The values on the short paths that lead from the start to an end."""
    leads_there: dict[ir.Value, bool] = {}

    def visit(value: ir.Value, depth: int) -> bool:
        if value not in leads_there:
            leads_there[value], readers = False, consumers(value)
            onward = [reader for reader in readers if depth < _LONGEST_PATH and passes_on(reader, value)]
            further = [visit(result, depth + 1) for reader in onward for result in reader.outputs]
            leads_there[value] = any(further) or any(is_end(reader, value) for reader in readers)
        return leads_there[value]

    visit(start, 0)
    return {value for value, is_on_path in leads_there.items() if is_on_path}


def _carries(reader: ir.Node, value: ir.Value) -> bool:
    """A product with stored weights counts, since a power spectrum passes through a filter bank before its Log."""
    is_weighted_sum = op_name(reader) == "MatMul" and any(map(stored_tensor, reader.inputs))
    return is_weighted_sum or (op_name(reader) in _CARRIERS and not _is_divisor(reader, value))


def _reduces_range(reader: ir.Node, value: ir.Value) -> bool:
    name = op_name(reader)
    is_root = name == "Pow" and reader.inputs[0] is value and (_number(reader.inputs[1]) or math.inf) <= 0.5
    return is_root or name in ("GlobalAveragePool", "Log", "ReduceMean", "Sqrt") or _is_divisor(reader, value)


def _is_divisor(reader: ir.Node, value: ir.Value) -> bool:
    return op_name(reader) == "Div" and reader.inputs[-1] is value


def _is_softmax(reader: ir.Node, _: ir.Value) -> bool:
    return op_name(reader) == "Softmax"


def _is_periodic(reader: ir.Node, _: ir.Value) -> bool:
    return op_name(reader) in ("Cos", "Sin")


def _feeds_a_sum(value: ir.Value) -> bool:
    def keeps_elements(reader: ir.Node, _: ir.Value) -> bool:
        return op_name(reader) in MOVES

    return bool(_on_paths(value, lambda reader, _: op_name(reader) in _SUMS, keeps_elements))


def _is_square(node: ir.Node) -> bool:
    if op_name(node) == "Pow" and len(node.inputs) == 2:
        return _number(node.inputs[1]) == 2
    return op_name(node) == "ReduceSumSquare" or (op_name(node) == "Mul" and len(set(node.inputs)) == 1)


def _is_unbounded_exp(node: ir.Node) -> bool:
    """`x - max(x)` and `-abs(x)` are how a careful author keeps an Exp below 1."""
    if op_name(node) != "Exp" or not node.inputs or node.inputs[0] is None:
        return False
    source = node.inputs[0].producer()
    inner = source.inputs[-1].producer() if source and source.inputs and source.inputs[-1] else None
    return (source and op_name(source), inner and op_name(inner)) not in (("Sub", "ReduceMax"), ("Neg", "Abs"))


def _is_long_sum(node: ir.Node) -> bool:
    """A mean that is spelled out as a sum and a factor."""
    if op_name(node) != "ReduceSum" or not node.inputs:
        return False
    for reader in consumers(node.outputs[0]):
        numbers = [abs(number) for operand in reader.inputs if (number := _number(operand))]
        divisors = {"Div": numbers, "Mul": [1 / number for number in numbers]}.get(op_name(reader), [])
        if any(divisor >= _LONG_SUM for divisor in divisors):
            return True
    return False


def _adds_two_masks(node: ir.Node, masks: Mapping[ir.Value, float]) -> bool:
    """Only the first such sum on a path counts."""
    is_beyond = [masks.get(value, 0) > LARGEST for value in (node.outputs[0], *filter(None, node.inputs))]
    return op_name(node) in _SUMS and is_beyond[0] and not any(is_beyond[1:])


def _counts_far(node: ir.Node) -> bool:
    if op_name(node) != "Cast":
        return False
    source = node.inputs[0] if node.inputs else None
    while source and (cast := source.producer()) and op_name(cast) == "Cast" and source.dtype == ir.DataType.FLOAT:
        source = cast.inputs[0]
    return bool(source and source.dtype and source.dtype.is_integer() and span(source).reach > LARGEST_COUNT)


def _number(value: ir.Value | None) -> float | None:
    known = folded_constant(value) if value and element_count(value) == 1 else None
    return None if known is None else float(known.item())
