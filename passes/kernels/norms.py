"""Operators that divide by, or return, a norm."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, options
from onnxfix.graph.terms import Term, operands
from onnxfix.passes.kernels.windows import sum_along
from onnxfix.rewrite import Unsupported, rewrites
from onnxfix.targets.ort.quirks.operands import fixed, has_one_pixel, reduced_axes


def power(x: Term, p: int) -> Term:
    if p < 1:
        raise Unsupported(f"there is no norm with p={p}")
    return x.Abs() if p == 1 else x * x if p == 2 else x.Abs().Pow(x.like(p))


def root(x: Term, p: int) -> Term:
    return x if p == 1 else x.Sqrt() if p == 2 else x.Pow(x.like(1 / p))


def _norm(x: Term, axes: list[int], p: int) -> Term:
    return root(power(x, p).ReduceSum(axes), p)


@rewrites("GlobalLpPool", opset=22)
def global_lp_pool_by_sum(op: Builder, node: ir.Node) -> ir.Value:
    """Write GlobalLpPool as the root of a sum of powers.

    CUDA has no kernel for it, so the whole feature map would be copied to the CPU.
    """
    (x,) = operands(op, node, 1)
    if x.rank < 3:
        raise Unsupported("its input has no spatial axis")
    return _norm(x.widened(), list(range(2, x.rank)), options(node, p=2).p).to(x.dtype).value


@rewrites("LpNormalization", opset=22)
def lp_normalization_by_sum(op: Builder, node: ir.Node) -> ir.Value:
    """Write LpNormalization as a division by the norm. A vector of zeros stays zero.

    Only recent releases have it on CUDA. In the others it runs on the CPU, between two copies.
    """
    (x,) = operands(op, node, 1)
    given = options(node, axis=-1, p=2)
    wide: Term = x.widened()
    norm = _norm(wide, [given.axis], given.p)
    return (wide / norm.Equal(0).Where(1, norm)).to(x.dtype).value


@rewrites("ReduceL1", "ReduceL2")
def norm_of_magnitudes(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Put an Abs before the norm.

    CUDA's reductions copy an axis of one element with its sign, and a dynamic axis can be that short.
    """
    x, _ = operands(op, node, 2)
    if None in (fixed(node, 0, axis) for axis in reduced_axes(node) or ()):
        yield op.like(node, [x.Abs(), *node.inputs[1:]])[0]


@rewrites("LRN", opset=18)
def lrn_by_slices(op: Builder, node: ir.Node) -> ir.Value:
    """Write LRN with a sum over shifted slices of the channels.

    ONNX Runtime's LRN takes only 4-D input and an odd size, where the standard allows any.
    """
    (x,) = operands(op, node, 1)
    given = options(node, alpha=1e-4, beta=0.75, bias=1.0, size=1)
    wide: Term = x.widened()
    others = [0] * (x.rank - 2)
    squares = (wide * wide).Pad([0, (given.size - 1) // 2, *others, 0, given.size // 2, *others])
    energy: Term = given.bias + sum_along(squares, 1, given.size) * (given.alpha / given.size)
    return (wide / energy.Pow(wide.like(given.beta))).to(x.dtype).value


@rewrites("BatchNormalization", opset=18)
def batch_statistics_by_mean(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Work out the statistics of a BatchNormalization in training mode with ReduceMean.

    It fires on a model that was exported in training mode, which CUDA's kernel refuses. The model goes on using the
    batch's own statistics.
    """
    given = options(node, epsilon=1e-5, momentum=0.9, training_mode=0)
    if not given.training_mode:
        return
    x, scale, bias, *running = operands(op, node, 5)
    wide: Term = x.widened()
    axes = [0, *range(2, x.rank)]
    mean = wide.ReduceMean(axes)
    centred = wide - mean
    variance = (centred * centred).ReduceMean(axes)
    gain, shift = (term.to(wide.dtype).along(1, x.rank) for term in (scale, bias))
    y = centred / (variance + given.epsilon).Sqrt() * gain + shift
    if 0 in x.sizes:  # the statistics of nothing, where ReduceMean gives 0
        mean = variance = wide.like(math.nan)
    updated = [
        (old.to(wide.dtype) * given.momentum + new.Reshape([-1]) * (1 - given.momentum)).to(old.dtype).value
        for old, new in zip(running, (mean, variance), strict=True)
    ]
    yield [y.to(x.dtype).value, *updated]


@rewrites("BatchNormalization", opset=18)
def batch_norm_by_arithmetic(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write BatchNormalization as a Sub, a Mul and an Add for each channel.

    It fires where cuDNN refuses the shape, as it does a batch of more than 65,535 or no elements at all.
    """
    given = options(node, epsilon=1e-5, momentum=0.9, training_mode=0)
    if not given.training_mode:
        x, *parameters = operands(op, node, 5)
        wide: Term = x.widened()
        scale, bias, mean, variance = (term.to(wide.dtype).along(min(1, x.rank - 1), x.rank) for term in parameters)
        yield ((wide - mean) * (scale / (variance + given.epsilon).Sqrt()) + bias).to(x.dtype).value


@rewrites("InstanceNormalization", opset=22)
def normalize_single_pixel(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Replace the InstanceNormalization of a single pixel, which is its own mean, by the bias.

    For a batch, CUDA starts from cuDNN's unbiased variance, which is 0 / 0 for one pixel.
    """
    if has_one_pixel(node):
        x, _, bias = operands(op, node, 3)
        yield (x - x + bias.along(1, x.rank)).value  # a NaN stays one
