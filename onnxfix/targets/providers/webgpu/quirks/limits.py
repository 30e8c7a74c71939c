"""The limits that the WebGPU specification guarantees. An adapter may allow more, but a visitor's need not."""

import math

import onnx_ir as ir

from onnxfix.graph import dims, type_name
from onnxfix.tables import plugin_table
from onnxfix.targets.example import Example
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.providers.webgpu import PROVIDER
from onnxfix.targets.quirk import Basis, Quirk

KIND = "adapter-limit"
MOST_BUFFERS = 8  # maxStorageBuffersPerShaderStage
LARGEST_BUFFER = 2**28  # maxBufferSize, in bytes. ONNX Runtime binds one beyond 2^27 in segments.

_EVERY_KERNEL = " ".join(plugin_table(PROVIDER.name, PROVIDER.releases[-1]).operators(PROVIDER.name))
_PARTS = ", ".join(f"y{n}" for n in range(MOST_BUFFERS))


def least_bytes(value: ir.Value | None) -> float:
    """With each dynamic size at 1."""
    if value is None or not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
        return 0
    return value.type.dtype.itemsize * math.prod(size for size in dims(value) or () if isinstance(size, int))


QUIRKS = [
    Quirk(
        "Concat Einsum Split",
        f"one shader for it takes more than the {MOST_BUFFERS} storage buffers that every adapter has",
        Effect.FAILS,
        runtimes("webgpu"),
        lambda node: (len(node.outputs) if node.op_type == "Split" else len(node.inputs)) >= MOST_BUFFERS,
        "Too many storage buffers in shader",
        KIND,
        example=Example(13, f"(float[{MOST_BUFFERS}] x) => ({_PARTS}) {{ {_PARTS} = Split(x) }}"),
        basis=Basis.SPECIFICATION,
    ),
    Quirk(
        "GRU LSTM",
        f"WebGPU's recurrent layers take up to 10 storage buffers, and an adapter need have only {MOST_BUFFERS}",
        Effect.HINT,
        runtimes("webgpu"),
        lambda node: any(node.inputs[3:]),
        kind=KIND,
        example=Example(
            14, "(float[3, 1, 2] x) => (y) <float[1, 8, 2] w, float[1, 16] b> { y = LSTM<hidden_size = 2>(x, w, w, b) }"
        ),
        basis=Basis.SPECIFICATION,
    ),
    Quirk(
        _EVERY_KERNEL,
        f"a tensor is larger than the {LARGEST_BUFFER >> 20} MiB that every adapter allows a buffer",
        Effect.FAILS,
        runtimes("webgpu"),
        lambda node: any(least_bytes(value) > LARGEST_BUFFER for value in (*node.inputs, *node.outputs)),
        "exceeds the max buffer size limit",
        KIND,
        example=Example(13, "(float[1] x) => (y) { y = Expand(x, s) }", s=[LARGEST_BUFFER]),
        basis=Basis.SPECIFICATION,
    ),
    Quirk(
        _EVERY_KERNEL,
        "float16 needs an adapter with the shader-f16 feature",
        Effect.HINT,
        runtimes("webgpu"),
        lambda node: "float16" in map(type_name, (*node.inputs, *node.outputs)),
        "requires f16 but the device does not support it",
        "shader-f16",
        example=Example(13, "(float16[2] x) => (y) { y = Neg(x) }"),
        basis=Basis.SPECIFICATION,
    ),
]
