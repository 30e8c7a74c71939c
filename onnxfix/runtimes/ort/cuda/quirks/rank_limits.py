"""The highest ranks that CUDA's kernels and cuDNN take. Some kernels first merge the axes that they treat alike."""

from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, same_size
from onnxfix.graph.axes import Shape, aligned, broadcast_runs, runs
from onnxfix.graph.einsum_equations import equation
from onnxfix.graph.folded import folded_constant
from onnxfix.graph.limits import Limit
from onnxfix.legality.conditions.axes import BROADCASTING, REDUCTIONS
from onnxfix.legality.conditions.operands import fixed
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import TOO_MANY_AXES
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.releases import releases

_MOST_AXES = 8
_TARRAY_ERROR = "TArray size must be within range [0, 8]"
_NINE_AXES = "float[2, 2, 2, 2, 2, 2, 2, 2, 2] x"


def _has_rank_above(node: ir.Node, most: int) -> bool:
    return (rank(node.inputs[0]) or 0) > most


def _has_too_many_axes(node: ir.Node) -> bool:
    return _has_rank_above(node, _MOST_AXES)


def _count_axes_above_one(shape: Shape) -> int:
    return sum(size != 1 for size in shape)


def _broadcasts_too_many(node: ir.Node) -> bool:
    """The kernel has paths with no rank limit for scalars, equal shapes, and a vector as the second of two operands."""
    if (rank(node.outputs[0]) or 0) <= _MOST_AXES:
        return False
    shapes = [dims(value) or () for value in node.inputs]
    full = [shape for shape in shapes if _count_axes_above_one(shape)]
    if len(shapes) == 2 and shapes[0] == dims(node.outputs[0]) and _count_axes_above_one(shapes[1]) == 1:
        return False
    if node.op_type == "Where" or len(shapes) > 2:
        full.append(dims(node.outputs[0]) or ())
    return len(set(full)) > 1


def _transposes_too_many(node: ir.Node) -> bool:
    shape = dims(node.inputs[0]) or ()
    long = [axis for axis, size in enumerate(shape) if size != 1]
    order = [long.index(axis) for axis in attribute(node, "perm") or reversed(range(len(shape))) if axis in long]
    return len(runs([axis - position for position, axis in enumerate(order)])) > _MOST_AXES


def _expands_too_many(node: ir.Node) -> bool:
    before, after = dims(node.inputs[0]), dims(node.outputs[0])
    return before is not None and after is not None and len(broadcast_runs(aligned([before, after]))) > _MOST_AXES


def _tiles_too_many(node: ir.Node) -> bool:
    """The kernel has paths with no rank limit for copies of the whole tensor, or of each slice of its first axis."""
    if not _has_too_many_axes(node) or (repeats := folded_constant(node.inputs[1])) is None:
        return _has_too_many_axes(node)
    last = max((axis for axis, count in enumerate(repeats.flat) if count != 1), default=0)
    return last > 1 and _count_axes_above_one((dims(node.inputs[0]) or ())[:last]) > 0


def _indexes_too_many(node: ir.Node) -> bool:
    data, indices = (dims(value) or () for value in node.inputs[:2])
    if len(data) <= _MOST_AXES:
        return False
    chosen = attribute(node, "axis", 0) % len(data)
    roles = [
        axis if axis == chosen or not same_size(*pair) else None if pair[0] == 1 else "whole"
        for axis, pair in enumerate(zip(data, indices, strict=False))
    ]
    return len(runs(roles)) > _MOST_AXES


def _takes_diagonal_of_too_many(einsum: ir.Node) -> bool:
    return any(len(labels) > _MOST_AXES and len(set(labels)) < len(labels) for labels in equation(einsum).operands)


def _reduces_too_many_in_cudnn(node: ir.Node) -> bool:
    """ReduceSum does not use cuDNN, and neither do ArgMax and ArgMin along the last axis."""
    last = (rank(node.inputs[0]) or 0) - 1
    searches_rows = node.op_type.startswith("Arg") and attribute(node, "axis", 0) in (-1, last)
    return _has_too_many_axes(node) and node.op_type != "ReduceSum" and not searches_rows


def _fails_beyond_eight_axes(ops: str, what: str, when: Callable[[ir.Node], object], example: Example) -> Quirk:
    return Quirk(
        ops,
        f"CUDA cannot {what} more than eight axes",
        Effect.FAILS,
        releases("cuda"),
        when,
        _TARRAY_ERROR,
        TOO_MANY_AXES,
        limit=(Limit.AXES, _MOST_AXES),
        example=example,
    )


