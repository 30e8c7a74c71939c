"""The WebGPU provider's quirks in MaxPool."""

from onnxfix.graph import attribute
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "MaxPool",
        "WebGPU's MaxPool returns no indices, and takes no order for them",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: len(node.outputs) > 1 or attribute(node, "storage_order"),
        "The Indices output is not supported yet",
        example=Example(13, "(float[1, 1, 4, 4] x) => (y, i) { y, i = MaxPool<kernel_shape = [2, 2]>(x) }"),
    ),
]
