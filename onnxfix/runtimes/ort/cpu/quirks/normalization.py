"""The CPU provider's quirks in normalizations."""

from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.conditions.reductions import has_long_rows
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "LayerNormalization",
        "LayerNormalization adds a very long row one by one in float32, and its statistics drift",
        Effect.WRONG,
        releases("cpu", last="1.26"),
        has_long_rows,
        example=Example(
            17,
            "(float[1, 1000000] x) => (y) <float[1000000] scale> { y = LayerNormalization(x, scale) }",
            x=[1.1, 0.7, 1.3],
        ),
    ),
    Quirk(
        "com.microsoft::SkipSimplifiedLayerNormalization",
        "the CPU mishandles the bias of SkipSimplifiedLayerNormalization",
        Effect.WRONG,
        releases("cpu", last="1.19"),
        lambda node: has_input(node, 3),
        example=Example(
            13,
            "(float[1, 2, 4] x, float[1, 2, 4] skip) => (y) <float[4] gamma, float[4] bias>"
            " { y = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gamma, bias) }",
        ),
    ),
]
