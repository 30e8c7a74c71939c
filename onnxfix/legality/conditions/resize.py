"""What a Resize does to its axes."""

import onnx_ir as ir

from onnxfix.graph import attribute, constant, dims, type_name
from onnxfix.legality.conditions.operands import fixed, operand


def known_scales(node: ir.Node) -> list[float] | None:
    known = attribute(node, "scales") or constant(operand(node, min(2, max(1, len(node.inputs) - 1))))
    return None if known is None else list(map(float, known))


def scales_to_the_same_size(node: ir.Node) -> bool:
    shape = dims(node.inputs[0]) or ()
    scales = zip(attribute(node, "axes") or range(len(shape)), known_scales(node) or (), strict=False)
    stretched = [(fixed(node, 0, axis), scale) for axis, scale in scales if scale != 1]
    return bool(stretched) and all(size and int(size * scale) == size for size, scale in stretched)


def is_linear_in_integers(node: ir.Node) -> bool:
    is_plain = attribute(node, "mode") == "linear" and not attribute(node, "antialias")
    return is_plain and "int" in (type_name(node.inputs[0]) or "")
