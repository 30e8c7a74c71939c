"""TensorRT's quirks in Mod."""

from onnxfix.graph import attribute
from onnxfix.legality.example import Example
from onnxfix.runtimes.tensorrt.quirks import refused

QUIRKS = [
    refused(
        "Mod",
        "takes Mod of floats only with fmod=1",
        lambda node: not attribute(node, "fmod") and (dtype := node.outputs[0].dtype) and dtype.is_floating_point(),
        Example(13, "(float[2] x, float[2] z) => (y) { y = Mod(x, z) }"),
    ),
]
