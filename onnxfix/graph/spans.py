"""Range analysis of integer tensors, which tells when an int64 can be computed in a narrower type."""

import itertools
import math
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph.meta_keys import MODEL_INPUT, REPLACES, SPAN
from onnxfix.graph.nodes import ASK_FOR_SIZES, SMALL, attribute, op_name
from onnxfix.graph.provenance import upstream
from onnxfix.graph.terms import Term
from onnxfix.graph.values import constant, dim, dims, small_constant, stored_tensor

LARGEST_SIZE = 2**28  # assumed for a dynamic axis and for a tensor's elements: WebGPU guarantees no larger buffer
_IS_POSITION = "onnxfix.is_position"
_LARGEST_LOG = 750  # in magnitude, of any float64
_ROUNDING_MARGIN = 2
# The inputs that Hugging Face's models all name alike.
_BY_NAME = {
    "attention_mask": (0, 1),
    "token_type_ids": (0, LARGEST_SIZE),
    "position_ids": (-LARGEST_SIZE, LARGEST_SIZE),
    "cache_position": (0, LARGEST_SIZE),
}
_LARGEST_TO_READ = 2**22

# The output of these operators consists of elements of the inputs that the slice selects.
_CARRIED = dict.fromkeys(
    """Compress Expand Flatten Gather GatherElements GatherND Identity ReduceMax ReduceMin Reshape Slice Split Squeeze
    Tile TopK Transpose Unsqueeze""".split(),
    slice(0, 1),
) | {"Concat": slice(None), "Where": slice(1, 3)}
_COMPARING = ("ReduceMax", "ReduceMin", "TopK")
_MODULAR = ("Add", "Sub", "Mul", "Neg")
_FLOAT_OPS = frozenset([*_CARRIED, *_MODULAR, *"Abs Cast Ceil Clip Div Floor Log Max Min Round".split()])
_INTEGER_OPS = _FLOAT_OPS | frozenset("CumSum Mod Range ReduceSum Trilu".split())
_INDEXED = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")  # by their input 1


class Span(NamedTuple):
    low: float
    high: float

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: "Span") -> bool:
        return other.low <= self.low and self.high <= other.high


_UNKNOWN = Span(-math.inf, math.inf)


@cache
def span_of_type(dtype: ir.DataType | None) -> Span:
    """The range of integers that a type represents exactly."""
    if dtype == ir.DataType.BOOL:
        return Span(0, 1)
    if dtype is not None and dtype.is_integer():
        return Span(int(dtype.min), int(dtype.max))
    whole = 2 ** (dtype.mantissa_bitwidth + 1) if dtype is not None and dtype.is_floating_point() else 0
    return Span(-whole, whole)


def as_position(x: Term) -> Term:
    """Cast a whole float to int64. The caller promises that it lies in or near an axis, or that its value is unused."""
    position = x.to(ir.DataType.INT64)
    if cast := position.value.producer():
        cast.meta[_IS_POSITION] = True
    return position


def span(value: ir.Value | None) -> Span:
    """Bounds on the elements of an integer tensor, in every run."""
    if value is None or _is_float(value):
        return _UNKNOWN
    for node in upstream([value], _is_settled):
        for output in node.outputs:
            _settle(output)
    return _known(value)


def _is_settled(value: ir.Value) -> bool:
    """Whether the value's span can be had without those of its node's operands."""
    node = value.producer()
    if SPAN in value.meta.data or node is None or not isinstance(value.type, ir.TensorType):
        return True
    ops = _FLOAT_OPS if _is_float(value) else _INTEGER_OPS
    return op_name(node) not in ops or small_constant(value) is not None


def _known(value: ir.Value | None) -> Span:
    if value is None or not isinstance(value.type, ir.TensorType):
        return _UNKNOWN
    known: Span = value.meta.data.get(SPAN) or _settle(value, by_operands=False)
    return known


def _settle(value: ir.Value, *, by_operands: bool = True) -> Span:
    """A float's span bounds only its finite elements, since no other can be cast to an integer."""
    node, whole = value.producer(), _UNKNOWN if _is_float(value) else span_of_type(value.dtype)
    found = _of_constant(value) or (_of_input(value) if value.meta.data.get(MODEL_INPUT) else None)
    if found is None and node is not None:
        given = list(map(_known, node.inputs)) if by_operands else []
        found = _of_floats(node, given) if _is_float(value) else _of_result(node, value, given)
    settled = value.meta[SPAN] = found if found and found.within(whole) else whole  # beyond its type, it wraps
    return settled


def _is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def _of_constant(value: ir.Value) -> Span | None:
    tensor, most = stored_tensor(value), SMALL if _is_float(value) else _LARGEST_TO_READ
    known = constant(value) if tensor is None or tensor.size <= most else None
    if known is None or known.dtype.kind not in "biuf":
        return None
    finite = known[np.isfinite(known)]
    return Span(finite.min().item() + 0, finite.max().item() + 0) if finite.size else Span(0, 0)


def _of_input(value: ir.Value) -> Span | None:
    """An id lies within the table that it indexes, or the run fails. Masks and positions are known by their names."""
    if _is_float(value):
        return None
    for reader, position in value.uses():
        if op_name(reader) == "Gather" and position == 1 and reader.graph is value.graph:
            return Span(-_count(reader.inputs[0]), _count(reader.inputs[0]))
    return next((Span(*ends) for ending, ends in _BY_NAME.items() if (value.name or "").endswith(ending)), None)


