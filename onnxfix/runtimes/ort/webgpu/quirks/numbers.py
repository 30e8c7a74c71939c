"""What WebGPU's kernels for standard operators compute wrongly."""

import math

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, constant, dims, op_name, rank, type_name
from onnxfix.graph.chains import producers, readers
from onnxfix.graph.einsum_equations import equation
from onnxfix.graph.windows import window_axes
from onnxfix.legality.conditions.operands import fixed, operand, reduced_axes
from onnxfix.legality.conditions.slices import may_step_back_from_within
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import CONV_CHANNELS
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Quirk
from onnxfix.runtimes.ort.quirks.means import is_in_layer_norm
from onnxfix.runtimes.ort.quirks.sampling import interpolated_axes, may_scale_to_the_same_size
from onnxfix.runtimes.ort.quirks.standard import reduces_no_axis
from onnxfix.runtimes.ort.releases import releases

_WEBGPU = releases("webgpu")
_MOST_HALVES = 256  # so many of the brightest pixels add up to the largest float16
_LAST_WHOLE_HALF = 2048  # float16 skips integers beyond it
_ROOT_MEAN_SQUARE = ("Pow", "ReduceMean", "Add", "Sqrt")


def _broadcasts_a_label(einsum: ir.Node) -> bool | Avoid:
    sizes: dict[str, set[object]] = {}
    for labels, value in zip(equation(einsum).operands, einsum.inputs, strict=False):
        for label, size in zip(labels, dims(value) or (), strict=False):
            sizes.setdefault(label, set()).add(size)
    if any(1 in seen and len(seen) > 1 for seen in sizes.values()):
        return True
    vary_apart = any(len(seen - {None}) > 1 for seen in sizes.values())
    return vary_apart and Avoid("a size of 1 in one operand where another has more")


def _reads_channels_in_threes(conv: ir.Node) -> bool:
    """That shader divides the channel by 4, so it is right only for an image of three. A pointwise Conv is a MatMul."""
    outputs, channels = fixed(conv, 1, 0), fixed(conv, 1, 1)
    if not (outputs and channels) or rank(conv.inputs[1]) not in (3, 4) or attribute(conv, "group", 1) != 1:
        return False
    axes = window_axes(conv)
    is_pointwise = bool(axes) and all(axis.kernel == axis.stride == 1 and not any(axis.pads) for axis in axes)
    return channels > 3 and channels % 3 == 0 and channels % 4 != 0 and outputs % 4 == 0 and not is_pointwise


def _counts_beyond_halves(deconv: ir.Node) -> bool:
    axes = window_axes(deconv)
    is_long = (axis.size is None or (axis.size - 1) * axis.stride + axis.extent > _LAST_WHOLE_HALF for axis in axes)
    return type_name(deconv.inputs[0]) == "float16" and (not axes or any(is_long))


def _wraps_what_it_crops(pad: ir.Node) -> bool:
    amounts = constant(operand(pad, 1))
    return attribute(pad, "mode") == "wrap" and amounts is not None and amounts.min(initial=0) < 0


def _sums_many_halves(node: ir.Node) -> bool:
    if type_name(node.inputs[0]) != "float16" or is_in_layer_norm(node):
        return False
    if node.op_type == "AveragePool":
        return bool(math.prod(attribute(node, "kernel_shape")) >= _MOST_HALVES)
    axes = list(range(2, rank(node.inputs[0]) or 3)) if node.op_type == "GlobalAveragePool" else reduced_axes(node)
    return axes is None or math.prod(fixed(node, 0, axis) or math.inf for axis in axes) >= _MOST_HALVES


def _is_in_root_mean_square(node: ir.Node) -> bool:
    """The steps around a mean that has to be widened, between which the squares would overflow all the same."""
    place = _ROOT_MEAN_SQUARE.index(node.op_type)
    found = [reader for reader in readers(node) if op_name(reader) == "ReduceMean"] if place == 0 else [node]
    for name in reversed(_ROOT_MEAN_SQUARE[1:place]):
        found = [source for step in found for source in producers(step) if op_name(source) == name]
    return any(_sums_many_halves(mean) and "Pow" in map(op_name, producers(mean)) for mean in found)


