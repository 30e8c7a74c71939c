"""Nodes that tie a saved model to one device."""

from onnxfix.targets.example import Example
from onnxfix.targets.problems import ORT, Effect
from onnxfix.targets.quirk import Quirk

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
