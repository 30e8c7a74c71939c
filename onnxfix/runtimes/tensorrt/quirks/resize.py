"""TensorRT's quirks in GridSample, Resize and Upsample."""

import onnx_ir as ir

from onnxfix.graph import attribute, rank
from onnxfix.legality.conditions.resize import interpolated_axes
from onnxfix.legality.example import Example
from onnxfix.runtimes.tensorrt.quirks import IMAGE, refused

_TRANSFORMATIONS = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
_INTERPOLATED_AXES = {"linear": 3, "cubic": 2}  # how many of the last axes each mode can resize


def _has_unsupported_attributes(node: ir.Node) -> bool:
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


QUIRKS = [
    refused(
        "Resize",
        "resizes without antialias, keep_aspect_ratio_policy, half_pixel_symmetric and tf_crop_and_resize",
        _has_unsupported_attributes,
        Example(18, f'({IMAGE}) => (y) {{ y = Resize<mode = "linear", antialias = 1>(x, , , to) }}', to=[1, 2, 3, 3]),
    ),
    refused(
        "Resize Upsample",
        "interpolates only the last three axes linearly, and the last two cubically",
        _interpolates_leading_axes,
        Example(13, f'({IMAGE}) => (y) {{ y = Resize<mode = "linear">(x, , scales) }}', scales=[2.0, 1, 1, 1]),
    ),
    refused(
        "GridSample",
        "samples only images and volumes",
        lambda node: rank(node.inputs[0]) not in (None, 4, 5),
        Example(20, "(float[1, 1, 3] x, float[1, 2, 1] grid) => (y) { y = GridSample(x, grid) }"),
    ),
]
