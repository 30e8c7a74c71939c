"""Conditions on the scales and the mode of a Resize."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, inputs, type_name
from onnxfix.graph.folded import folded_constant
from onnxfix.graph.values import contents
from onnxfix.legality.conditions.operands import fixed, operand


def known_scales(node: ir.Node) -> list[float] | None:
    known = attribute(node, "scales") or folded_constant(operand(node, min(2, max(1, len(node.inputs) - 1))))
    return None if known is None else list(map(float, known))


def interpolated_axes(node: ir.Node) -> set[int]:
    """The axes that a linear or cubic Resize is known to change."""
    shape = dims(node.inputs[0])
    if attribute(node, "mode", "nearest") == "nearest" or not shape:
        return set()
    axes = [axis % len(shape) for axis in attribute(node, "axes") or range(len(shape))]
    _, _, scales, sizes = inputs(node, 4) if len(node.inputs) != 2 else (None, None, node.inputs[1], None)
    if (factors := folded_constant(scales)) is not None and factors.size:
        return {axis for axis, factor in zip(axes, factors.flat, strict=False) if factor != 1}
    asked = contents(sizes)
    pairs = zip(axes, [] if asked is None else asked.ravel().tolist(), strict=False)
    targets = {axis: size for axis, size in pairs if isinstance(size, int)}
    changed = {axis for axis, size in targets.items() if isinstance(shape[axis], int) and size != shape[axis]}
    # If a dynamic second axis gets a fixed size and the fixed last axis is kept, the image is channels-last.
    is_height = len(shape) == 4 and 1 in targets and not isinstance(shape[1], int) and targets.get(3, -1) == shape[3]
    return changed | ({1} if is_height else set())


def scales_to_the_same_size(node: ir.Node) -> bool:
    shape = dims(node.inputs[0]) or ()
    scales = zip(attribute(node, "axes") or range(len(shape)), known_scales(node) or (), strict=False)
    stretched = [(fixed(node, 0, axis), scale) for axis, scale in scales if scale != 1]
    return bool(stretched) and all(size and int(size * scale) == size for size, scale in stretched)


def is_linear_in_integers(node: ir.Node) -> bool:
    is_plain = attribute(node, "mode") == "linear" and not attribute(node, "antialias")
    return is_plain and "int" in (type_name(node.inputs[0]) or "")
