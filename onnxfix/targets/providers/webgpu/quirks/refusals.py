"""What WebGPU's kernels refuse, or leave to the CPU."""

from onnxfix.graph import attribute
from onnxfix.targets.example import Example
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Quirk

_WEBGPU = runtimes("webgpu")

QUIRKS = [
    Quirk(
        "BatchNormalization",
        "WebGPU's BatchNormalization has no training mode",
        Effect.FAILS,
        _WEBGPU,
        lambda node: attribute(node, "training_mode"),
        "trainingMode is not supported yet",
        example=Example(
            15,
            "(float[2, 3, 2] x) => (y) <float[3] g> { y, m, v = BatchNormalization<training_mode = 1>(x, g, g, g, g) }",
        ),
    ),
    Quirk(
        "MaxPool",
        "WebGPU's MaxPool returns no indices",
        Effect.FAILS,
        _WEBGPU,
        lambda node: len(node.outputs) > 1,
        "The Indices output is not supported yet",
        example=Example(13, "(float[1, 1, 4, 4] x) => (y, i) { y, i = MaxPool<kernel_shape = [2, 2]>(x) }"),
    ),
    Quirk(
        "Resize",
        "WebGPU's Resize has no antialiasing",
        Effect.FAILS,
        _WEBGPU,
        lambda node: attribute(node, "antialias"),
        "The antialias attribute of Resize operator is NOT implemented",
        example=Example(
            18,
            '(float[1, 1, 6, 6] x) => (y) { y = Resize<mode = "linear", antialias = 1>(x, "", s) }',
            s=[1, 1, 0.5, 0.5],
        ),
    ),
    Quirk(
        "com.microsoft::Attention",
        "WebGPU leaves an Attention with a mask or a cache to the CPU",
        Effect.STRANDED,
        _WEBGPU,
        lambda node: any(node.inputs[3:5]) or any(node.inputs[6:7]) or len(node.outputs) > 1,
        example=Example(
            13,
            "(float[1, 2, 8] x, int32[1, 2] m) => (y) <float[8, 24] w, float[24] b>"
            " { y = com.microsoft.Attention<num_heads = 2>(x, w, b, m) }",
            m=1,
        ),
    ),
]
