"""The WebGPU provider's quirks in Resize."""

from onnxfix.graph import attribute, rank, type_name
from onnxfix.legality.conditions.resize import interpolated_axes
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.resize import may_scale_to_the_same_size
from onnxfix.runtimes.ort.releases import releases
from onnxfix.runtimes.ort.webgpu.quirks import NO_SHADER

QUIRKS = [
    Quirk(
        "Resize",
        "WebGPU's Resize takes the last two of four axes for the image",
        Effect.WRONG,
        releases("webgpu"),
        lambda node: rank(node.inputs[0]) == 4 and 1 in interpolated_axes(node),
        example=Example(13, '(float[1, 3, 3, 2] x) => (y) { y = Resize<mode = "linear">(x, "", s) }', s=[1.0, 2, 2, 1]),
    ),
    Quirk(
        "Resize",
        "WebGPU's Resize resamples an image whose scales leave its size as it is, where the CPU copies it",
        Effect.WRONG,
        releases("webgpu"),
        may_scale_to_the_same_size,
        example=Example(
            13,
            '(float[4, 4] x) => (y) { y = Resize<mode = "linear">(x, "", s) }',
            s=[1.2, 1.2],
            x=range(16),
            y=range(16),
        ),
    ),
    Quirk(
        "Resize",
        "WebGPU's Resize has no antialiasing",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: attribute(node, "antialias"),
        "The antialias attribute of Resize operator is NOT implemented",
        example=Example(
            18,
            '(float[1, 1, 6, 6] x) => (y) { y = Resize<mode = "linear", antialias = 1>(x, "", s) }',
            s=[1, 1, 0.5, 0.5],
        ),
    ),
    Quirk(
        "Resize",
        "WebGPU's Resize takes two to five axes",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: rank(node.inputs[0]) not in (None, 2, 3, 4, 5),
        "Only bilinear/trilinear and bicubic modes are supported",
        example=Example(13, '(float[3] x) => (y) { y = Resize(x, "", s) }', s=[2.0]),
    ),
    Quirk(
        "Resize",
        "WebGPU's cubic Resize takes no float16",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: attribute(node, "mode") == "cubic" and type_name(node.inputs[0]) == "float16",
        NO_SHADER,
        example=Example(13, '(float16[3, 3] x) => (y) { y = Resize<mode = "cubic">(x, "", s) }', s=[2.0, 2.0]),
    ),
]
