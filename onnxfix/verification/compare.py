"""How far two outputs are apart, and how far they may be."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.graph import all_nodes
from onnxfix.graph.nodes import all_values
from onnxfix.graph.values import Array

# As a share of an output's largest value, by the narrowest type that a model computes in.
FLOAT64, FLOAT32, FLOAT16, BFLOAT16, QUANTIZED = 1e-10, 1e-5, 4e-3, 3e-2, 3e-2
_BY_TYPE = {ir.DataType.FLOAT: FLOAT32, ir.DataType.FLOAT16: FLOAT16, ir.DataType.BFLOAT16: BFLOAT16}
_QUANTIZING = ("QuantizeLinear", "QLinear", "DynamicQuantize", "QGemm", "QAttention", "MatMulNBits")
_SENTINEL = 1e4  # masks fill with -1e4 and beyond; such values say nothing about the scale of the rest
_JITTER_ULPS = {2: 1, 4: 4, 8: 4}  # by bytes an element


@dataclass(frozen=True)
class Difference:
    error: float = 0.0  # as a share of the scale; infinite where no tolerance would help
    absolute: float = 0.0
    detail: str = ""
    discrete: bool = False  # a shape or an integer differs, which rounding upstream can cause


@dataclass(frozen=True)
class Tolerance:
    share: float
    atol: float | None = None  # with either of these, the user's rule replaces the share
    rtol: float | None = None
    steps: int = 0  # by how much 8-bit integers may differ

    @property
    def is_users(self) -> bool:
        return self.atol is not None or self.rtol is not None

    def accepts(self, got: Any, want: Any) -> bool:
        if not self.is_users:
            return difference(got, want, self.steps).error <= self.share
        if math.isinf(difference(got, want).error):
            return False
        close = {"atol": self.atol or 0, "rtol": self.rtol or 0}
        floats = ((a, b) for a, b in zip(_leaves(got), _leaves(want), strict=True) if b.dtype.kind == "f")
        return all(np.allclose(a, b, equal_nan=True, **close) for a, b in floats)


def precision(*models: ir.Model) -> float:
    """The share by which two right computations of these models may differ."""
    graphs = [model.graph for model in models]
    if any(word in node.op_type and "Dequantize" not in node.op_type
           for graph in graphs for node in all_nodes(graph) for word in _QUANTIZING):  # fmt: skip
        return QUANTIZED
    kinds = (
        value.type for graph in graphs for value in all_values(graph) if value.producer() or value.is_graph_input()
    )
    dtypes = {kind.dtype for kind in kinds if isinstance(kind, ir.TensorType)}
    share = max((_BY_TYPE.get(dtype, 0.0) for dtype in dtypes), default=0.0)
    return share or (FLOAT64 if ir.DataType.DOUBLE in dtypes else FLOAT32)


def difference(got: Any, want: Any, steps: int = 0) -> Difference:
    """The worst difference between two outputs: tensors, sequences or maps."""
    actual, expected = list(_leaves(got)), list(_leaves(want))
    if len(actual) != len(expected):
        return Difference(math.inf, detail=f"has {len(actual)} parts, not {len(expected)}", discrete=True)
    found = (_tensor_difference(a, b, steps) for a, b in zip(actual, expected, strict=True))
    return max(found, key=lambda d: d.error, default=Difference())


def _tensor_difference(got: Array, want: Array, steps: int) -> Difference:
    if got.dtype != want.dtype and not {got.dtype.kind, want.dtype.kind} <= {"O", "U"}:
        return Difference(math.inf, detail=f"is {got.dtype}, not {want.dtype}")
    if got.shape != want.shape:
        return Difference(math.inf, detail=f"has the shape {list(got.shape)}, not {list(want.shape)}", discrete=True)
    if want.dtype.kind != "f":
        is_quantized = steps and want.dtype.kind in "iu" and want.dtype.itemsize == 1
        unequal = np.count_nonzero(np.abs(got.astype(int) - want) > steps if is_quantized else got != want)
        detail = f"differs in {unequal} of {want.size} elements"
        return Difference(math.inf, detail=detail, discrete=True) if unequal else Difference()
    finite = np.isfinite(want)
    if not (np.isfinite(got[finite]).all() and np.array_equal(got[~finite], want[~finite], equal_nan=True)):
        return Difference(math.inf, detail="has NaN or infinity in other places")
    expected = want[finite].astype(np.float64)
    magnitude = np.abs(expected)
    scale = max(magnitude[magnitude < _SENTINEL].max(initial=0.0), float(np.finfo(want.dtype).tiny))
    with np.errstate(over="ignore"):
        gap = np.abs(got[finite] - expected)
        error = min(float((gap / np.maximum(magnitude, scale)).max(initial=0.0)), 1e30)
    absolute = float(gap.max(initial=0.0))
    return Difference(error, absolute, f"is off by up to {absolute:.2g} ({error:.2g} of its scale)")


def is_informative(samples: Sequence[Any]) -> bool:
    """Whether an output, over all runs, could tell a wrong model from a right one."""
    leaves = [leaf.ravel() for sample in samples for leaf in _leaves(sample)]
    values = [leaf[np.isfinite(leaf)] if leaf.dtype.kind == "f" else leaf for leaf in leaves]
    values = [leaf for leaf in values if leaf.size]
    if sum(leaf.size for leaf in leaves) == 1:  # one number from one run cannot vary
        return bool(values)
    return any((leaf != values[0][0]).any() for leaf in values)


def jitter(item: Any, rng: np.random.Generator) -> Any:
    """Floats moved by a few units in the last place. Whole numbers stay, since they may be sizes or masks."""
    if not isinstance(item, np.ndarray) or item.dtype not in (np.float16, np.float32, np.float64):
        return item
    step = _JITTER_ULPS[item.itemsize] * float(np.finfo(item.dtype).eps)
    with np.errstate(over="ignore"):
        moved = (item * (1 + step * rng.integers(-1, 2, item.shape, np.int8))).astype(item.dtype)
    return np.where((item == np.round(item)) | ~np.isfinite(moved), item, moved)


def _leaves(item: Any) -> Iterator[Array]:
    if isinstance(item, dict):
        for key in sorted(item):
            yield from (np.asarray(key), np.asarray(item[key]))
    elif isinstance(item, list | tuple):
        for part in item:
            yield from _leaves(part)
    elif item is not None:
        yield np.asarray(item)
