"""Nodes that tie a saved model to one device."""

from onnxfix.targets.quirks.quirk import Quirk
from onnxfix.targets.target import ORT, Effect

QUIRKS = [
    Quirk(
        "MemcpyToHost MemcpyFromHost",
        "saved device copies pin the nodes between them to the CPU",
        Effect.STRANDED,
        ORT,
        kind="saved-optimized",
    ),
]
