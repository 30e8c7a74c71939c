"""Evaluates the shape arithmetic of exported models, so that ranks and sizes survive a Reshape to a computed shape."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.graph.nodes import ASK_FOR_SIZES, SMALL, attribute
from onnxfix.graph.size_names import joined
from onnxfix.graph.values import Array, Dim, contents, dims

_EXACT_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_MOVE_ONLY = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_BROADCASTING = frozenset(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min
    Mod Mul Or Pow Sub Sum Where Xor""".split()
)
# IEEE 754 fixes how these round, so every runtime agrees with NumPy.
_IEEE_OPERATIONS: dict[str, Callable[..., Array]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Floor": np.floor, "Ceil": np.ceil,
    "Neg": np.negative, "Abs": np.abs, "Sqrt": np.sqrt,
}  # fmt: skip


def evaluate(node: ir.Node) -> Array | None:
    """The contents of the node's first output, where its inputs and inferred shape decide them."""
    output, op = node.outputs[0], node.op_type
    if node.domain or not (op in _RULES or op in _MOVE_ONLY or op in _IEEE_OPERATIONS or op in ASK_FOR_SIZES):
        return None
    shape: Any = dims(output)
    if shape is None or not all(isinstance(size, int) for size in shape) or math.prod(shape) > SMALL:
        return None
    if not isinstance(output.type, ir.TensorType) or not (output.dtype in _EXACT_TYPES + _FLOATS or op in _MOVE_ONLY):
        return None
    try:
        elements = _elements(node)
        if elements is None:
            return None
        array = np.array(elements, dtype=object).reshape(shape)
        partial = any(element is None or isinstance(element, str) for element in array.flat)
        if partial and output.dtype in _FLOATS:
            return None
        return array if partial else array.astype(output.type.dtype.numpy())
    except (ArithmeticError, LookupError, TypeError, ValueError):  # an unknown index, or an invalid model
        return None


def _elements(node: ir.Node) -> object:
    if node.op_type in ASK_FOR_SIZES:
        shape: Any = dims(node.inputs[0])
        if shape is None:
            return None
        if node.op_type == "Size":
            return math.prod(shape) if all(isinstance(size, int) for size in shape) else None
        return shape[attribute(node, "start", 0) : attribute(node, "end")]
    first = contents(node.inputs[0])
    if first is None or node.op_type in _MOVE_ONLY:
        return None if first is None else first.astype(object)
    operands = [contents(value) for value in node.inputs]
    if any(known is None and value is not None for known, value in zip(operands, node.inputs, strict=True)):
        return None
    if any(known is not None and known.dtype.kind not in "iubO" for known in operands):
        if not all(value is None or value.dtype in _EXACT_TYPES + _FLOATS for value in node.inputs):
            return None
        if node.op_type in _IEEE_OPERATIONS:
            with np.errstate(all="raise"):
                return _IEEE_OPERATIONS[node.op_type](*operands)
        if node.op_type not in ("Cast", "Concat", "Gather", "Slice"):
            return None
    return _RULES[node.op_type](node, *[None if known is None else known.astype(object) for known in operands])


def _elementwise(function: Callable[..., Any]) -> Callable[..., object]:
    def known_only(*elements: Dim) -> Any:
        return function(*elements) if all(isinstance(element, int) for element in elements) else None

    return lambda node, *arrays: np.frompyfunc(known_only, len(arrays), 1)(*arrays)


def _equal(left: Dim, right: Dim) -> bool | None:
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    for name, number in ((left, right), (right, left)):
        if isinstance(name, str) and isinstance(number, int) and number < 0:
            return False  # a named size is never the -1 that exporters test for
    return None


def _where(condition: bool | None, chosen: Dim, other: Dim) -> Dim:
    return None if condition is None else chosen if condition else other