QUIRKS = [
    Quirk(
        "Slice",
        "WebGPU's Slice starts a negative step at the end of the axis, whatever it is told",
        Effect.WRONG,
        _WEBGPU,
        may_step_back_from_within,
        example=Example(13, "(float[5] x) => (y) { y = Slice(x, s, e, a, t) }", s=[3], e=[0], a=[0], t=[-1]),
    ),
    Quirk(
        "Resize",
        "WebGPU's Resize takes the last two of four axes for the image",
        Effect.WRONG,
        _WEBGPU,
        lambda node: rank(node.inputs[0]) == 4 and 1 in interpolated_axes(node),
        example=Example(13, '(float[1, 3, 3, 2] x) => (y) { y = Resize<mode = "linear">(x, "", s) }', s=[1.0, 2, 2, 1]),
    ),
    Quirk(
        "Resize",
        "WebGPU's Resize resamples an image whose scales leave its size as it is, where the CPU copies it",
        Effect.WRONG,
        _WEBGPU,
        may_scale_to_the_same_size,
        example=Example(
            13,
            '(float[4, 4] x) => (y) { y = Resize<mode = "linear">(x, "", s) }',
            s=[1.2, 1.2],
            x=range(16),
            y=range(16),
        ),
    ),
    Quirk(
        "Einsum",
        "WebGPU's Einsum does not broadcast",
        Effect.WRONG,
        _WEBGPU,
        _broadcasts_a_label,
        example=Example(13, '(float[1, 3] a, float[2, 3] b) => (y) { y = Einsum<equation = "bi,bi->b">(a, b) }'),
    ),
    Quirk(
        "Pad",
        "WebGPU's Pad wraps around elements that it has cropped",
        Effect.WRONG,
        _WEBGPU,
        _wraps_what_it_crops,
        example=Example(19, '(float[5] x) => (y) { y = Pad<mode = "wrap">(x, p) }', p=[2, -2]),
    ),
    Quirk(
        "ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare",
        "WebGPU's reduction over no axis is a copy",
        Effect.WRONG,
        _WEBGPU,
        reduces_no_axis,
        example=Example(18, "(float[3] x) => (y) { y = ReduceSumSquare<noop_with_empty_axes = 1>(x) }"),
    ),
    Quirk(
        "ReduceLogSumExp",
        "WebGPU's ReduceLogSumExp overflows, in float32 from 89 on",
        Effect.WRONG,
        _WEBGPU,
        example=Example(13, "(float[3] x) => (y) { y = ReduceLogSumExp(x) }", x=[100, 101, 99]),
    ),
    Quirk(
        "AveragePool GlobalAveragePool ReduceL2 ReduceMean",
        "WebGPU adds float16 in float16, so the sum behind a mean or a norm overflows",
        Effect.WRONG,
        _WEBGPU,
        _sums_many_halves,
        example=Example(13, "(float16[1, 1, 32, 32] x) => (y) { y = GlobalAveragePool(x) }", x=100),
    ),
    Quirk(
        "Pow Add Sqrt",
        "WebGPU does not fuse this RMS norm, whose squares overflow in float16",
        Effect.WRONG,
        _WEBGPU,
        lambda node: type_name(node.inputs[0]) == "float16" and _is_in_root_mean_square(node),
        example=Example(
            13,
            "(float16[1, 256] x) => (y) "
            "{ p = Pow(x, two) m = ReduceMean(p) a = Add(m, two) r = Sqrt(a) y = Div(x, r) }",
            x=300,
            two=np.float16(2),
            y=1,
        ),
    ),
    Quirk(
        "Conv com.microsoft::FusedConv",
        "WebGPU's Conv reads the wrong channels if their number is a multiple of 3 above 3, and none of 4",
        Effect.WRONG,
        _WEBGPU,
        _reads_channels_in_threes,
        kind=CONV_CHANNELS,
        example=Example(13, "(float[1, 9, 16] x) => (y) <float[8, 9, 3] w> { y = Conv(x, w) }"),
    ),
    Quirk(
        "ConvTranspose",
        "WebGPU's ConvTranspose computes positions in float16, and is wrong beyond the 2,048th",
        Effect.WRONG,
        _WEBGPU,
        _counts_beyond_halves,
        example=Example(
            13, "(float16[1, 2, t] x) => (y) <float16[2, 2, 4] w> { y = ConvTranspose<strides = [2]>(x, w) }", t=1500
        ),
    ),
]
