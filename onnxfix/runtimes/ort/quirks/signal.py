"""Quirks that several providers have in DFT."""

from onnxfix.graph import attribute
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "DFT",
        "DFT has no one-sided inverse",
        Effect.FAILS,  # 1.25 and 1.26 load it, and return the wrong shape
        releases(last="1.26"),
        lambda node: attribute(node, "inverse") and attribute(node, "onesided"),
        "is_onesided and inverse attributes cannot be enabled at the same time",
        example=Example(17, "(float[1, 5, 2] x) => (y) { y = DFT<inverse = 1, onesided = 1>(x) }"),
    ),
]
