"""Kernels that go wrong when a dynamic size turns out to be 0.

Any batch can be empty in theory, and that alone is no finding. A size that the data decides, as behind NonZero,
Compress or NonMaxSuppression, is 0 on everyday inputs. A CUDA session leaves some nodes to the CPU, and to its faults.
"""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, doubts, rank
from onnxfix.graph.chains import is_returned, producers, readers
from onnxfix.graph.folded import (
    folded_constant,
)
from onnxfix.targets.example import Example
from onnxfix.targets.ort.quirks.operands import has_input
from onnxfix.targets.problems import Effect, Runtime, runtimes
from onnxfix.targets.quirk import Basis, Quirk, is_model_input

PADDABLE = "ReduceL1 ReduceL2 ReduceLogSum ReduceMax ReduceMin ReduceProd ReduceSum ReduceSumSquare"
REDUCTIONS = f"{PADDABLE} ReduceLogSumExp ReduceMean ArgMax ArgMin"
_BROADCASTING = frozenset("Add Div Mul Sqrt Sub".split())
_DETECTIONS = "(float[5, 4] x, bool[5] keep) => (y) { boxes = Compress<axis = 0>(x, keep)"


def named_axes(node: ir.Node) -> list[int] | None:
    """The axes as a reduction spells them; None if only a run can tell."""
    if node.op_type in ("ArgMax", "ArgMin"):
        return [attribute(node, "axis", 0)]
    given = folded_constant(node.inputs[1]) if has_input(node, 1) else np.array(attribute(node, "axes", []))
    return None if given is None else [int(axis) for axis in given.flat]


def vanishing_axes(node: ir.Node) -> list[int]:
    """The reduced axes whose size the data decides, or the caller, if the result goes straight back."""
    x, axes = node.inputs[0], named_axes(node)
    if x is None or axes is None or not (count := rank(x)):
        return []
    if doubts.SELECTED not in x.meta and not _is_the_callers(node):
        return []
    reduced = axes or ([] if attribute(node, "noop_with_empty_axes") else range(count))
    return [axis % count for axis in reduced if _may_vanish(x, axis % count)]


def _is_the_callers(node: ir.Node) -> bool:
    """No other layer then sets a least size."""
    return is_model_input(node.inputs[0]) and is_returned(node)


def _may_vanish(value: ir.Value | None, axis: int) -> bool:
    shape, producer = dims(value) or (), value.producer() if value else None
    if axis < len(shape) and isinstance(shape[axis], int):
        return False
    if producer is None or producer.op_type != "Concat":
        return True
    return all(_may_vanish(part, axis) for part in producer.inputs)


def _fails_on_nothing(node: ir.Node) -> frozenset[Runtime]:
    if not vanishing_axes(node):
        return frozenset()
    on_cpu = runtimes("cpu", last="1.20" if node.op_type == "ReduceMax" else "1.16")
    return on_cpu | (runtimes("cuda", last="1.26") if attribute(node, "keepdims", 1) else runtimes("cuda"))


def _shows_unreduced_axis(node: ir.Node) -> bool:
    """The result is empty either way, so its wrong shape is harmless where it is only broadcast, as in a norm."""
    x, shape, axes = node.inputs[0], dims(node.inputs[0]), named_axes(node) or []
    if x is None or not shape or min(axes, default=0) >= 0:
        return False
    if 0 in shape:
        return True
    kept = [size for axis, size in enumerate(shape) if axis not in axes and axis - len(shape) not in axes]
    if all(isinstance(size, int) for size in kept):
        return False
    if is_returned(node):
        return is_model_input(x) or doubts.SELECTED in x.meta
    is_absorbed = attribute(node, "keepdims", 1) and all(other.op_type in _BROADCASTING for other in readers(node))
    return doubts.SELECTED in x.meta and not is_absorbed


def _normalizes_nothing(node: ir.Node) -> bool:
    """A selection, or a sequence of the caller's. The optimizer merges the node into a Conv before it."""
    x = node.inputs[0]
    if x is None or any(source.op_type == "Conv" for source in producers(node)):
        return False
    if doubts.SELECTED in x.meta:
        return any(_may_vanish(x, axis) for axis in range(rank(x) or 0))
    return _is_the_callers(node) and rank(x) == 3 and _may_vanish(x, 2)


QUIRKS = [
    Quirk(
        "BatchNormalization",
        "cuDNN's BatchNormalization fails when the data leaves it no elements",
        Effect.FAILS,
        runtimes("cuda"),
        _normalizes_nothing,
        "cudnnSetTensorNdDescriptor",
        example=Example(
            13, "(float[1, 2, t] x) => (y) <float[2] p> { y = BatchNormalization(x, p, p, p, p) }", t=0, p=1
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        PADDABLE,
        "a reduction fails when the data leaves it no elements",
        Effect.FAILS,
        runtimes("cpu", last="1.20") | runtimes("cuda"),
        _fails_on_nothing,
        example=Example(13, _DETECTIONS + " y = ReduceMax<keepdims = 0>(boxes) }", keep=False),
    ),
    Quirk(
        REDUCTIONS,
        "a reduction of an empty tensor ignores a negative axis",
        Effect.WRONG,
        runtimes(first="1.17", last="1.31"),
        _shows_unreduced_axis,
        example=Example(13, _DETECTIONS + " y = ReduceMax<axes = [-1]>(boxes) }", keep=False),
    ),
]
