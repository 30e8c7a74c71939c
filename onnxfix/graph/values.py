"""What is known about a value before the model runs. The `need_*` forms refuse the rewrite when it is unknown."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxfix.errors import Unsupported
from onnxfix.graph.meta_keys import FROZEN_INPUT
from onnxfix.graph.nodes import SMALL

Array = NDArray[Any]
Dim = int | str | None  # a size, the name of a dynamic size, or unknown

CONTENTS = "onnxfix.contents"
TAG = "\x1f"  # follows a dimension's name where `size_names` keeps two axes apart
_PLACEHOLDERS = ("", "*", "-1", "?", "None")
_TYPE_NAMES = {dtype: dtype.name.lower() for dtype in ir.DataType}
_WEIGHT_TYPES = frozenset([ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE])
_SIZED_BY_FLOATS = frozenset(["OneHot", "Range", "Resize", "Upsample"])
_CONSTANT_ATTRIBUTES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}
_MOST_SHARED_SHAPES = 50_000
_shared_shapes: dict[tuple[Dim, ...], ir.Shape] = {}
_dims_of_shared: dict[int, tuple[Dim, ...]] = {}


def dims(value: ir.Value | None) -> tuple[Dim, ...] | None:
    shape = None if value is None else value.shape
    return None if shape is None else _dims_of_shared.get(id(shape)) or shape_dims(shape)


def shared_shape(sizes: tuple[Dim, ...]) -> ir.Shape:
    """One shared, frozen `ir.Shape` for these sizes, which lets `dims` answer from a cache.

    `dims` is called very often.
    """
    shape = _shared_shapes.get(sizes)
    if shape is None:
        shape = ir.Shape(sizes, frozen=True)
        if len(_shared_shapes) < _MOST_SHARED_SHAPES:
            _shared_shapes[sizes], _dims_of_shared[id(shape)] = shape, shape_dims(shape)
    return shape


def dim(value: ir.Value | None, axis: int) -> Dim:
    shape = dims(value)
    return None if shape is None else shape[axis]


def spelled(shape: Sequence[Dim] | None) -> str:
    return "unknown" if shape is None else f"[{', '.join('?' if s is None else str(untagged(s)) for s in shape)}]"


def untagged(size: Dim) -> Dim:
    """The size, or its name as the file has it."""
    return size.partition(TAG)[0] if isinstance(size, str) else size


def same_size(left: Dim, right: Dim) -> bool:
    """Whether two sizes are equal in every run. Equal names prove that only after `size_names.tell_apart`."""
    return left is not None and left == right


def shape_dims(shape: ir.Shape) -> tuple[Dim, ...]:
    return tuple((dim if dim >= 0 else None) if isinstance(dim, int) else _name_of(dim) for dim in shape)


def _name_of(dim: ir.SymbolicDim) -> str | None:
    """A dimension's name, or None for a placeholder such as "?", which only says that the size is dynamic."""
    return None if dim.value in _PLACEHOLDERS else dim.value


def rank(value: ir.Value | None) -> int | None:
    shape = dims(value)
    return None if shape is None else len(shape)


def element_count(value: ir.Value) -> float:
    """The number of elements, or infinity if a size is not fixed."""
    shape = dims(value)
    return math.inf if shape is None else math.prod(size if isinstance(size, int) else math.inf for size in shape)


def may_be_empty(value: ir.Value | None) -> bool:
    shape = dims(value)
    return shape is None or not all(isinstance(size, int) and size > 0 for size in shape)


def type_name(value: ir.Value | None) -> str | None:
    """The type as the tables spell it: `float16`, `seq(tensor(int64))`. None for maps and unknown types."""
    kind = None if value is None else value.type
    return _TYPE_NAMES[kind.dtype] if isinstance(kind, ir.TensorType) else _nested_type_name(kind)


def _nested_type_name(kind: object) -> str | None:
    if isinstance(kind, ir.TensorType):
        return f"tensor({kind.dtype.name.lower()})"
    if isinstance(kind, ir.SequenceType | ir.OptionalType) and (inner := _nested_type_name(kind.elem_type)):
        return f"{'seq' if isinstance(kind, ir.SequenceType) else 'optional'}({inner})"
    return None


def stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The initializer or Constant behind a value, unread. An initializer that a caller can override is no constant."""
    if value is None:
        return None
    node = value.producer()
    if node is None:
        return None if value.is_graph_input() and not value.meta.get(FROZEN_INPUT) else value.const_value
    if node.op_type != "Constant" or node.domain or len(node.attributes) != 1:
        return None
    ((name, found),) = node.attributes.items()
    if found.type == ir.AttributeType.TENSOR:
        tensor: ir.TensorProtocol = found.value  # as_tensor() checks a protocol, which is slow
        return tensor
    return ir.Tensor(np.array(found.value, _CONSTANT_ATTRIBUTES[name])) if name in _CONSTANT_ATTRIBUTES else None


def contents(value: ir.Value | None) -> Array | None:
    """A small tensor's elements as far as known: an object array of `Dim`s where only some are."""
    if value is None:
        return None
    notes = value.meta.data
    if CONTENTS not in notes:
        tensor = stored_tensor(value)
        if tensor is None or tensor.size > SMALL or tensor.dtype == ir.DataType.STRING:
            return None
        notes[CONTENTS] = tensor.numpy()
    known: Array | None = notes[CONTENTS]
    return known


def small_constant(value: ir.Value | None) -> Array | None:
    """The contents, if every element is known."""
    known = contents(value)
    return None if known is None or known.dtype == object else known


def constant(value: ir.Value | None) -> Array | None:
    """The elements, if they are the same in every run. This reads a weight from disk."""
    if (known := small_constant(value)) is not None:
        return known
    tensor = stored_tensor(value)
    return None if tensor is None else tensor.numpy()


def shaping_contents(value: ir.Value | None, reader: ir.Node) -> Array | None:
    """The contents, if they can affect a shape or the choice of opset. A vector of float weights cannot."""
    kind = None if value is None else value.type
    is_float = isinstance(kind, ir.TensorType) and kind.dtype in _WEIGHT_TYPES
    is_weight = is_float and reader.op_type not in _SIZED_BY_FLOATS and dims(value) not in ((), (1,))
    return None if is_weight else contents(value)


def value_key(value: ir.Value | None, reader: ir.Node | None = None) -> Hashable:
    """A key that is equal for values with the same type, shape and small contents.

    With a `reader`, weights are ignored.
    """
    if value is None:
        return None
    known = contents(value) if reader is None else shaping_contents(value, reader)
    elements = None if known is None else tuple(known.flat) if known.dtype == object else known.tobytes()
    return type_name(value), dims(value), elements


def need_constant(value: ir.Value | None, role: str) -> Array:
    if (array := constant(value)) is None:
        raise Unsupported(f"its {role} is only known at run time")
    return array


def need_rank(value: ir.Value | None, role: str = "input") -> int:
    if (known := rank(value)) is None:
        raise Unsupported(f"the rank of its {role} is unknown")
    return known


def need_dim(value: ir.Value | None, axis: int, role: str = "input") -> int:
    shape = dims(value) or ()
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    if not isinstance(size, int):
        raise Unsupported(f"axis {axis} of its {role} has no fixed size")
    return size


def need_dtype(value: ir.Value | None, role: str = "input") -> ir.DataType:
    if value is None or not isinstance(value.type, ir.TensorType):
        raise Unsupported(f"the element type of its {role} is unknown")
    return value.type.dtype
