"""Quirks that several providers have in GridSample and Resize."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, type_name
from onnxfix.legality.conditions.operands import fixed
from onnxfix.legality.conditions.resize import interpolated_axes, known_scales, scales_to_the_same_size
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Basis, Quirk
from onnxfix.runtimes.ort.releases import ORT, releases


def _has_roi_of_other_type(resize: ir.Node) -> bool:
    is_crop = attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return is_crop and any(type_name(roi) not in (None, "float") for roi in resize.inputs[1:2])


def may_scale_to_the_same_size(node: ir.Node) -> bool | Avoid:
    """Whether the scales may add no pixel. From 1.5 on that takes a single pixel, which is resampled to itself."""
    shape = dims(node.inputs[0]) or ()
    scales = zip(attribute(node, "axes") or range(len(shape)), known_scales(node) or (), strict=False)
    stretched = [(fixed(node, 0, axis) or 2, scale) for axis, scale in scales if scale != 1]
    may_stay = bool(stretched) and all(int(size * scale) == size for size, scale in stretched)
    return scales_to_the_same_size(node) or (may_stay and Avoid("images so small that the scales add no pixel"))


def _has_negative_axes(node: ir.Node) -> bool:
    return any(axis < 0 for axis in attribute(node, "axes", []))


def is_channels_last(node: ir.Node) -> bool:
    changed = interpolated_axes(node)
    return rank(node.inputs[0]) == 4 and 1 in changed and changed <= {1, 2}


def _resizes_other_axes(node: ir.Node) -> bool:
    mode, count = attribute(node, "mode", "nearest"), rank(node.inputs[0])
    spatial = {2: {0, 1}, 4: {2, 3}} | ({3: {0, 1, 2}, 5: {2, 3, 4}} if mode == "linear" else {})
    if mode == "nearest" or count is None or is_channels_last(node):
        return False
    return count not in spatial or not interpolated_axes(node) <= spatial[count]


QUIRKS = [
    Quirk(
        "Resize",
        "Resize reads its roi as float32, whatever its type",
        Effect.FAILS,
        releases(),
        _has_roi_of_other_type,
        "Tensor type mismatch",
        example=Example(
            13,
            """(float[1, 1, 4, 4] x) => (y) {
            y = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, roi, "", sizes) }""",
            roi=np.array([0, 0, 0, 0, 1, 1, 0.5, 0.5]),
            sizes=[1, 1, 2, 2],
        ),
    ),
    Quirk(
        "Resize",
        "Resize takes no negative axes",
        Effect.FAILS,
        releases(last="1.26"),
        _has_negative_axes,
        "Scale value should be greater than 0",
        example=Example(
            18, '(float[1, 1, 2, 3] x) => (y) { y = Resize<axes = [-2, -1]>(x, "", "", sizes) }', sizes=[4, 6]
        ),
    ),
    Quirk(
        "Resize",
        "Resize leaves out negative axes when it keeps the aspect ratio",
        Effect.WRONG,
        releases(first="1.27"),
        lambda node: _has_negative_axes(node) and attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch",
        example=Example(
            18,
            "(float[1, 1, 2, 3] x) => (y)"
            ' { y = Resize<axes = [-2, -1], keep_aspect_ratio_policy = "not_larger">(x, "", "", sizes) }',
            sizes=[4, 9],
        ),
    ),
    Quirk(
        "Resize",
        "Resize interpolates only along the spatial axes of an image or a volume",
        Effect.FAILS,
        ORT,
        _resizes_other_axes,
        "with the corresponding outermost 2 scale values being 1 in the Resize operator",
        example=Example(
            13, '(float[2, 2, 3, 3] x) => (y) { y = Resize<mode = "linear">(x, "", scales) }', scales=[2.0, 1, 2, 2]
        ),
    ),
    Quirk(
        "GridSample",
        "GridSample takes only 4-D input, or 5-D input in a mode other than cubic",
        Effect.FAILS,
        ORT,
        lambda node: rank(node.inputs[0]) not in (None, 4, 4 if attribute(node, "mode") == "cubic" else 5),
        "Only 4-D or 5-D tensor is supported",
        example=Example(20, "(float[1, 2, 5] x, float[1, 4, 1] grid) => (y) { y = GridSample(x, grid) }"),
    ),
    Quirk(
        "GridSample com.microsoft::GridSample",
        "bicubic GridSample moves a point onto the border, in place of its neighbours",
        Effect.WRONG,
        releases("cpu", last="1.16") | releases("cuda", last="1.17"),
        lambda node: attribute(node, "mode") == "bicubic" and attribute(node, "padding_mode") == "border",
        example=Example(
            16,
            """(float[1, 2, 4, 5] x, float[1, 5, 5, 2] grid) => (y) {
            y = com.microsoft.GridSample<mode = "bicubic", padding_mode = "border">(x, grid) }""",
        ),
        basis=Basis.GPU,
    ),
]
