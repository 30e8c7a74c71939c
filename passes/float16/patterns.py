"""The patterns that float16 cannot compute on ordinary data. They are found without running the model."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import all_nodes, consumers, op_name, origin, stored_tensor
from onnxfix.graph.fills import MOVES, fills
from onnxfix.graph.folded import folded_constant
from onnxfix.graph.spans import span
from onnxfix.graph.values import dims, element_count
from onnxfix.legality.float16 import LARGEST, LARGEST_COUNT

_MEANS = frozenset("AveragePool GlobalAveragePool ReduceMean".split())
_REDUCTIONS = _MEANS | {"CumSum", "ReduceSum"}
_SUMS = _REDUCTIONS | {"Add", "Sub", "Sum"}
_COPIES = MOVES | {"Cast", "CastLike"}
_PICKS = frozenset("Clip Concat Max Min Pad ReduceMax ReduceMin Relu Where".split())
# The results of these are as far from 1 as their operands.
_CARRIERS = MOVES | _SUMS | _PICKS | frozenset("Abs Cast Ceil Div Floor Mul Neg Reciprocal Round".split())
# These take operands of any size.
_ENDS = _MEANS | frozenset("ArgMax ArgMin Log LogSoftmax Softmax Sqrt TopK".split())
_WITHIN_ONE = frozenset("Cos Erf HardSigmoid Sigmoid Sin Softmax Tanh".split())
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
        if (base := _squared(node)) and _computed_by(base) not in _WITHIN_ONE and _feeds_a_sum(result):
            message = "a square that feeds a sum overflows float16 from 256 on, and underflows below 0.008"
            tensors = (onward := until_reduced(result)) and onward | _mean_behind(base)
        elif op_name(node) == "Exp" and not _is_safe_exp(node) and _feeds_a_sum(result):
            message, tensors = "an Exp that feeds a sum overflows float16 from 11.1 on", until_reduced(result)
        elif _is_long_sum(node):
            message, tensors = "a long sum that is scaled down only afterwards overflows float16", {result}
        elif _adds_two_masks(node, masks):
            message = "two masks add up to -inf in float16"
            tensors = _on_paths(result, _is_one_of("Softmax"), _carries)
        elif _counts_far(node):
            message = f"positions beyond {LARGEST_COUNT:,} lose their last digits in float16"
            tensors = _on_paths(result, _needs_every_digit, _carries_positions)
        elif copies := _timestep_copies(node):
            message = "an input times a table of frequencies gives angles with too few digits in float16"
            tensors = (onward := _on_paths(result, _is_periodic, _carries_positions)) and onward | copies
        else:
            continue
        if tensors:
            yield Pattern(message, node, tensors)


def until_reduced(start: ir.Value) -> set[ir.Value]:
    """The tensors between this one and the roots, logarithms, means or quotients that bring it back into range."""
    found = _on_paths(start, _reduces_range, _carries)

    def is_quotient(reader: ir.Node, _: ir.Value) -> bool:
        return op_name(reader) == "Div" and _operand(reader, -1) in found

    # The numerator of (Exp(x) @ v) / sum(Exp(x)) is as large as its divisor.
    return found | _on_paths(start, is_quotient, _is_one_of(*_CARRIERS - {"Div"}, *_PRODUCTS))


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
    """A product with stored weights counts if it is a filter bank, between a power spectrum and its Log."""
    if op_name(reader) == "MatMul" and any(map(stored_tensor, reader.inputs)):
        return bool(_on_paths(reader.outputs[0], _is_one_of("Log"), _is_one_of(*_CARRIERS)))
    return (op_name(reader) in _CARRIERS or exponent(reader) == -1) and not _is_divisor(reader, value)


def _carries_positions(reader: ir.Node, value: ir.Value) -> bool:
    """The product of positions and frequencies is an outer one. A layer's product has a longer inner axis."""
    if op_name(reader) == "MatMul":
        return tuple(dims(_operand(reader)) or [1])[-1] == 1
    return op_name(reader) in _CARRIERS or op_name(reader) == "Einsum"


