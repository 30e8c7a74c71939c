"""Nodes that tie a saved model to one device."""

from onnxfix.targets.problems import ORT, Effect
from onnxfix.targets.quirk import Quirk

QUIRKS = [
    Quirk(
        "MemcpyToHost MemcpyFromHost",
        "saved device copies pin the nodes between them to the CPU",
        Effect.STRANDED,
        ORT,
        kind="saved-optimized",
    ),
]
