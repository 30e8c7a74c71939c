"""The CPU provider's quirks in Pad."""

from onnxfix.graph import attribute
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk, is_model_input
from onnxfix.runtimes.ort.quirks.pad import reaches_past_the_axis
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "Pad",
        "Pad cannot wrap around more than once, which the caller's amounts may ask for",
        Effect.WRONG,
        releases("cpu", last="1.30"),
        lambda node: attribute(node, "mode") == "wrap" and is_model_input(node.inputs[1]),
        example=Example(19, '(float[2] x, int64[2] pads) => (y) { y = Pad<mode = "wrap">(x, pads) }', pads=[5, 0]),
    ),
    Quirk(
        "Pad",
        "Pad cannot wrap around more than once",
        Effect.WRONG,
        releases("cpu", last="1.30"),
        lambda node: reaches_past_the_axis(node, "wrap", spare=0),
        example=Example(19, '(float[2, 3] x) => (y) { y = Pad<mode = "wrap">(x, pads) }', pads=[0, 4, 0, 4]),
    ),
]
