"""Formulas in Python's own notation: `(1 + x * x).Sqrt()` emits Mul, Add and Sqrt.

Sizes are plain integers where the shape is known, so the same formula serves fixed and dynamic shapes.
The nodes are written for opset 18 or later.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfix.errors import Unsupported
from onnxfix.graph.builder import Builder
from onnxfix.graph.nodes import inputs
from onnxfix.graph.values import contents, dims, need_dtype, need_rank

Size: TypeAlias = "int | Term"  # a Term here is an int64 scalar
TO_THE_END = 2**63 - 1


class _Method(Protocol):
    def __call__(self, *operands: Any, **attributes: Any) -> "Term": ...


def _operator(op_type: str, *, reflected: bool = False) -> Callable[["Term", Any], "Term"]:
    neutral = {"Add": 0, "Mul": 1}.get(op_type) if reflected else {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(op_type)

    def apply(term: "Term", other: Any) -> "Term":
        if isinstance(other, int) and other == neutral:
            return term
        return term.emit(op_type, *((other, term) if reflected else (term, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Term:
    """A value and the builder that emits what is done to it. `x.Gather(at, axis=0)` is `Gather(x, at)`.

    A list operand may mix integers and sizes that are known only at run time.
    """

    op: Builder
    value: ir.Value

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
        return Term(self.op, self.op.emit(op_type, [self._operand(operand) for operand in operands], attributes)[0])

    def _operand(self, operand: Any) -> Any:
        if isinstance(operand, list) and any(isinstance(item, Term) for item in operand):
            pieces = [item.Reshape([1]) if isinstance(item, Term) else np.array([item], np.int64) for item in operand]
            operand = self.emit("Concat", *pieces, axis=0) if len(pieces) > 1 else pieces[0]
        return operand.value if isinstance(operand, Term) else operand

    @property
    def dtype(self) -> ir.DataType:
        return need_dtype(self.value)

    @property
    def rank(self) -> int:
        return need_rank(self.value)

    @property
    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def size(self, axis: int) -> Size:
        shape = dims(self.value)
        known = None if shape is None else shape[axis]
        return known if isinstance(known, int) else self.Shape().Gather(np.int64(axis))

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
        """In float32 at least, which keeps the rounding of intermediate results out of sight."""
        return self if self.dtype == ir.DataType.DOUBLE else self.to(ir.DataType.FLOAT)

    def like(self, elements: Any) -> "Term":
        """A constant of this term's type, or a size cast to it."""
        return elements.to(self.dtype) if isinstance(elements, Term) else const(self.op, elements, self.dtype)

    def along(self, axis: int, rank: int) -> "Term":
        """With axes of size 1 behind it, so that its first axis lines up with `axis` of a tensor of that rank."""
        added = rank - axis % rank - self.rank
        return self.Unsqueeze(list(range(self.rank, self.rank + added))) if added else self

    def shaped(self, sizes: Sequence[Size]) -> "Term":
        """A Reshape, unless the term is known to have these sizes."""
        return self if dims(self.value) == tuple(sizes) else self.Reshape(list(sizes))


def operands(op: Builder, node: ir.Node, count: int) -> list[Any]:
    """Exactly `count` inputs as terms, with None for those left out."""
    return [None if value is None else Term(op, value) for value in inputs(node, count)]


def const(op: Builder, elements: Any, dtype: ir.DataType = ir.DataType.INT64) -> Term:
    return elements.to(dtype) if isinstance(elements, Term) else Term(op, op.const(elements, dtype))


def count_to(op: Builder, stop: Size) -> Term:
    """0, 1, ..., stop - 1."""
    return const(op, 0).Range(const(op, stop), 1)


def at_least(size: Any, lowest: Any) -> Any:
    """The larger of two sizes or integer tensors. Max takes no integers before opset 12."""
    if isinstance(size, int) and isinstance(lowest, int):
        return max(size, lowest)
    return (size < lowest).Where(lowest, size)


def clamped(index: Term, last: Size) -> Term:
    return (index < 0).Where(0, (index > last).Where(last, index))


def check_axis(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        raise Unsupported(f"its input has no axis {axis}")
    return axis % rank
