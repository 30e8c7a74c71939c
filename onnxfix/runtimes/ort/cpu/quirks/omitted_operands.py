"""The CPU provider's quirks in nodes whose last input is an empty name."""

from onnxfix.legality.example import Example
from onnxfix.runtimes.ort.quirks.omitted_operands import fails_on_trailing_empty_input
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    fails_on_trailing_empty_input(
        "ConvInteger",
        releases("cpu", last="1.21"),
        Example(13, '(uint8[1, 1, 4, 4] x) => (y) <uint8[1, 1, 3, 3] w> { y = ConvInteger(x, w, "") }'),
    ),
]
