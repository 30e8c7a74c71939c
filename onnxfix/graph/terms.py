"""Formulas in Python's own notation: `(1 + x * x).Sqrt()` emits Mul, Add and Sqrt.

Sizes are plain integers where the shape is known, so the same formula serves fixed and dynamic shapes.
The nodes are written for the builder's opset; `along` and `never_empty` need 13 or later.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfix.errors import Unsupported
from onnxfix.graph.builder import Bound, Builder
from onnxfix.graph.nodes import SMALL, inputs
from onnxfix.graph.values import contents, dim, dims, may_be_empty, need_dtype, need_rank, rank

Size: TypeAlias = "int | Term"  # a Term here is an int64 scalar
TO_THE_END = 2**63 - 1  # an open end of a Slice


class _Method(Protocol):
    def __call__(self, *operands: Any, **attributes: Any) -> "Term": ...


def _operator(op_type: str, *, reflected: bool = False) -> Callable[["Term", Any], "Term"]:
    neutral = {"Add": 0, "Mul": 1}.get(op_type) if reflected else {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(op_type)

    def apply(term: "Term", other: Any) -> "Term":
        if isinstance(other, int) and other == neutral:
            return term
        return term.emit(op_type, *((other, term) if reflected else (term, other)))

    return apply


class Term(Bound):
    """`x.Gather(at, axis=0)` is `Gather(x, at)`. Terms and sizes are operands for the builder too."""

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__  # for natural numbers: Div rounds towards zero
    __mod__, __rmod__ = _operator("Mod"), _operator("Mod", reflected=True)
    __lt__, __gt__ = _operator("Less"), _operator("Greater")
    __and__, __or__ = _operator("And"), _operator("Or")

    def __getattr__(self, op_type: str) -> _Method:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *operands, **attributes: self.emit(op_type, self, *operands, **attributes)

    def emit(self, op_type: str, *operands: Any, **attributes: Any) -> "Term":
        return Term(self.op, self.op.emit(op_type, operands, attributes)[0])

    @property
    def dtype(self) -> ir.DataType:
        return need_dtype(self.value)

    @property
    def rank(self) -> int:
        return need_rank(self.value)

    @property
    def shape(self) -> "Term":
        return Term(self.op, self.op.shape(self.value))

    @property
    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def size(self, axis: int) -> Size:
        if (count := rank(self.value)) is not None and not -count <= axis < count:
            raise Unsupported(f"an operand of rank {count} has no axis {axis}")
        known = dim(self.value, axis)
        return known if isinstance(known, int) else self.shape.Gather(np.int64(axis))

    def element(self, position: int) -> Size:
        """One element of an integer tensor, which is a number if the tensor is constant."""
        known = contents(self.value)
        if known is not None and not isinstance(known.flat[position], str | None):
            return int(known.flat[position])
        # The optimizer would fuse Gathers or Slices into a Split, and copy the tensor between devices for it.
        return self.Reshape([-1]).GatherElements(np.array([position])).Reshape([]).to(ir.DataType.INT64)

    def to(self, dtype: ir.DataType) -> "Term":
        return Term(self.op, self.op.cast(self.value, dtype))

    def widened(self) -> "Term":
        """Cast to float32 unless this is float64, so that the rounding of intermediate results is negligible."""
        return self if self.dtype == ir.DataType.DOUBLE else self.to(ir.DataType.FLOAT)

    def like(self, elements: Any) -> "Term":
        """A constant of this term's type, or a size cast to it."""
        return elements.to(self.dtype) if isinstance(elements, Term) else const(self.op, elements, self.dtype)

    def along(self, axis: int, rank: int) -> "Term":
        """Append axes of size 1, so that the first axis broadcasts against `axis` of a tensor of that rank."""
        added = rank - axis % rank - self.rank
        return self.Unsqueeze(list(range(self.rank, self.rank + added))) if added else self

    def part(self, start: Size, end: Size, axis: int = -1) -> "Term":
        """`self[start:end]` along one axis."""
        return self.Slice([start], [end], [axis])

    def shaped(self, sizes: "Sequence[Size] | Term") -> "Term":
        """A Reshape that is right for an empty tensor too: 0 means 0, and no size is left to be inferred."""
        if not isinstance(sizes, Term) and dims(self.value) == tuple(sizes):
            return self
        shape = sizes if isinstance(sizes, Term) else list(sizes)
        is_positive = isinstance(shape, list) and all(isinstance(size, int) and size > 0 for size in shape)
        settings = {"allowzero": (may_be_empty(self.value) and not is_positive) or None}
        return Term(self.op, self.op.emit("Reshape", [self, shape], settings, version=max(self.op.opset, 14))[0])

    def regrouped(self, kept: int, sizes: Sequence[Size]) -> "Term":
        """Reshape, keeping the first `kept` axes and replacing the others with these sizes."""
        if all(isinstance(size, int) and size > 0 for size in sizes):
            return self.Reshape([0] * kept + list(sizes))
        return self.shaped([*map(self.size, range(kept)), *sizes])

    def never_empty(self, compute: Callable[["Term"], "Term"]) -> "Term":
        """Run `compute` for a kernel that fails on empty tensors: pad each empty axis to size 1, and slice the result.

        `compute` must keep the rank, and make no axis longer.
        """
        if not may_be_empty(self.value):
            return compute(self)
        if rank(self.value) and self.value.dtype and self.dtype.is_integer():  # CUDA pads only floats
            sizes = self.sizes
            filled = [at_least(length, 1) for length in sizes]
            count = math.prod(filled) - math.prod(sizes)
            filler = self.emit("ConstantOfShape", [count], value=np.zeros(1, self.dtype.numpy()))
            return compute(self.Reshape([-1]).Concat(filler, axis=0).Reshape(filled)).Slice([0] * len(sizes), sizes)
        shape = self.shape
        missing = shape.Equal(0).to(ir.DataType.INT64)
        zeros = missing - missing
        return compute(self.Pad(zeros.Concat(missing, axis=0))).Slice(zeros, shape)


