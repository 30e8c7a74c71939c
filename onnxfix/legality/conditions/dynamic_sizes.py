"""Conditions on sizes that may be dynamic."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from onnxfix.graph import dims
from onnxfix.graph.values import Dim
from onnxfix.legality.quirk import Avoid

LONG = 4096  # an ordinary value of a dynamic size


def length(value: ir.Value | None, axis: int) -> Dim:
    """The size of an axis. None if the size has neither a value nor a name, or the axis does not exist."""
    shape = dims(value) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def may_be_one(size: Dim) -> bool:
    return size == 1 or not isinstance(size, int)


def ordinary_count(sizes: Iterable[Dim]) -> int:
    return math.prod(size if isinstance(size, int) else LONG for size in sizes)


def unequal_lengths(queries: Dim, keys: Dim) -> bool | Avoid:
    """Whether the lengths can differ, as two different names say they can.

    A length that shape inference has lost is mostly that of self-attention, so it only leads to a hint.
    """
    return Avoid("unequal numbers of queries and new keys") if None in (queries, keys) else queries != keys
