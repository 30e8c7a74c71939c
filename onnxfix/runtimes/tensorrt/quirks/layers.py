"""The attributes, ranks and outputs that TensorRT's importers and layers lack."""

import onnx_ir as ir

from onnxfix.graph import attribute, dim, dims, rank
from onnxfix.legality.conditions.operands import has_one_pixel, operand
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import NEEDS_PLUGIN
from onnxfix.runtimes.ort.quirks.sampling import interpolated_axes
from onnxfix.runtimes.tensorrt.quirks.common import has_rank, misread, refused

_IMAGE = "float[1, 2, 5, 5] x"
_REDUCTIONS = " ".join(f"Reduce{name}" for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split())
_TRANSFORMATIONS = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
_INTERPOLATED_AXES = {"linear": 3, "cubic": 2}  # the last ones
_RECURRENCE = "(float[3, 1, 4] x) => (y, h) <float[1, {0}, 4] w, float[1, {0}, 2] r> {{ y, h = {1}(x, w, r) }}"


def _has_further_outputs(node: ir.Node) -> bool:
    return any(value.name != "" for value in node.outputs[1:])


def _slices_leading_axes(node: ir.Node) -> bool:
    starts = dims(operand(node, 1)) if operand(node, 3) is None else None
    return bool(starts) and starts != (rank(node.inputs[0]),) and rank(node.inputs[0]) is not None


def _has_unusual_resize(node: ir.Node) -> bool:
    return bool(
        attribute(node, "antialias")
        or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
        or attribute(node, "coordinate_transformation_mode", "half_pixel") not in _TRANSFORMATIONS
    )


def _interpolates_leading_axes(node: ir.Node) -> bool:
    count = rank(node.inputs[0]) or 0
    return any(
        count - axis > _INTERPOLATED_AXES.get(attribute(node, "mode"), count) for axis in interpolated_axes(node)
    )


def _scatters_more_than_the_data(node: ir.Node) -> bool:
    pairs = zip(dims(node.inputs[0]) or (), dims(node.inputs[1]) or (), strict=False)
    return any(isinstance(data, int) and isinstance(indices, int) and indices > data for data, indices in pairs)


def _has_unusual_lrn(node: ir.Node) -> bool:
    size, beta = attribute(node, "size"), attribute(node, "beta", 0.75)
    return size % 2 == 0 or size > 15 or beta < 0.01 or rank(node.inputs[0]) not in (None, 4)


def _broadcasts_rotations(node: ir.Node) -> bool:
    x, by_token = dims(node.inputs[0]), dims(operand(node, 3) or node.inputs[1])
    return bool(x and by_token and by_token[0] == 1 and x[0] != 1)