def operands(op: Builder, node: ir.Node, count: int) -> list[Any]:
    """Exactly `count` inputs as terms, with None for those left out."""
    return [None if value is None else Term(op, value) for value in inputs(node, count)]


def const(op: Builder, elements: Any, dtype: ir.DataType = ir.DataType.INT64) -> Term:
    return elements.to(dtype) if isinstance(elements, Term) else Term(op, op.const(elements, dtype))


def size(op: Builder, x: ir.Value, axis: int) -> Size:
    return Term(op, x).size(axis)


def count_to(op: Builder, stop: Size) -> Term:
    """0, 1, ..., stop - 1."""
    if isinstance(stop, int) and 0 < stop <= SMALL:
        return const(op, np.arange(stop))
    return const(op, 0).Range(const(op, stop), 1)


def at_least(size: Any, lowest: Any) -> Any:
    """The larger of two sizes or integer tensors. Max takes no integers before opset 12."""
    if isinstance(size, int) and isinstance(lowest, int):
        return max(size, lowest)
    return (size < lowest).Where(lowest, size)


def clamped(index: Term, last: Size) -> Term:
    return (index < 0).Where(0, (index > last).Where(last, index))


def front_axis(x: ir.Value, axis: int) -> int:
    """The axis as a non-negative number, if the rank is known.

    Old releases do not reduce an empty tensor along a negative axis.
    """
    return axis + (rank(x) or 0) if axis < 0 else axis


def check_axis(axis: int, rank: int) -> int:
    """The axis as a non-negative number. Refuses an axis that is out of range."""
    if not -rank <= axis < rank:
        raise Unsupported(f"its input has no axis {axis}")
    return axis % rank
