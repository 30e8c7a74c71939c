"""The WebGPU provider's quirks in RNN, GRU and LSTM."""

from onnxfix.graph import attribute
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

_GRU_SIGNATURE = "(float[3, 1, 2] x) => (y) <float[1, 6, 2] w>"


QUIRKS = [
    Quirk(
        "GRU LSTM",
        "WebGPU's recurrent layers know only Sigmoid, Tanh and Relu",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: {name.lower() for name in attribute(node, "activations", ())} - {"sigmoid", "tanh", "relu"},
        "activation for WebGPU",
        example=Example(
            14, f'{_GRU_SIGNATURE} {{ y = GRU<hidden_size = 2, activations = ["Sigmoid", "Softsign"]>(x, w, w) }}'
        ),
    ),
]
