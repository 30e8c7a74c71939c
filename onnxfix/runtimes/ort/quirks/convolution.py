"""Quirks that several providers have in Conv."""

from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.pooling import on_any_axis
from onnxfix.runtimes.ort.releases import ORT

QUIRKS = [
    Quirk(
        "Conv",
        "Conv takes no dilations with SAME padding",
        Effect.FAILS,
        ORT,
        on_any_axis(lambda axis: axis.is_same and axis.dilation > 1),
        "Dilation not supported for AutoPadType::SAME_UPPER or AutoPadType::SAME_LOWER",
        example=Example(
            13,
            "(float[1, 1, 6, 6] x) => (y) <float[1, 1, 3, 3] w>"
            ' { y = Conv<dilations = [2, 2], auto_pad = "SAME_UPPER">(x, w) }',
        ),
    ),
]