def _slice(node: ir.Node, data: Array, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> object:
    cuts = [slice(None)] * data.ndim
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = index if axes is None else axes[index], 1 if steps is None else int(steps[index])
        if step < 0 and (start < -data.shape[axis] or end >= 2**31 - 1):  # Python, ONNX and its runtimes disagree
            return None
        cuts[axis] = slice(int(start), int(end), step)
    return data[tuple(cuts)]


def _cast(node: ir.Node, data: Array) -> object:
    if node.outputs[0].dtype == ir.DataType.BOOL:
        return _elementwise(bool)(node, data)
    return data


def _constant_of_shape(node: ir.Node, shape: Array) -> object:
    value = attribute(node, "value")
    return np.full(shape.astype(np.int64), 0 if value is None else value.numpy().item(), dtype=object)


def _truncated_quotient(dividend: int, divisor: int) -> int:
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)


_RULES: dict[str, Callable[..., object]] = {
    "Add": _elementwise(operator.add),
    "Sub": _elementwise(operator.sub),
    "Mul": _elementwise(operator.mul),
    "Div": _elementwise(_truncated_quotient),
    "Mod": lambda node, *arrays: None if attribute(node, "fmod") else _elementwise(operator.mod)(node, *arrays),
    "Neg": _elementwise(operator.neg),
    "Abs": _elementwise(abs),
    "Max": _elementwise(lambda *elements: max(elements)),
    "Min": _elementwise(lambda *elements: min(elements)),
    "Not": _elementwise(operator.not_),
    "And": _elementwise(operator.and_),
    "Or": _elementwise(operator.or_),
    "LessOrEqual": _elementwise(operator.le),
    "GreaterOrEqual": _elementwise(operator.ge),
    "Less": _elementwise(operator.lt),
    "Greater": _elementwise(operator.gt),
    "Equal": lambda node, *arrays: np.frompyfunc(_equal, 2, 1)(*arrays),
    "Where": lambda node, *arrays: np.frompyfunc(_where, 3, 1)(*arrays),
    "Cast": _cast,
    "Concat": lambda node, *arrays: np.concatenate(arrays, attribute(node, "axis")),
    "ConstantOfShape": _constant_of_shape,
    "Expand": lambda node, data, shape: np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(shape))),
    "ReduceProd": lambda node, data, *axes: math.prod(map(operator.index, data.flat)),
    "Gather": lambda node, data, indices: np.take(data, indices.astype(np.int64), attribute(node, "axis", 0)),
    "Range": lambda node, start, limit, delta: list(range(start.item(), limit.item(), delta.item())),
    "Slice": _slice,
    "Transpose": lambda node, data: data.transpose(attribute(node, "perm")),
}


def computed_dims(node: ir.Node) -> tuple[Dim, ...] | None:
    """The output shape of a node that is given its shape as a partly known tensor."""
    position = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}.get(node.op_type)
    if position is None or node.domain or position >= len(node.inputs):
        return None
    known = contents(node.inputs[position])
    if known is None or known.dtype != object or known.ndim != 1:
        return None
    asked: list[Dim] = known.tolist()
    if node.op_type == "Expand":
        given = dims(node.inputs[0])
        return None if given is None else broadcast(given, tuple(asked))
    if node.op_type == "Reshape":
        return tuple(None if size in (0, -1) else size for size in asked)
    return tuple(asked)


def broadcast_dims(node: ir.Node, inferred: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """The inferred shape, with the names that onnx loses when two tagged sizes (see `size_names`) are broadcast."""
    kept = 2 if node.op_type == "MatMul" else 0
    if not (kept or node.op_type in _BROADCASTING):
        return inferred
    shapes = [shape for value in node.inputs if (shape := dims(value)) is not None and len(shape) >= kept]
    if len(shapes) != len(node.inputs):
        return inferred
    leading = functools.reduce(broadcast, (shape[: len(shape) - kept] for shape in shapes))
    return leading + inferred[len(leading) :]


def broadcast(left: tuple[Dim, ...], right: tuple[Dim, ...]) -> tuple[Dim, ...]:
    def both(a: Dim, b: Dim) -> Dim:
        if a == 1 or b == 1 or a == b:
            return b if a == 1 else a
        return a if isinstance(a, int) else b if isinstance(b, int) else joined(a, b)

    length = max(len(left), len(right))
    return tuple(map(both, (1,) * (length - len(left)) + left, (1,) * (length - len(right)) + right))
