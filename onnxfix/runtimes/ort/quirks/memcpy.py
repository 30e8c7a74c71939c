"""The Memcpy nodes that a session inserts, which tie a saved optimized model to one placement."""

from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import ORT

QUIRKS = [
    Quirk(
        "MemcpyToHost MemcpyFromHost",
        "saved device copies pin the nodes between them to the CPU",
        Effect.STRANDED,
        ORT,
        kind="saved-optimized",
        example=Example(
            13,
            "(float[3] x) => (y) { a = Relu(x) b = MemcpyToHost(a) c = Softsign(b) d = MemcpyFromHost(c) y = Abs(d) }",
        ),
    ),
]
