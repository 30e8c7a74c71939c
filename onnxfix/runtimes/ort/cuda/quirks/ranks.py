"""The most axes that CUDA's kernels and cuDNN take. Some kernels first merge the axes that they treat alike."""

from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph import attribute, constant, dims, rank, same_size
from onnxfix.graph.axes import Shape, aligned, broadcast_runs, runs
from onnxfix.graph.einsum_equations import equation
from onnxfix.graph.limits import Limit
from onnxfix.legality.conditions.axes import BROADCASTING, REDUCTIONS
from onnxfix.legality.conditions.operands import fixed
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import TOO_MANY_AXES
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.releases import releases

MOST_AXES = 8

_CUDA = releases("cuda")
_TARRAY = "TArray size must be within range [0, 8]"
_X = "float[2, 2, 2, 2, 2, 2, 2, 2, 2] x"


def _exceeds(most: int) -> Callable[[ir.Node], bool]:
    return lambda node: (rank(node.inputs[0]) or 0) > most


_has_too_many = _exceeds(MOST_AXES)


def _long_axes(shape: Shape) -> int:
    return sum(size != 1 for size in shape)


def _broadcasts_too_many(node: ir.Node) -> bool:
    """Scalars and equal shapes take a shorter way, and so does a vector as the second of two operands."""
    if (rank(node.outputs[0]) or 0) <= MOST_AXES:
        return False
    shapes = [dims(value) or () for value in node.inputs]
    full = [shape for shape in shapes if _long_axes(shape)]
    if len(shapes) == 2 and shapes[0] == dims(node.outputs[0]) and _long_axes(shapes[1]) == 1:
        return False
    if node.op_type == "Where" or len(shapes) > 2:
        full.append(dims(node.outputs[0]) or ())
    return len(set(full)) > 1


def _transposes_too_many(node: ir.Node) -> bool:
    shape = dims(node.inputs[0]) or ()
    long = [axis for axis, size in enumerate(shape) if size != 1]
    order = [long.index(axis) for axis in attribute(node, "perm") or reversed(range(len(shape))) if axis in long]
    return len(runs([axis - position for position, axis in enumerate(order)])) > MOST_AXES


def _expands_too_many(node: ir.Node) -> bool:
    before, after = dims(node.inputs[0]), dims(node.outputs[0])
    return before is not None and after is not None and len(broadcast_runs(aligned([before, after]))) > MOST_AXES


def _tiles_too_many(node: ir.Node) -> bool:
    """Whole copies of the tensor, or of each of its first axis' slices, take a shorter way."""
    if not _has_too_many(node) or (repeats := constant(node.inputs[1])) is None:
        return _has_too_many(node)
    last = max((axis for axis, count in enumerate(repeats.flat) if count != 1), default=0)
    return last > 1 and _long_axes((dims(node.inputs[0]) or ())[:last]) > 0


def _indexes_too_many(node: ir.Node) -> bool:
    data, indices = (dims(value) or () for value in node.inputs[:2])
    if len(data) <= MOST_AXES:
        return False
    chosen = attribute(node, "axis", 0) % len(data)
    roles = [
        axis if axis == chosen or not same_size(*pair) else None if pair[0] == 1 else "whole"
        for axis, pair in enumerate(zip(data, indices, strict=False))
    ]
    return len(runs(roles)) > MOST_AXES


def _takes_diagonal_of_too_many(einsum: ir.Node) -> bool:
    return any(len(labels) > MOST_AXES and len(set(labels)) < len(labels) for labels in equation(einsum).operands)


def _reduces_too_many_in_cudnn(node: ir.Node) -> bool:
    """ReduceSum has a kernel of its own, and so has a search along the last axis."""
    last = (rank(node.inputs[0]) or 0) - 1
    searches_rows = node.op_type.startswith("Arg") and attribute(node, "axis", 0) in (-1, last)
    return _has_too_many(node) and node.op_type != "ReduceSum" and not searches_rows


def _beyond_eight(ops: str, what: str, when: Callable[[ir.Node], object], example: Example) -> Quirk:
    return Quirk(
        ops,
        f"CUDA cannot {what} more than eight axes",
        Effect.FAILS,
        _CUDA,
        when,
        _TARRAY,
        TOO_MANY_AXES,
        limit=(Limit.AXES, MOST_AXES),
        example=example,
    )


