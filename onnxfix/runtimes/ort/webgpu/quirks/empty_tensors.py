"""The WebGPU provider's quirks in operators that get an empty tensor."""

from onnxfix.legality.conditions.empty import is_empty
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "AveragePool Conv ConvTranspose Einsum GlobalAveragePool GlobalMaxPool InstanceNormalization MatMul MaxPool "
        "ReduceMax ReduceMin Softmax",
        "WebGPU's kernel takes no empty tensor",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: any(map(is_empty, node.inputs[: 1 if node.op_type.startswith("Reduce") else None])),
        "Invalid dispatch group size",
        example=Example(13, "(float[0, 2] x) => (y) { y = Softmax(x) }"),
    ),
]
