"""Opset steps for Resize, Upsample, GridSample and RoiAlign."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dims, inputs, need_constant, need_dim, need_rank, rank
from onnxfix.graph.values import Array
from onnxfix.passes.versions.shared_steps import counted_from_front, folded, is_absent, listed, without
from onnxfix.rewrite import Step, Unsupported

_EMPTY = np.zeros(0, np.float32)
_TRANSFORM = "coordinate_transformation_mode"
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def _asymmetric_resize(op: Builder, x: ir.Value, scales: ir.Value, mode: str, rounding: str | None) -> ir.Value:
    settings = {"mode": mode, _TRANSFORM: "asymmetric", "nearest_mode": rounding if mode == "nearest" else None}
    return op.emit("Resize", [x, _EMPTY, scales], settings, version=11)[0]


def _upsample_as_resize(op: Builder, node: ir.Node) -> Outputs:
    x, scales = inputs(node, 2)
    return _asymmetric_resize(op, x, scales, attribute(node, "mode", "nearest"), "floor")


def _resize_from_opset_10(op: Builder, node: ir.Node) -> Outputs:
    """Opset 10 leaves the rounding open. ONNX Runtime rounds down where it enlarges, and up where it shrinks."""
    (x, scales), mode = inputs(node, 2), attribute(node, "mode", "nearest")
    known = listed(scales)
    if mode != "nearest" or (known and min(known) >= 1):
        return _asymmetric_resize(op, x, scales, mode, "floor")
    if known and max(known) <= 1:
        return _asymmetric_resize(op, x, scales, mode, "ceil")
    shrunk = _asymmetric_resize(op, x, op.Min(scales, 1.0), mode, "ceil")
    return _asymmetric_resize(op, shrunk, op.Max(scales, 1.0), mode, "floor")


def _resize_to_opset_10(op: Builder, node: ir.Node) -> Outputs:
    x, _, scales, sizes = inputs(node, 4)
    mode = attribute(node, "mode", "nearest")
    floors = mode == "nearest" and attribute(node, "nearest_mode") == "floor" and min(listed(scales) or [0]) >= 1
    if attribute(node, _TRANSFORM) != "asymmetric" or sizes is not None or not (floors or mode == "linear"):
        raise Unsupported("Resize has no such sampling before opset 11")
    return op.Resize(x, scales, mode=mode)


def _with_empty_placeholders(op: Builder, node: ir.Node) -> Outputs | None:
    x, roi, scales, sizes = inputs(node, 4)
    if roi is not None and scales is not None:
        return None
    return op.like(node, [x, roi or _EMPTY, scales or _EMPTY, sizes])


def _without_empty_placeholders(op: Builder, node: ir.Node) -> Outputs:
    if attribute(node, _TRANSFORM) == "tf_half_pixel_for_nn":
        raise Unsupported("Resize has no tf_half_pixel_for_nn from opset 13 on")
    return op.like(node, [None if position and is_absent(v) else v for position, v in enumerate(node.inputs)])


def _resized_axes(node: ir.Node) -> list[int]:
    return counted_from_front(attribute(node, "axes") or list(range(need_rank(node.inputs[0]))), node.inputs[0])


def _resize_every_axis(op: Builder, node: ir.Node) -> Outputs | None:
    if attribute(node, "antialias") and attribute(node, "mode", "nearest") != "nearest":
        raise Unsupported("Resize has no antialias before opset 18")
    new = ("antialias", "axes", "keep_aspect_ratio_policy")
    if not (_keeps_the_ratio(node) or attribute(node, "axes")):
        return without(op, node, *new)
    return op.like(node, operands_of_every_axis(op, node), **dict.fromkeys(new))


def _keeps_the_ratio(node: ir.Node) -> bool:
    return not is_absent(inputs(node, 4)[3]) and attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"


def operands_of_every_axis(op: Builder, node: ir.Node) -> list[ir.Value | None]:
    """The inputs of an equivalent Resize that uses neither `axes` nor `keep_aspect_ratio_policy`."""
    x, *given = inputs(node, 4)
    roi, scales, sizes = (None if is_absent(value) else value for value in given)
    if _keeps_the_ratio(node):
        scales, sizes = op.const(_scales_that_keep_the_ratio(node)), None
    count, axes = need_rank(x), _resized_axes(node)

    def spread(given: ir.Value, others: ir.Value, halves: int = 1) -> ir.Value:
        sources = np.arange(halves * count).reshape(halves, count)
        sources[:, axes] = halves * count + np.arange(halves * len(axes)).reshape(halves, -1)
        if (known := listed(given)) is not None and (rest := listed(others)) is not None:
            return op.const(np.array(rest + known)[sources.reshape(-1)], given.dtype)
        return op.Gather(op.Concat(others, given, axis=0), sources.reshape(-1))

    roi = roi and spread(roi, op.const([0] * count + [1] * count, roi.dtype), halves=2)
    scales = scales and spread(scales, op.const([1.0] * count))
    sizes = sizes and spread(sizes, folded(op, op.Shape(x)))
    return [x, roi, scales, sizes]


def _scales_that_keep_the_ratio(node: ir.Node) -> Array:
    """The policy rounds each size to the nearest, whereas a size that follows from `scales` is rounded down."""
    x, _, _, sizes = inputs(node, 4)
    lengths = np.array([need_dim(x, axis) for axis in _resized_axes(node)], np.float32)
    ratios = need_constant(sizes, "size, which has to keep the aspect ratio,").astype(np.float32) / lengths
    scale = ratios.min() if attribute(node, "keep_aspect_ratio_policy") == "not_larger" else ratios.max()
    floors = np.floor(scale * lengths), np.floor(float(scale) * lengths.astype(np.float64))
    if np.any(floors != np.floor(scale * lengths + 0.5)) or attribute(node, _TRANSFORM) == "tf_crop_and_resize":
        raise Unsupported("Resize cannot round a size up to keep the aspect ratio before opset 18")
    return np.full(len(lengths), scale, np.float32)


def _as_half_pixel(op: Builder, node: ir.Node) -> Outputs | None:
    """`half_pixel_symmetric` equals `half_pixel` if no output size is rounded. Otherwise it cannot be downgraded."""
    if attribute(node, _TRANSFORM) != "half_pixel_symmetric":
        return None
    x, _, scales, sizes = inputs(node, 4)
    if not is_absent(sizes):
        is_whole = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    else:
        lengths = [size if isinstance(size, int) else 1 for size in dims(x) or ()]
        factors = zip(_resized_axes(node), need_constant(scales, "half_pixel_symmetric scale").tolist(), strict=True)
        is_whole = all((lengths[axis] * factor).is_integer() for axis, factor in factors)
    if not is_whole:
        raise Unsupported("Resize has no half_pixel_symmetric before opset 19")
    return op.like(node, None, **{_TRANSFORM: "half_pixel"})


def _grid_sample_in_two_dimensions(op: Builder, node: ir.Node) -> Outputs | None:
    if 4 not in map(rank, node.inputs):
        raise Unsupported("GridSample takes only 4-D input before opset 20")
    older = {new: old for old, new in _GRID_MODES.items()}.get(attribute(node, "mode"))
    return op.like(node, mode=older) if older else None


def _grid_sample_with_new_names(op: Builder, node: ir.Node) -> Outputs | None:
    newer = _GRID_MODES.get(attribute(node, "mode"))
    return op.like(node, mode=newer) if newer else None


def _roi_align_without_shift(op: Builder, node: ir.Node) -> Outputs | None:
    # Shifting the boxes would not do: the older version also widens every box to at least one pixel.
    if attribute(node, _TRANSFORM) != "output_half_pixel":
        raise Unsupported("RoiAlign has no half_pixel before opset 16")
    return without(op, node, _TRANSFORM)


def _roi_align_with_old_default(op: Builder, node: ir.Node) -> Outputs:
    return op.like(node, None, **{_TRANSFORM: "output_half_pixel"})


STEPS = [
    Step("Upsample", 10, up=_upsample_as_resize),
    Step("Resize", 11, down=_resize_to_opset_10, up=_resize_from_opset_10),
    Step("Resize", 13, down=_with_empty_placeholders, up=_without_empty_placeholders),
    Step("RoiAlign", 16, down=_roi_align_without_shift, up=_roi_align_with_old_default),
    Step("Resize", 18, down=_resize_every_axis),
    Step("Resize", 19, down=_as_half_pixel),
    Step("GridSample", 20, down=_grid_sample_in_two_dimensions, up=_grid_sample_with_new_names),
]