def _reduces_range(reader: ir.Node, value: ir.Value) -> bool:
    is_root = reader.inputs[0] is value and 0 < abs(exponent(reader)) < 1
    is_mean = _computed_by(value) in ("ReduceSum", "ReduceSumSquare") and _divisor(reader) > 1
    is_widened = op_name(reader) == "Cast" and reader.outputs[0].dtype == ir.DataType.FLOAT
    is_read_in_float32 = is_widened and value.dtype != ir.DataType.FLOAT
    return is_root or is_mean or is_read_in_float32 or op_name(reader) in _ENDS or _is_divisor(reader, value)


def _is_divisor(reader: ir.Node, value: ir.Value) -> bool:
    """The division may be spelled as a product with a reciprocal."""
    if op_name(reader) == "Mul" and (source := _source(value)):
        return op_name(source) == "Reciprocal" or exponent(source) == -1
    return op_name(reader) == "Div" and reader.inputs[-1] is value


def _is_one_of(*names: str) -> _Edge:
    return lambda reader, _: op_name(reader) in names


_is_periodic = _is_one_of("Cos", "Sin")


def _needs_every_digit(reader: ir.Node, value: ir.Value) -> bool:
    """An angle does, and so does a number that becomes an index or a size."""
    dtype = reader.outputs[0].dtype if op_name(reader) == "Cast" else None
    return _is_periodic(reader, value) or bool(dtype and dtype.is_integer())


def _feeds_a_sum(value: ir.Value) -> bool:
    """A weight or a mask may come before a reduction. Before an Add, a factor makes it a polynomial, as in GELU."""
    is_added = _on_paths(value, _is_one_of(*_SUMS), _is_one_of(*MOVES))
    is_reduced = _on_paths(value, _is_one_of(*_REDUCTIONS), _is_one_of(*MOVES, "Mul", "Pad", "Where"))
    return bool(is_added or is_reduced) or _computed_by(value) == "ReduceSumSquare"


def _squared(node: ir.Node) -> ir.Value | None:
    is_product = op_name(node) == "Mul" and len(set(node.inputs)) == 1
    return _operand(node) if is_product or exponent(node) == 2 or op_name(node) == "ReduceSumSquare" else None


def _mean_behind(value: ir.Value | None) -> set[ir.Value]:
    """The tensors that compute this one, if it is a mean. E[x^2] - E[x]^2 depends on the mean's last digits."""
    found = set()
    while value and (node := value.producer()) and op_name(node) in (*MOVES, *_REDUCTIONS, "Div", "Mul"):
        found.add(value)
        if op_name(node) in _REDUCTIONS:
            return found
        value = _operand(node)
    return set()


def _is_safe_exp(node: ir.Node) -> bool:
    """In a sigmoid, `1 / (1 + Exp(x))`, an overflow gives 0. That is right, unless a logarithm follows."""

    def only_divides(value: ir.Value) -> bool:
        def is_quotient(reader: ir.Node) -> bool:
            is_inverse = op_name(reader) == "Reciprocal" or exponent(reader) == -1
            divides = is_inverse or (op_name(reader) == "Div" and reader.inputs[0] is not value)
            return divides and not _on_paths(reader.outputs[0], _is_one_of("Log"), _is_one_of(*_CARRIERS))

        return not value.is_graph_output() and all(map(is_quotient, consumers(value)))

    def adds_one(reader: ir.Node) -> bool:
        return op_name(reader) == "Add" and 1 in map(_number, reader.inputs) and only_divides(reader.outputs[0])

    return _is_never_positive(_operand(node)) or all(map(adds_one, consumers(node.outputs[0])))


