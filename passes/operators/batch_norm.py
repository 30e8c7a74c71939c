"""Rewrites for BatchNormalization and InstanceNormalization."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, options
from onnxfix.graph.terms import Term, operands
from onnxfix.legality.conditions.operands import has_one_pixel
from onnxfix.rewrite import rewrites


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
    if 0 in x.sizes:  # an empty batch has NaN statistics, but ReduceMean gives 0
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
        yield (x - x + bias.along(1, x.rank)).value  # x - x propagates NaN
