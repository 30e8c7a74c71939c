"""The CPU provider's quirks in RNN, GRU and LSTM."""

from onnxfix.graph import type_name
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "GRU LSTM",
        "the CPU's recurrent layers are registered for float64, and refuse it",
        Effect.FAILS,
        releases("cpu"),
        lambda node: type_name(node.inputs[0]) == "double",
        "operator does not support double yet",
        example=Example(
            13,
            "(double[2, 1, 2] x) => (y) <double[1, 8, 2] w> { y = LSTM<hidden_size = 2>(x, w, w) }",
        ),
    ),
]