def _is_never_positive(value: ir.Value | None) -> bool:
    """`x - max(x)`, `-abs(x)` and the like are how a careful author keeps an Exp below 1."""
    if not (node := _source(value)):
        return False
    name, last = op_name(node), _source(_operand(node, -1))
    if name == "Sub":
        largest = map(_source, last.inputs) if last and op_name(last) == "Max" else [last]
        return any(one and op_name(one) in ("ReduceLogSumExp", "ReduceMax") for one in largest)
    if name == "Neg" and last:
        return op_name(last) in ("Abs", "Relu", "Softplus") or _squared(last) is not None
    return name == "LogSoftmax" or (name == "Min" and 0 in map(_number, node.inputs))


def _is_long_sum(node: ir.Node) -> bool:
    """A mean that is spelled out as a sum and a factor."""
    return op_name(node) == "ReduceSum" and any(_divisor(reader) >= _LONG_SUM for reader in consumers(node.outputs[0]))


def _adds_two_masks(node: ir.Node, masks: Mapping[ir.Value, float]) -> bool:
    """Only the first such sum on a path counts."""
    is_beyond = [masks.get(value, 0) > LARGEST for value in (node.outputs[0], *filter(None, node.inputs))]
    return op_name(node) in _SUMS and is_beyond[0] and not any(is_beyond[1:])


def _counts_far(node: ir.Node) -> bool:
    if op_name(node) == "CumSum":  # of a mask
        source = _uncopied(_operand(node))
        is_long = element_count(node.outputs[0]) > LARGEST_COUNT
        return is_long and source is not None and source.dtype == ir.DataType.BOOL
    if op_name(node) != "Cast":
        return False
    source = _operand(node)
    while source and source.dtype == ir.DataType.FLOAT and _computed_by(source) in _COPIES:
        source = _operand(source.producer())
    if source and source.dtype == ir.DataType.FLOAT and _computed_by(source) == "Range":
        return element_count(source) > LARGEST_COUNT
    return bool(source and source.dtype and source.dtype.is_integer() and span(source).reach > LARGEST_COUNT)


def _timestep_copies(node: ir.Node) -> set[ir.Value]:
    """The result and the rounded operands, if the node multiplies an input of one float per sample by a vector."""
    width = (dims(node.outputs[0]) or [1])[-1]
    for value in node.inputs if op_name(node) in (*_PRODUCTS, "Mul") and isinstance(width, int) and width > 1 else ():
        source = _uncopied(value)
        if not (source and source.is_graph_input() and source.dtype and source.dtype.is_floating_point()):
            continue
        shape, is_rounded = dims(source), source.dtype != node.outputs[0].dtype
        if shape is not None and width not in shape and set(shape[1:]) <= {1} and not source.is_initializer():
            found = {node.outputs[0]}
            while is_rounded and value and value is not source:
                found.add(value)
                value = _operand(value.producer())
            return found
    return set()


def _operand(node: ir.Node | None, position: int = 0) -> ir.Value | None:
    return node.inputs[position] if node and node.inputs else None


def _computed_by(value: ir.Value) -> str:
    return op_name(node) if (node := value.producer()) else ""


def _uncopied(value: ir.Value | None) -> ir.Value | None:
    """The tensor whose elements this one holds, in another shape or type."""
    while value and _computed_by(value) in _COPIES:
        value = _operand(value.producer())
    return value


def _source(value: ir.Value | None) -> ir.Node | None:
    return original.producer() if (original := _uncopied(value)) else None


def exponent(node: ir.Node) -> float:
    """1 unless it is a Pow with a known exponent."""
    return (_number(_operand(node, -1)) or 1) if op_name(node) == "Pow" else 1


def _divisor(node: ir.Node) -> float:
    """The known number by which a Div or a Mul scales down, or else 1."""
    if op_name(node) == "Mul":
        return next((1 / abs(number) for number in map(_number, node.inputs) if number), 1)
    return abs(_number(_operand(node, -1)) or 1) if op_name(node) == "Div" else 1


def _number(value: ir.Value | None) -> float | None:
    value = _operand(value.producer()) if value and _computed_by(value) == "CastLike" else value
    known = folded_constant(value) if value and element_count(value) == 1 else None
    return None if known is None else float(known.item())
