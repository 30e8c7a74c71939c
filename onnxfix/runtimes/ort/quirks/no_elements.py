"""Kernels that go wrong when a dynamic size turns out to be 0.

Any batch can be empty in theory, and that alone is no finding. A size that the data decides, as behind NonZero,
Compress or NonMaxSuppression, is 0 on everyday inputs. A CUDA session leaves some nodes to the CPU, and to its faults.
"""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, unreliable_sizes
from onnxfix.graph.chains import is_returned, producers, readers
from onnxfix.legality.conditions.empty import (
    PADDABLE,
    REDUCTIONS,
    is_the_callers,
    may_vanish,
    named_axes,
    vanishing_axes,
)
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk, is_model_input
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.releases import releases

_BROADCASTING = frozenset("Add Div Mul Sqrt Sub".split())
_DETECTIONS = "(float[5, 4] x, bool[5] keep) => (y) { boxes = Compress<axis = 0>(x, keep)"


def _fails_on_nothing(node: ir.Node) -> frozenset[Release]:
    if not vanishing_axes(node):
        return frozenset()
    on_cpu = releases("cpu", last="1.20" if node.op_type == "ReduceMax" else "1.16")
    return on_cpu | (releases("cuda", last="1.26") if attribute(node, "keepdims", 1) else releases("cuda"))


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
        return is_model_input(x) or unreliable_sizes.SELECTED in x.meta
    is_absorbed = attribute(node, "keepdims", 1) and all(other.op_type in _BROADCASTING for other in readers(node))
    return unreliable_sizes.SELECTED in x.meta and not is_absorbed


def _normalizes_nothing(node: ir.Node) -> bool:
    """A selection, or a sequence of the caller's. The optimizer merges the node into a Conv before it."""
    x = node.inputs[0]
    if x is None or any(source.op_type == "Conv" for source in producers(node)):
        return False
    if unreliable_sizes.SELECTED in x.meta:
        return any(may_vanish(x, axis) for axis in range(rank(x) or 0))
    return is_the_callers(node) and rank(x) == 3 and may_vanish(x, 2)


QUIRKS = [
    Quirk(
        "BatchNormalization",
        "cuDNN's BatchNormalization fails when the data leaves it no elements",
        Effect.FAILS,
        releases("cuda"),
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
        releases("cpu", last="1.20") | releases("cuda"),
        _fails_on_nothing,
        example=Example(13, _DETECTIONS + " y = ReduceMax<keepdims = 0>(boxes) }", keep=False),
    ),
    Quirk(
        REDUCTIONS,
        "a reduction of an empty tensor ignores a negative axis",
        Effect.WRONG,
        releases(first="1.17", last="1.31"),
        _shows_unreduced_axis,
        example=Example(13, _DETECTIONS + " y = ReduceMax<axes = [-1]>(boxes) }", keep=False),
    ),
]
