"""Decompositions of LayerNormalization, RMSNormalization, GroupNormalization and MeanVarianceNormalization.

They are numerically stable, and use the patterns that ONNX Runtime fuses again where that fusion is safe.
"""

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, dims, inputs, need_dtype, need_rank, options, wants
from onnxfix.graph.terms import Term, front_axis
from onnxfix.legality.conditions.reductions import has_long_rows
from onnxfix.rewrite import rewrites


@rewrites("LayerNormalization", opset=17)
def decompose_layer_norm(op: Builder, node: ir.Node) -> Outputs:
    """Write LayerNormalization as the standard operators that ONNX Runtime fuses again.

    It subtracts the mean before squaring, unlike ONNX's own function body, which is off by 0.2 when the mean is 1000.
    """
    x, scale, bias = inputs(node, 3)
    given = options(node, axis=-1, epsilon=1e-5, stash_type=1)
    axes = trailing_axes(x, given.axis)
    if wants(node, 1) or wants(node, 2):
        axes = [front_axis(x, axis) for axis in axes]
    wide = op.cast(x, ir.DataType.DOUBLE if has_long_rows(node) else working_type(x))
    mean = op.ReduceMean(wide, axes=axes)
    centred = op.Sub(wide, mean)
    squares = op.Mul(centred, centred) if has_long_rows(node) else _square(op, centred, scale, bias)
    deviation = op.Sqrt(op.Add(op.ReduceMean(squares, axes=axes), given.epsilon))
    # With float32 weights after a Cast from float16, 1.16 and 1.17 fuse this into a node that has no CPU kernel.
    y = op.Mul(op.cast(op.Div(centred, deviation), need_dtype(scale)), scale)
    y = y if bias is None else op.Add(y, bias)
    stash = ir.DataType(given.stash_type)
    return y, op.cast(mean, stash), op.cast(op.Reciprocal(deviation), stash)


@rewrites("RMSNormalization", opset=23)
def decompose_rms_norm(op: Builder, node: ir.Node) -> Outputs:
    """Write RMSNormalization as the standard operators that ONNX Runtime fuses again.

    It fires for a target that is older than opset 23, which brought the operator, and for a scale that the kernel
    cannot broadcast.
    """
    x, scale = inputs(node, 2)
    given = options(node, axis=-1, epsilon=1e-5, stash_type=1)
    wide = op.cast(x, working_type(x))
    mean_square = op.ReduceMean(_square(op, wide, scale), trailing_axes(x, given.axis))
    return op.Mul(op.cast(op.Div(wide, op.Sqrt(op.Add(mean_square, given.epsilon))), need_dtype(scale)), scale)


@rewrites("GroupNormalization", opset=21)
def decompose_group_norm(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Normalize each group as one instance, then scale and shift each channel.

    It uses InstanceNormalization where the target has it, and otherwise subtracts the mean before squaring.
    """
    x, scale, bias = inputs(node, 3)
    given = options(node, epsilon=1e-5, num_groups=None, stash_type=1)
    dtype = working_type(x)

    def as_instances(groups: ir.Value) -> ir.Value:
        ones, zeros = (op.const([value] * given.num_groups, dtype) for value in (1, 0))
        return op.InstanceNormalization(groups, ones, zeros, epsilon=given.epsilon)

    def by_moments(groups: ir.Value) -> ir.Value:
        centred = op.Sub(groups, op.ReduceMean(groups, [-1]))
        return op.Div(centred, op.Sqrt(op.Add(op.ReduceMean(op.Mul(centred, centred), [-1]), given.epsilon)))

    def per_channel(values: ir.Value) -> ir.Value:
        return op.Reshape(op.cast(values, dtype), [-1] + [1] * (need_rank(x) - 2))

    for normalize in (as_instances, by_moments):
        wide = Term(op, x).to(dtype)
        groups = wide.regrouped(1, [given.num_groups, math.prod(wide.sizes[1:]) // given.num_groups])
        y = Term(op, normalize(groups.value)).shaped(wide.shape)
        yield op.cast(op.Add(op.Mul(y, per_channel(scale)), per_channel(bias)), need_dtype(x))


@rewrites("MeanVarianceNormalization")
def decompose_mean_variance_norm(op: Builder, node: ir.Node) -> ir.Value:
    """Write MeanVarianceNormalization with ReduceMean, subtracting the mean before squaring.

    Before opset 29, ONNX's own function body subtracts two squares, which loses the variance when the mean is large.
    """
    op.opset = 18  # all versions behave alike, so the node needs no opset conversion
    x, given = Term(op, *inputs(node, 1)), options(node, axes=[0, 2, 3], epsilon=1e-9)
    wide, axes = x.widened(), list(given.axes) or None
    centred = wide - wide.ReduceMean(axes)
    deviation: Term = (centred * centred).ReduceMean(axes).Sqrt()
    y: Term = centred / (deviation + given.epsilon)
    return y.to(x.dtype).value


def _square(op: Builder, x: ir.Value, *weights: ir.Value | None) -> ir.Value:
    """Square with Pow, which ONNX Runtime fuses into a normalization, or with Mul, which it does not.

    Some releases fuse too eagerly: they lose a float64 epsilon, and fail on a weight that has to be broadcast.
    """
    sizes = [(dims(value) or (None,))[-1] for value in weights if value is not None]
    is_safe = x.dtype == ir.DataType.FLOAT and all(isinstance(size, int) and size > 1 for size in sizes)
    return op.Pow(x, op.const(2, x.dtype)) if is_safe else op.Mul(x, x)


def trailing_axes(x: ir.Value, first: int) -> list[int]:
    return list(range(first if first < 0 else first - need_rank(x), 0))


def working_type(x: ir.Value) -> ir.DataType:
    """The type to compute in: float32 at least, because squares overflow float16."""
    return ir.DataType.DOUBLE if need_dtype(x) == ir.DataType.DOUBLE else ir.DataType.FLOAT
