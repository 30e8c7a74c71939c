"""The WebGPU provider's quirks in normalizations."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, type_name
from onnxfix.graph.axes import aligned
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases
from onnxfix.runtimes.ort.webgpu.quirks import NO_SHADER

_NORMS = "LayerNormalization RMSNormalization SimplifiedLayerNormalization"


def _broadcasts_weights(norm: ir.Node) -> bool:
    if not (normalized := (dims(norm.inputs[0]) or ())[attribute(norm, "axis", -1) :]):
        return False
    weights = (aligned([shape, normalized]) for shape in map(dims, norm.inputs[1:]) if shape is not None)
    return any((own == 1) != (size == 1) for pair in weights for own, size in zip(*pair, strict=True))


def _mixes_floats(node: ir.Node) -> bool:
    return len({type_name(value) for value in node.inputs if value is not None}) > 1


QUIRKS = [
    Quirk(
        "BatchNormalization",
        "WebGPU's BatchNormalization has no training mode",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: attribute(node, "training_mode"),
        "trainingMode is not supported yet",
        example=Example(
            15,
            "(float[2, 3, 2] x) => (y) <float[3] g> { y, m, v = BatchNormalization<training_mode = 1>(x, g, g, g, g) }",
        ),
    ),
    Quirk(
        f"BatchNormalization {_NORMS}",
        "WebGPU's normalizations want their weights in the type of their input",
        Effect.FAILS,
        releases("webgpu"),
        _mixes_floats,
        NO_SHADER,
        example=Example(15, "(float16[2, 3, 2] x) => (y) <float[3] g> { y = BatchNormalization(x, g, g, g, g) }", g=2),
    ),
    Quirk(
        _NORMS,
        "WebGPU's normalizations do not broadcast their weights",
        Effect.FAILS,
        releases("webgpu"),
        _broadcasts_weights,
        "Size of scale and bias (if provided) must match this",
        example=Example(17, "(float[2, 3, 4] x) => (y) <float[4] g> { y = LayerNormalization<axis = 1>(x, g) }"),
    ),
]