def _of_floats(node: ir.Node, given: list[Span]) -> Span:
    """The steps by which T5 and DeBERTa sort distances into buckets. An infinite operand may give a finite result."""
    name = op_name(node)
    if name in _CARRIED or name in ("Max", "Min", "Clip"):
        present = [one for one, value in zip(given, node.inputs, strict=False) if value is not None]
        return _hull(*itertools.chain(*present[_CARRIED.get(name, slice(None))]))
    match name, given:
        case "Log", [a]:
            return Span(*map(math.log, a)) if a.low > 0 and a.reach < math.inf else Span(-_LARGEST_LOG, _LARGEST_LOG)
        case "Sign", _:
            return Span(-1, 1)
        case _ if not given or any(one.reach == math.inf for one in given):
            return _UNKNOWN
        case "Div", [a, b]:
            return _hull(0, *(left / right for left in a for right in b)) if b.low * b.high > 0 else _UNKNOWN
        case (("Ceil" | "Floor" | "Round"), [a]):
            return Span(a.low - 1, a.high + 1)
    return _of_result(node, node.outputs[0], given)


def _of_result(node: ir.Node, value: ir.Value, given: list[Span]) -> Span:
    name, x = op_name(node), next(iter(node.inputs), None)
    if name in ("ArgMax", "ArgMin") or (name == "TopK" and value.index() == 1):
        shape, axis = dims(x) or (), attribute(node, "axis", -1 if name == "TopK" else 0)
        length = dim(x, axis) if -len(shape) <= axis < len(shape) else None
        return Span(0, length if isinstance(length, int) else LARGEST_SIZE)
    if name in (*ASK_FOR_SIZES, "NonZero") or (name == "MaxPool" and value.index() == 1):
        return Span(0, _count(x))
    if name in _CARRIED:
        return _hull(*itertools.chain(*given[_CARRIED[name]]))
    match name, given:
        case "Cast", _ if node.meta.get(_IS_POSITION):
            return Span(-LARGEST_SIZE, LARGEST_SIZE)
        case "Cast", [source]:
            is_truncated = x is not None and _is_float(x) and not _is_float(value)
            return _hull(0, *(_ROUNDING_MARGIN * end for end in source)) if is_truncated else source
        case "Sign", _:
            return Span(-1, 1)
        case "ConstantOfShape", _ if (fill := attribute(node, "value")) is not None:
            return _hull(*fill.numpy().flatten().tolist())
        case "Range", [start, limit, step]:
            farthest = start.reach + step.reach * LARGEST_SIZE
            return Span(max(min(start.low, limit.low), -farthest), min(max(start.high, limit.high), farthest))
        case "Add", [a, b]:
            return Span(a.low + b.low, a.high + b.high)
        case "Sub", [a, b]:
            return Span(a.low - b.high, a.high - b.low)
        case "Mul", [a, b]:
            return _hull(*(left * right for left in a for right in b))
        case "Neg", [a]:
            return Span(-a.high, -a.low)
        case "Abs", [a]:
            return Span(0, a.reach)
        case "Div", [a, b]:
            return _hull(0, *a) if b.low >= 0 else Span(-a.reach, a.reach)
        case "Mod", [a, b]:
            is_natural = a.low >= 0 if attribute(node, "fmod") else b.low >= 0
            return Span(0 if is_natural else -b.reach, b.reach)
        case (("Max" | "Min"), [_, *_]):
            return Span(*map(max if name == "Max" else min, zip(*given, strict=True)))
        case "Clip", [a, *bounds]:
            low, high = [*bounds, _UNKNOWN, _UNKNOWN][:2]
            raised = a if low == _UNKNOWN else Span(max(a.low, low.low), max(a.high, low.high))
            return raised if high == _UNKNOWN else Span(min(raised.low, high.low), min(raised.high, high.high))
        case (("CumSum" | "ReduceSum"), [a, *_]):
            return _hull(0, a.low * _count(x), a.high * _count(x))
        case "Trilu", [a, *_]:
            return _hull(0, *a)
    return _UNKNOWN


def _hull(*numbers: float) -> Span:
    return Span(min(numbers), max(numbers)) if numbers else _UNKNOWN


def _count(value: ir.Value | None) -> int:
    """An upper bound on a tensor's number of elements, and on the size of each axis."""
    shape = dims(value)
    sizes = [max(size, 1) for size in shape or () if isinstance(size, int)]
    return math.prod(sizes) if shape is not None and len(sizes) == len(shape) else max([LARGEST_SIZE, *sizes])


def keeps_low_bits(node: ir.Node) -> bool:
    """Whether the low bits of its results depend on the low bits of its int64 operands alone."""
    return op_name(node) in _MODULAR or (op_name(node) in _CARRIED and op_name(node) not in _COMPARING)


def only_indexes(value: ir.Value) -> bool:
    """Whether a value is only ever used as an index. A valid index is small, so its high bits do not matter."""
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        if current.is_graph_output():
            return False
        followers = [current.meta[REPLACES]] if REPLACES in current.meta else []
        for reader, position in current.uses():
            # Skip a draft, since the node that it would replace is checked.
            if reader.graph is None and current.graph is not None:
                continue
            name = op_name(reader)
            if (name in _INDEXED and position == 1) or name in ASK_FOR_SIZES:
                continue
            if not keeps_low_bits(reader) or position not in range(len(reader.inputs))[_CARRIED.get(name, slice(None))]:
                return False
            followers += reader.outputs
        pending += [follower for follower in followers if follower not in seen]
        seen.update(followers)
    return True
