"""Rewrites for Conv, ConvTranspose, DeformConv and Col2Im. A tap is one position of the kernel."""

import math
import operator
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Outputs,
    attribute,
    may_be_empty,
    need_dim,
    need_dtype,
    options,
)
from onnxfix.graph.terms import TO_THE_END, Size, Term, at_least, const, count_to, operands
from onnxfix.graph.windows import WindowAxis
from onnxfix.legality.conditions.windows import is_dilated, skips_the_start
from onnxfix.legality.kinds import CONV_CHANNELS
from onnxfix.passes.operators.sliding_windows import flat, need_window, padded, stated_pads
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("Conv", opset=22)
def explicit_conv_pads(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Spell out the padding that Conv's `auto_pad` stands for, as a Pad if it depends on the input's size.

    ONNX Runtime refuses SAME padding together with dilations, but takes the same amounts as explicit `pads`. With a
    stride larger than the kernel the padding is negative, which cuDNN refuses; a Pad then crops as the CPU does.
    """
    if "auto_pad" not in node.attributes:
        return
    x, *_ = operands(op, node, 3)
    axes = need_window(node)
    if any(map(skips_the_start, axes)) and not is_dilated(node):
        op.caveat("like the newest ONNX Runtime on the CPU, and unlike TensorFlow, it skips the first rows and columns")
        pads = [_signed_pads(axis, x.size(position)) for position, axis in enumerate(axes, start=2)]
    else:
        pads = stated_pads(x, axes)
    if all(isinstance(pad, int) and pad >= 0 for pad in flat(pads)):
        yield op.like(node, pads=flat(pads), auto_pad=None)[0]
    else:
        yield op.like(node, [padded(x, pads).value, *node.inputs[1:]], pads=None, auto_pad=None)[0]


def _signed_pads(axis: WindowAxis, size: Size) -> tuple[Size, Size]:
    """SAME padding that may be negative, split between the two ends as the newest ONNX Runtime does.

    For every other input size, older releases skip one more element.
    """
    total = axis.same_total(size)
    is_negative = int(total < 0) if isinstance(total, int) else (total < 0).to(ir.DataType.INT64)
    doubled = total + is_negative + int(axis.auto_pad == "SAME_LOWER")
    begin = int(doubled / 2) if isinstance(doubled, int) else doubled / 2  # both round towards zero
    return begin, at_least(total - begin, 0)


@rewrites("ConvTranspose", opset=22)
def crop_conv_transpose(op: Builder, node: ir.Node) -> ir.Value:
    """Give ConvTranspose equal pads at both ends, and cut the rest off with a Slice.

    cuDNN pads both ends alike, so CUDA leaves a ConvTranspose with unequal or SAME padding to the CPU.
    """
    axes = need_window(node)
    extras = attribute(node, "output_padding") or [0] * len(axes)
    wanted = (attribute(node, "output_shape") or [None] * len(axes))[-len(axes) :]
    pads = [cropping(*one) for one in zip(axes, extras, wanted, strict=True)]
    if min(map(min, pads)) < 0:
        raise Unsupported("its output is larger than its kernel reaches")
    shared = [min(ends) for ends in pads]
    y = Term(op, op.like(node, pads=shared * 2, auto_pad=None, output_shape=None)[0])
    if all(begin == end for begin, end in pads):
        return y.value
    starts = [begin - min(begin, end) for begin, end in pads]
    ends = [min(begin, end) - end or TO_THE_END for begin, end in pads]
    return y.Slice(starts, ends, list(range(2, 2 + len(axes)))).value


def cropping(axis: WindowAxis, output_padding: int, wanted: int | None) -> tuple[int, int]:
    """How much ConvTranspose cuts from each end of an axis. `wanted` is the axis's entry in `output_shape`."""
    if wanted is None:
        return axis.split(output_padding + axis.extent - axis.stride) if axis.is_same else axis.pads
    if axis.size is None:
        raise Unsupported("its padding follows from output_shape and a size that is only known at run time")
    return axis.split(axis.stride * (axis.size - 1) + output_padding + axis.extent - wanted)


@rewrites("DeformConv", opset=22)
def deform_conv_by_sampling(op: Builder, node: ir.Node) -> ir.Value:
    """Write DeformConv as a GridSample of every tap and a MatMul, in the memory that its own kernel needs.

    Only recent releases have a kernel for DeformConv, so the model does not load in the others.
    """
    x, weights, offsets, bias, mask = (term and term.widened() for term in operands(op, node, 5))
    given = options(node, dilations=[1, 1], group=1, kernel_shape=None, offset_group=1, pads=[0] * 4, strides=[1, 1])
    if x.rank != 4:
        raise Unsupported("onnxfix can only sample two spatial axes for it")
    op.caveat("a NaN or an infinity in its input can reach other outputs than before")
    features, depth, *kernel = (need_dim(weights.value, axis, "weights") for axis in range(4))
    taps, channels = math.prod(kernel), depth * given.group
    rows, columns = offsets.size(2), offsets.size(3)
    offsets = offsets.Reshape([-1, taps, 2, rows, columns])
    coordinates = []
    for axis, count in enumerate((rows, columns)):
        within = [divmod(tap, kernel[1])[axis] * given.dilations[axis] - given.pads[axis] for tap in range(taps)]
        regular = const(op, within).along(0, 3) + (count_to(op, count) * given.strides[axis]).along(1 + axis, 3)
        position = offsets.Gather(const(op, axis), axis=2) + regular.to(x.dtype)
        coordinates.append(((2 * position + 1) / x.like(x.size(2 + axis)) - 1).regrouped(2, [rows * columns, 1]))
    grouped = x.Reshape([-1, channels // given.offset_group, x.size(2), x.size(3)])
    samples = grouped.GridSample(coordinates[1].Concat(coordinates[0], axis=-1))
    if mask is not None:
        samples = samples * mask.Reshape([-1, 1, taps, rows * columns])
    matrices = weights.Reshape([given.group, features // given.group, depth * taps])
    if may_be_empty(x.value):  # old releases' MatMul cannot broadcast over an empty batch
        matrices = matrices.Unsqueeze([0]).Gather(count_to(op, x.size(0)) * 0)
    y: Term = matrices.MatMul(samples.Reshape([-1, given.group, depth * taps, rows * columns]))
    y = y.Reshape([0, features, rows, columns])
    return (y if bias is None else y + bias.along(1, 4)).to(need_dtype(node.inputs[0])).value


@rewrites("Col2Im", opset=18)
def col2im_by_gather(op: Builder, node: ir.Node) -> ir.Value:
    """Write Col2Im, axis by axis, as a Gather of the blocks that cover each position and their sum.

    CUDA has no Col2Im, which PyTorch writes for `fold`, so it would run on the CPU. Gathering needs no scatter that
    adds.
    """
    x, image_shape, block_shape = operands(op, node, 3)
    count = need_dim(image_shape.value, 0, "image_shape")
    given = options(node, dilations=[1] * count, pads=[0] * 2 * count, strides=[1] * count)
    image, kernel = ([shape.element(axis) for axis in range(count)] for shape in (image_shape, block_shape))
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, given.dilations, strict=True)]
    blocks = [(image[i] + sum(given.pads[i::count]) - extents[i]) // given.strides[i] + 1 for i in range(count)]
    paired = [0, *(1 + axis + half for axis in range(count) for half in (0, count))]
    y: Term = x.Reshape([-1, *kernel, *blocks]).Transpose(perm=paired)
    y = y.Reshape([0, *(size * number for size, number in zip(kernel, blocks, strict=True))])
    for axis in range(count):
        positions = count_to(op, image[axis]).Unsqueeze([1]) + given.pads[axis]
        at = _covering_indices(positions, blocks[axis], extents[axis], given.strides[axis], given.dilations[axis])
        with_zero = y.Pad([int(position == count + axis + 2) for position in range(2 * count + 2)])
        y = with_zero.Gather(at, axis=axis + 1).ReduceSum([axis + 2], keepdims=0)
    return y.shaped([x.size(0), x.size(1) // math.prod(kernel), *image]).value


def _covering_indices(positions: Term, blocks: Size, extent: Size, stride: int, dilation: int) -> Term:
    """For each position, the index `tap * blocks + block` of every element that is added to it, padded with -1."""
    block = positions // stride - count_to(positions.op, (extent + stride - 1) // stride)
    offset = positions - block * stride
    lands = (block > -1) & (block < blocks) & (offset < extent) & (offset % dilation).Equal(0)
    return lands.Where(offset // dilation * blocks + block, -1)


@rewrites("Conv", opset=22)
def ungroup_conv(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Give the filters zeros for the channels of the other groups, and convolve without groups.

    WebGPU has groups only for one or two spatial axes. The work grows by the number of groups.
    """
    x, w, bias = operands(op, node, 3)
    if (groups := attribute(node, "group", 1)) > 1 and w.rank > 4:
        op.caveat("an infinity or a NaN also reaches the channels of other groups")
        filters, channels, *taps = w.sizes
        spread = w.shaped([groups, filters // groups, 1, channels * math.prod(taps)])
        dense: Term = spread * w.like(np.eye(groups).reshape(groups, 1, groups, 1))
        yield op.like(node, [x, dense.shaped([filters, groups * channels, *taps]), bias], group=None)[0]


@rewrites("ConvTranspose", opset=22)
def conv_transpose_by_conv(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Put zeros between the input's elements, and convolve that with the mirrored filters.

    WebGPU's ConvTranspose takes only one or two spatial axes, whereas its Conv also takes three.
    """
    x, w, bias = operands(op, node, 3)
    if w.rank != 5:
        return
    if attribute(node, "output_shape") or str(attribute(node, "auto_pad")).startswith("SAME"):
        raise Unsupported("its padding is not stated")
    axes, groups = need_window(node), attribute(node, "group", 1)
    sizes, strides = x.sizes, [axis.stride for axis in axes]
    if max(strides) > 1:
        spaced = x.shaped([sizes[0] * sizes[1], *(size for length in sizes[2:] for size in (length, 1))])
        spaced = spaced.Pad([0] * 8 + [amount for stride in strides for amount in (0, stride - 1)])
        x = spaced.shaped([*sizes[:2], *map(operator.mul, sizes[2:], strides)])
    extra = attribute(node, "output_padding") or [0, 0, 0]
    before = [axis.extent - 1 - axis.pads[0] for axis in axes]
    behind = [axis.extent - axis.stride - axis.pads[1] + more for axis, more in zip(axes, extra, strict=True)]
    channels, filters, *taps = w.sizes
    mirrored = w.shaped([groups, channels // groups, filters, math.prod(taps)]).Slice([-1], [-TO_THE_END], [3], [-1])
    swapped = mirrored.Transpose(perm=[0, 2, 1, 3]).shaped([groups * filters, channels // groups, *taps])
    # The optimizer would fold a Pad with a positive 0.0 into the Conv.
    padded_input = x.Pad([0, 0, *before, 0, 0, *behind], -0.0)
    yield op.Conv(padded_input, swapped, bias, dilations=[axis.dilation for axis in axes], group=groups)


@rewrites("Conv", "com.microsoft::FusedConv", opset=13, only_for=CONV_CHANNELS)
def pad_conv_channels(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Pad the input's and the weight's channels with zeros, to a multiple of four.

    WebGPU's Conv reads the wrong channels if their number is a multiple of three, such as a spectrogram's 129.
    """
    x, w, *_ = operands(op, node, 4)
    if (channels := need_dim(w.value, 1, "weight")) % 4 and attribute(node, "group", 1) == 1:
        pads = [0] * (w.rank + 1) + [-channels % 4] + [0] * (w.rank - 2)
        yield op.like(node, [x.Pad(pads), w.Pad(pads), *node.inputs[2:]])[0]


@rewrites("ConvTranspose", opset=22)
def dilate_filters(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Put zeros between the taps of ConvTranspose's filters, in place of `dilations`.

    TensorRT builds no ConvTranspose that has both strides and dilations.
    """
    x, w, bias = operands(op, node, 3)
    if max(dilations := attribute(node, "dilations") or [1]) > 1:
        op.caveat("an infinity or a NaN also reaches the positions between the taps")
        for axis, dilation in enumerate(dilations, start=2):
            taps = need_dim(w.value, axis, "filters")
            tap, is_between = np.divmod(np.arange((taps - 1) * dilation + 1), dilation)
            w = w.Gather(tap.astype(np.int64), axis=axis) * w.like(is_between == 0).along(axis, len(dilations) + 2)
        yield op.like(node, [x, w, bias], dilations=None, kernel_shape=None)