QUIRKS = [
    _fails_beyond_eight_axes(
        " ".join(BROADCASTING),
        "broadcast over",
        _broadcasts_too_many,
        Example(13, f"({_NINE_AXES}, float[2, 2] z) => (y) {{ y = Add(x, z) }}"),
    ),
    _fails_beyond_eight_axes(
        "Transpose", "transpose", _transposes_too_many, Example(13, f"({_NINE_AXES}) => (y) {{ y = Transpose(x) }}")
    ),
    _fails_beyond_eight_axes(
        "Expand",
        "expand",
        _expands_too_many,
        Example(13, "(float[2, 1, 2, 1, 2, 1, 2, 1, 2] x) => (y) { y = Expand(x, shape) }", shape=[2] * 9),
    ),
    _fails_beyond_eight_axes(
        "Tile", "tile", _tiles_too_many, Example(13, f"({_NINE_AXES}) => (y) {{ y = Tile(x, n) }}", n=[1] * 8 + [2])
    ),
    _fails_beyond_eight_axes(
        "Pad", "pad", _has_too_many_axes, Example(13, f"({_NINE_AXES}) => (y) {{ y = Pad(x, n) }}", n=[0] * 17 + [1])
    ),
    _fails_beyond_eight_axes(
        "NonZero TopK",
        "search",
        _has_too_many_axes,
        Example(13, f"({_NINE_AXES}) => (y, at) {{ y, at = TopK(x, k) }}", k=[1]),
    ),
    _fails_beyond_eight_axes(
        "Einsum",
        "take a diagonal of",
        _takes_diagonal_of_too_many,
        Example(13, f'({_NINE_AXES}) => (y) {{ y = Einsum<equation = "...ii->...i">(x) }}'),
    ),
    _fails_beyond_eight_axes(
        "GatherElements ScatterElements Scatter",
        "index",
        _indexes_too_many,
        Example(
            13, f"({_NINE_AXES}, int64[2, 1, 2, 1, 2, 1, 2, 1, 2] at) => (y) {{ y = GatherElements(x, at) }}", at=[0, 1]
        ),
    ),
    Quirk(
        "Slice",
        "CUDA's Slice leaves its result unwritten beyond eight axes",
        Effect.WRONG,
        releases("cuda"),
        _has_too_many_axes,
        kind=TOO_MANY_AXES,
        limit=(Limit.AXES, _MOST_AXES),
        example=Example(13, f"({_NINE_AXES}) => (y) {{ y = Slice(x, start, end) }}", start=[1], end=[2]),
        basis=Basis.GPU,
    ),
    Quirk(
        " ".join([*REDUCTIONS, "ArgMax", "ArgMin"]),
        "CUDA cannot reduce more than eight axes",
        Effect.FAILS,
        releases("cuda", last="1.27"),
        _has_too_many_axes,
        "cuDNN only supports up to 8-D tensors in reduction",
        TOO_MANY_AXES,
        limit=(Limit.AXES, _MOST_AXES),
        example=Example(13, f"({_NINE_AXES}) => (y) {{ y = ReduceMax<axes = [1]>(x) }}"),
    ),
    Quirk(
        " ".join([*REDUCTIONS, "ArgMax", "ArgMin"]),
        "cuDNN cannot reduce more than eight axes",
        Effect.FAILS,
        releases("cuda", first="1.28"),
        _reduces_too_many_in_cudnn,
        "CUDNN_STATUS_NOT_SUPPORTED",
        TOO_MANY_AXES,
        limit=(Limit.AXES, _MOST_AXES),
        example=Example(13, f"({_NINE_AXES}) => (y) {{ y = ReduceL1(x) }}"),
        basis=Basis.GPU,
    ),
    Quirk(
        "BatchNormalization InstanceNormalization",
        "CUDA's normalizations take at most three spatial axes",
        Effect.FAILS,
        releases("cuda"),
        lambda node: (
            _has_rank_above(node, 5) and (node.op_type == "BatchNormalization" or fixed(node, 0, 0) in (1, None))
        ),
        "Input dim size should be < 6 for BatchNorm",
        example=Example(
            13, "(float[1, 3, 2, 2, 2, 2] x) => (y) <float[3] g, float[3] b> { y = InstanceNormalization(x, g, b) }"
        ),
    ),
    Quirk(
        "Resize",
        "CUDA's Resize takes at most five axes",
        Effect.FAILS,
        releases("cuda"),
        lambda node: _has_rank_above(node, 5),
        "TArray size must be within range [0, 10]",
        example=Example(13, '(float[1, 2, 2, 2, 2, 2] x) => (y) { y = Resize(x, "", by) }', by=[1.0] * 5 + [2.0]),
    ),
    Quirk(
        "Upsample",
        "CUDA's Upsample takes at most four axes, and interpolates only two or four",
        Effect.FAILS,
        releases("cuda"),
        lambda node: _has_rank_above(node, 4) or (attribute(node, "mode") == "linear" and rank(node.inputs[0]) == 3),
        "Unsupported rank by the Upsample CUDA kernel",
        example=Example(9, "(float[1, 2, 2, 2, 2] x) => (y) { y = Upsample(x, by) }", by=[1.0] * 4 + [2.0]),
    ),
]
