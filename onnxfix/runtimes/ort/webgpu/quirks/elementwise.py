"""The WebGPU provider's quirks in Where."""

import onnx_ir as ir

from onnxfix.graph import dims, same_size, type_name
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases
from onnxfix.runtimes.ort.webgpu.quirks import NO_SHADER


def _broadcasts_booleans(where: ir.Node) -> bool:
    first, *others = map(dims, where.inputs)
    is_plain = first is not None and all(
        other is not None and len(other) == len(first) and all(map(same_size, first, other)) for other in others
    )
    return type_name(where.inputs[1]) == "bool" and not is_plain


QUIRKS = [
    Quirk(
        "Where",
        "WebGPU's Where does not broadcast when it picks among truth values",
        Effect.FAILS,
        releases("webgpu"),
        _broadcasts_booleans,
        NO_SHADER,
        example=Example(16, "(bool[3] c, bool a, bool[3] b) => (y) { y = Where(c, a, b) }"),
    ),
]
