"""TensorRT's quirks in STFT."""

from onnxfix.graph import dim, rank
from onnxfix.legality.example import Example
from onnxfix.runtimes.tensorrt.quirks import refused

QUIRKS = [
    refused(
        "STFT",
        "takes STFT only of real signals",
        lambda node: rank(node.inputs[0]) == 3 and dim(node.inputs[0], 2) != 1,
        Example(17, "(float[1, 8, 2] x) => (y) <float[4] w> { y = STFT<onesided = 0>(x, step, w) }", step=2),
    ),
]
