"""The CUDA provider's quirks in nodes whose last input is an empty name."""

from onnxfix.legality.example import Example
from onnxfix.runtimes.ort.quirks.omitted_operands import fails_on_trailing_empty_input
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    fails_on_trailing_empty_input(
        "Conv ConvTranspose com.microsoft::FusedConv",
        releases("cuda", last="1.30"),
        Example(13, '(float[1, 1, 4, 4] x) => (y) <float[1, 1, 3, 3] w> { y = Conv(x, w, "") }'),
    ),
]