QUIRKS = [
    _beyond_eight(
        " ".join(BROADCASTING),
        "broadcast over",
        _broadcasts_too_many,
        Example(13, f"({_X}, float[2, 2] z) => (y) {{ y = Add(x, z) }}"),
    ),
    _beyond_eight("Transpose", "transpose", _transposes_too_many, Example(13, f"({_X}) => (y) {{ y = Transpose(x) }}")),
    _beyond_eight(
        "Expand",
        "expand",
        _expands_too_many,
        Example(13, "(float[2, 1, 2, 1, 2, 1, 2, 1, 2] x) => (y) { y = Expand(x, shape) }", shape=[2] * 9),
    ),
    _beyond_eight("Tile", "tile", _tiles_too_many, Example(13, f"({_X}) => (y) {{ y = Tile(x, n) }}", n=[1] * 8 + [2])),
    _beyond_eight("Pad", "pad", _has_too_many, Example(13, f"({_X}) => (y) {{ y = Pad(x, n) }}", n=[0] * 17 + [1])),
    _beyond_eight(
        "NonZero TopK", "search", _has_too_many, Example(13, f"({_X}) => (y, at) {{ y, at = TopK(x, k) }}", k=[1])
    ),
    _beyond_eight(
        "Einsum",
        "take a diagonal of",
        _takes_diagonal_of_too_many,
        Example(13, f'({_X}) => (y) {{ y = Einsum<equation = "...ii->...i">(x) }}'),
    ),
    _beyond_eight(
        "GatherElements ScatterElements Scatter",
        "index",
        _indexes_too_many,
        Example(13, f"({_X}, int64[2, 1, 2, 1, 2, 1, 2, 1, 2] at) => (y) {{ y = GatherElements(x, at) }}", at=[0, 1]),
    ),
    Quirk(
        "Slice",
        "CUDA's Slice leaves its result unwritten beyond eight axes",
        Effect.WRONG,
        _CUDA,
        _has_too_many,
        kind=TOO_MANY_AXES,
        limit=(Limit.AXES, MOST_AXES),
        example=Example(13, f"({_X}) => (y) {{ y = Slice(x, start, end) }}", start=[1], end=[2]),
        basis=Basis.GPU,
    ),
    Quirk(
        " ".join([*REDUCTIONS, "ArgMax", "ArgMin"]),
        "CUDA cannot reduce more than eight axes",
        Effect.FAILS,
        releases("cuda", last="1.27"),
        _has_too_many,
        "cuDNN only supports up to 8-D tensors in reduction",
        TOO_MANY_AXES,
        limit=(Limit.AXES, MOST_AXES),
        example=Example(13, f"({_X}) => (y) {{ y = ReduceMax<axes = [1]>(x) }}"),
    ),
    Quirk(
        " ".join([*REDUCTIONS, "ArgMax", "ArgMin"]),
        "cuDNN cannot reduce more than eight axes",
        Effect.FAILS,
        releases("cuda", first="1.28"),
        _reduces_too_many_in_cudnn,
        "CUDNN_STATUS_NOT_SUPPORTED",
        TOO_MANY_AXES,
        limit=(Limit.AXES, MOST_AXES),
        example=Example(13, f"({_X}) => (y) {{ y = ReduceL1(x) }}"),
        basis=Basis.GPU,
    ),
    Quirk(
        "BatchNormalization InstanceNormalization",
        "CUDA's normalizations take at most three spatial axes",
        Effect.FAILS,
        _CUDA,
        lambda node: _exceeds(5)(node) and (node.op_type == "BatchNormalization" or fixed(node, 0, 0) in (1, None)),
        "Input dim size should be < 6 for BatchNorm",
        example=Example(
            13, "(float[1, 3, 2, 2, 2, 2] x) => (y) <float[3] g, float[3] b> { y = InstanceNormalization(x, g, b) }"
        ),
    ),
    Quirk(
        "Resize",
        "CUDA's Resize takes at most five axes",
        Effect.FAILS,
        _CUDA,
        _exceeds(5),
        "TArray size must be within range [0, 10]",
        example=Example(13, '(float[1, 2, 2, 2, 2, 2] x) => (y) { y = Resize(x, "", by) }', by=[1.0] * 5 + [2.0]),
    ),
    Quirk(
        "Upsample",
        "CUDA's Upsample takes at most four axes, and interpolates only two or four",
        Effect.FAILS,
        _CUDA,
        lambda node: _exceeds(4)(node) or (attribute(node, "mode") == "linear" and rank(node.inputs[0]) == 3),
        "Unsupported rank by the Upsample CUDA kernel",
        example=Example(9, "(float[1, 2, 2, 2, 2] x) => (y) { y = Upsample(x, by) }", by=[1.0] * 4 + [2.0]),
    ),
]
