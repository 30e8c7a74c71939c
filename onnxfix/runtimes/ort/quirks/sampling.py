"""Quirks of GridSample, Resize and Pad."""

import onnx_ir as ir

from onnxfix.graph import attribute, constant, dims, inputs, rank
from onnxfix.graph.values import Dim, contents
from onnxfix.legality.conditions.operands import fixed
from onnxfix.legality.conditions.resize import known_scales, scales_to_the_same_size
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Quirk, is_model_input
from onnxfix.runtimes.ort.releases import ORT, releases


def interpolated_axes(node: ir.Node) -> set[int]:
    """The axes that a linear or cubic Resize is known to change."""
    shape = dims(node.inputs[0])
    if attribute(node, "mode", "nearest") == "nearest" or not shape:
        return set()
    axes = [axis % len(shape) for axis in attribute(node, "axes") or range(len(shape))]
    _, _, scales, sizes = inputs(node, 4) if len(node.inputs) != 2 else (None, None, node.inputs[1], None)
    if (factors := constant(scales)) is not None and factors.size:
        return {axis for axis, factor in zip(axes, factors.flat, strict=False) if factor != 1}
    asked = contents(sizes)
    pairs = zip(axes, [] if asked is None else asked.ravel().tolist(), strict=False)
    fixed = {axis: size for axis, size in pairs if isinstance(size, int)}
    changed = {axis for axis, size in fixed.items() if isinstance(shape[axis], int) and size != shape[axis]}
    # A fixed size for a dynamic second axis, beside a fixed last axis that stays: those are the channels.
    is_height = len(shape) == 4 and 1 in fixed and not isinstance(shape[1], int) and fixed.get(3, -1) == shape[3]
    return changed | ({1} if is_height else set())


def may_scale_to_the_same_size(node: ir.Node) -> bool | Avoid:
    """From a scale of 1.5 on, only a single pixel keeps its size, and that is resampled to itself."""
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


def _padded_axes(node: ir.Node, mode: str) -> list[tuple[Dim, int, int]]:
    """The size and the two amounts of each axis, if those are known and the Pad has this mode."""
    _, pads, _, axes = inputs(node, 4)
    amounts, shape = constant(pads), dims(node.inputs[0])
    chosen = range(len(shape or ())) if axes is None else constant(axes)
    if attribute(node, "mode", "constant") != mode or amounts is None or not shape or chosen is None:
        return []
    sizes = [shape[axis % len(shape)] for axis in chosen]
    return list(zip(sizes, amounts.flat, amounts.flat[len(sizes) :], strict=False))


def _may_crop_beyond_the_axis(node: ir.Node) -> bool:
    if attribute(node, "mode", "constant") == "constant" and is_model_input(inputs(node, 4)[1]):
        return True
    axes = _padded_axes(node, "constant")
    return any(isinstance(size, int) and size + min(begin, 0) + min(end, 0) < 0 for size, begin, end in axes)


def reaches_past_the_axis(node: ir.Node, mode: str, spare: int) -> bool | Avoid:
    shortest = 1  # of the dynamic sizes that are right
    for size, begin, end in _padded_axes(node, mode):
        needed = max(begin, end) - min(begin, 0) - min(end, 0) + spare if max(begin, end) > 0 else 0
        if not isinstance(size, int):
            shortest = max(shortest, needed)
        elif size < needed:
            return True
    return shortest > 1 and Avoid(f"fewer than {shortest} elements along a padded axis")


QUIRKS = [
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
        "Pad",
        "Pad fails if a negative amount is larger than the axis",
        Effect.FAILS,
        releases(last="1.23"),
        _may_crop_beyond_the_axis,
        "Integer overflow",
        example=Example(13, "(float[2, 3] x) => (y) { y = Pad(x, pads) }", pads=[0, -4, 0, 3]),
    ),
    Quirk(
        "Pad",
        "Pad cannot reflect more than once",
        Effect.WRONG,  # from 1.25 on it fails instead
        ORT,
        lambda node: reaches_past_the_axis(node, "reflect", spare=1),
        example=Example(
            13, '(float[3] x) => (y) { y = Pad<mode = "reflect">(x, pads) }', pads=[4, 4], x=[1, 2, 3], y=[1, 2, 3, 2]
        ),
    ),
]
