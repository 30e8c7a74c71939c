"""Quirks that several providers have in RNN, GRU and LSTM."""

from onnxfix.graph import attribute
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import ORT

QUIRKS = [
    Quirk(
        "RNN GRU LSTM",
        "no recurrent layer takes layout=1",
        Effect.FAILS,
        ORT,
        lambda node: attribute(node, "layout"),
        "Batchwise recurrent operations (layout == 1) are not supported",
        example=Example(
            14,
            "(float[2, 3, 4] x) => (y) <float[1, 5, 4] w, float[1, 5, 5] r>"
            " { y = RNN<hidden_size = 5, layout = 1>(x, w, r) }",
        ),
    ),
    Quirk(
        "RNN GRU LSTM",
        "a recurrent layer needs its hidden_size stated",
        Effect.FAILS,
        ORT,
        lambda node: "hidden_size" not in node.attributes,
        'GetAttr("hidden_size"',
        example=Example(14, "(float[3, 2, 4] x) => (y) <float[1, 5, 4] w, float[1, 5, 5] r> { y = RNN(x, w, r) }"),
    ),
]
