"""The WebGPU provider's quirks in Einsum."""

import onnx_ir as ir

from onnxfix.graph import dims
from onnxfix.graph.einsum_equations import equation
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Quirk
from onnxfix.runtimes.ort.releases import releases


def _broadcasts_a_label(einsum: ir.Node) -> bool | Avoid:
    sizes: dict[str, set[object]] = {}
    for labels, value in zip(equation(einsum).operands, einsum.inputs, strict=False):
        for label, size in zip(labels, dims(value) or (), strict=False):
            sizes.setdefault(label, set()).add(size)
    if any(1 in seen and len(seen) > 1 for seen in sizes.values()):
        return True
    vary_apart = any(len(seen - {None}) > 1 for seen in sizes.values())
    return vary_apart and Avoid("a size of 1 in one operand where another has more")


QUIRKS = [
    Quirk(
        "Einsum",
        "WebGPU's Einsum does not broadcast",
        Effect.WRONG,
        releases("webgpu"),
        _broadcasts_a_label,
        example=Example(13, '(float[1, 3] a, float[2, 3] b) => (y) { y = Einsum<equation = "bi,bi->b">(a, b) }'),
    ),
]