def _differs_by_direction(node: ir.Node) -> bool:
    lists = (attribute(node, name, []) for name in ("activations", "activation_alpha", "activation_beta"))
    is_both = attribute(node, "direction") == "bidirectional"
    return is_both and any(listed[: len(listed) // 2] != listed[len(listed) // 2 :] for listed in lists)


QUIRKS = [
    refused(
        "LayerNormalization MaxPool",
        "gives only the first output of LayerNormalization and MaxPool",
        _has_further_outputs,
        Example(17, "(float[2, 4] x) => (y, mean) <float[4] gain> { y, mean = LayerNormalization(x, gain) }"),
    ),
    refused(
        "LpNormalization LpPool",
        "has only the norms of p=1 and p=2",
        lambda node: attribute(node, "p", 2) not in (1, 2),
        Example(13, f"({_IMAGE}) => (y) {{ y = LpPool<kernel_shape = [2, 2], p = 3>(x) }}"),
    ),
    refused(
        "MatMul",
        "multiplies no vector by a batch of matrices",
        lambda node: rank(node.inputs[0]) == 1 and (rank(node.inputs[1]) or 0) > 2,
        Example(13, "(float[4] x, float[2, 4, 3] w) => (y) { y = MatMul(x, w) }"),
    ),
    refused(
        "Slice",
        "needs the axes of a Slice that does not cut them all",
        _slices_leading_axes,
        Example(13, "(float[4, 4] x) => (y) { y = Slice(x, starts, ends) }", starts=[1], ends=[3]),
    ),
    refused(
        "Resize",
        "resizes without antialias, keep_aspect_ratio_policy, half_pixel_symmetric and tf_crop_and_resize",
        _has_unusual_resize,
        Example(18, f'({_IMAGE}) => (y) {{ y = Resize<mode = "linear", antialias = 1>(x, , , to) }}', to=[1, 2, 3, 3]),
    ),
    refused(
        "Resize Upsample",
        "interpolates only the last three axes linearly, and the last two cubically",
        _interpolates_leading_axes,
        Example(13, f'({_IMAGE}) => (y) {{ y = Resize<mode = "linear">(x, , scales) }}', scales=[2.0, 1, 1, 1]),
    ),
    refused(
        "GridSample",
        "samples only images and volumes",
        lambda node: rank(node.inputs[0]) not in (None, 4, 5),
        Example(20, "(float[1, 1, 3] x, float[1, 2, 1] grid) => (y) { y = GridSample(x, grid) }"),
    ),
    refused(
        "ScatterElements ScatterND",
        "has no scatter with a reduction, short of a plugin",
        lambda node: attribute(node, "reduction", "none") != "none",
        Example(
            16, '(float[4] x, int64[3, 1] at, float[3] new) => (y) { y = ScatterND<reduction = "add">(x, at, new) }'
        ),
        kind=NEEDS_PLUGIN,
    ),
    refused(
        "Scatter ScatterElements",
        "scatters no more elements along an axis than the data has",
        _scatters_more_than_the_data,
        Example(13, "(float[4] x, int64[5] at, float[5] new) => (y) { y = ScatterElements(x, at, new) }", new=1),
    ),
    refused(
        "BatchNormalization",
        "has no BatchNormalization in training mode",
        lambda node: attribute(node, "training_mode") or _has_further_outputs(node),
        Example(
            15,
            f"({_IMAGE}) => (y, m, v) <float[2] k> "
            "{ y, m, v = BatchNormalization<training_mode = 1>(x, k, k, k, k) }",
        ),
    ),
    refused(
        "InstanceNormalization",
        "builds no InstanceNormalization of a single pixel",
        has_one_pixel,
        Example(13, "(float[2, 3, 1, 1] x) => (y) <float[3] k> { y = InstanceNormalization(x, k, k) }"),
    ),
    refused(
        "BatchNormalization",
        "has no BatchNormalization with statistics for each position",
        lambda node: (rank(node.inputs[1]) or 0) > 1,
        Example(7, "(float[2, 3, 2] x) => (y) <float[3, 2] k> { y = BatchNormalization<spatial = 0>(x, k, k, k, k) }"),
    ),
    refused(
        "LRN",
        "takes LRN only of images, with an odd size up to 15 and a beta from 0.01",
        _has_unusual_lrn,
        Example(13, f"({_IMAGE}) => (y) {{ y = LRN<size = 17>(x) }}"),
    ),
    refused(
        "ArgMax ArgMin Hardmax LogSoftmax Softmax",
        "searches and normalizes no vectors",
        has_rank(1),
        Example(13, "(float[4] x) => (y) { y = Softmax(x) }"),
    ),
    refused(
        _REDUCTIONS,
        "reduces no scalars",
        has_rank(0),
        Example(13, "(float x) => (y) { y = ReduceSum(x) }"),
    ),
    refused(
        "GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization",
        "needs a spatial axis for a global pool or a normalization of groups",
        has_rank(2),
        Example(21, "(float[2, 4] x) => (y) <float[4] k> { y = GroupNormalization<num_groups = 2>(x, k, k) }"),
    ),
    refused(
        "Einsum",
        "reads only lowercase letters in Einsum",
        lambda node: (equation := attribute(node, "equation")) != equation.lower(),
        Example(13, '(float[2, 3] x) => (y) { y = Einsum<equation = "iJ->Ji">(x) }'),
    ),
    refused(
        "Mod",
        "takes Mod of floats only with fmod=1",
        lambda node: not attribute(node, "fmod") and (dtype := node.outputs[0].dtype) and dtype.is_floating_point(),
        Example(13, "(float[2] x, float[2] z) => (y) { y = Mod(x, z) }"),
    ),
    refused(
        "RotaryEmbedding",
        "does not broadcast RotaryEmbedding's tables over the batch",
        _broadcasts_rotations,
        Example(23, "(float[2, 2, 3, 8] x, float[1, 3, 4] table) => (y) { y = RotaryEmbedding(x, table, table) }"),
    ),
    refused(
        "STFT",
        "takes STFT only of real signals",
        lambda node: rank(node.inputs[0]) == 3 and dim(node.inputs[0], 2) != 1,
        Example(17, "(float[1, 8, 2] x) => (y) <float[4] w> { y = STFT<onesided = 0>(x, step, w) }", step=2),
    ),
    misread(
        "GRU LSTM RNN",
        "ignores layout=1",
        lambda node: attribute(node, "layout"),
        Example(14, _RECURRENCE.format(2, "RNN<hidden_size = 2, layout = 1>")),
    ),
    refused(
        "GRU LSTM RNN",
        "needs a recurrent layer's hidden_size stated",
        lambda node: attribute(node, "hidden_size") is None,
        Example(14, _RECURRENCE.format(6, "GRU")),
    ),
    refused(
        "GRU LSTM RNN",
        "has no input_forget, and wants the same activations in both directions",
        lambda node: attribute(node, "input_forget") or _differs_by_direction(node),
        Example(14, _RECURRENCE.format(8, "LSTM<hidden_size = 2, input_forget = 1>")),
    ),
]
