"""The limits that the WebGPU specification guarantees. One adapter may allow more, but a model has to run on all."""

from onnxfix.graph import type_name
from onnxfix.graph.limits import Limit
from onnxfix.legality.conditions.types import least_bytes
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import ADAPTER_LIMIT
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.releases import releases
from onnxfix.runtimes.ort.tables import plugin_table
from onnxfix.runtimes.ort.webgpu import RUNTIME

MOST_BUFFERS = 8  # maxStorageBuffersPerShaderStage
LARGEST_BUFFER = 2**28  # maxBufferSize, in bytes. ONNX Runtime binds one beyond 2^27 in segments.
_EVERY_KERNEL = " ".join(plugin_table(RUNTIME.name, RUNTIME.versions[-1]).operators(RUNTIME.name))
_PARTS = ", ".join(f"y{n}" for n in range(MOST_BUFFERS))


QUIRKS = [
    Quirk(
        "Concat Einsum Split",
        f"one shader for it takes more than the {MOST_BUFFERS} storage buffers that every adapter has",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: (len(node.outputs) if node.op_type == "Split" else len(node.inputs)) >= MOST_BUFFERS,
        "Too many storage buffers in shader",
        ADAPTER_LIMIT,
        example=Example(13, f"(float[{MOST_BUFFERS}] x) => ({_PARTS}) {{ {_PARTS} = Split(x) }}"),
        limit=(Limit.OPERANDS, MOST_BUFFERS - 1),
        basis=Basis.SPECIFICATION,
    ),
    Quirk(
        "GRU LSTM",
        f"WebGPU's recurrent layers take up to 10 storage buffers, and an adapter need have only {MOST_BUFFERS}",
        Effect.HINT,
        releases("webgpu"),
        lambda node: any(node.inputs[3:]),
        kind=ADAPTER_LIMIT,
        example=Example(
            14, "(float[3, 1, 2] x) => (y) <float[1, 8, 2] w, float[1, 16] b> { y = LSTM<hidden_size = 2>(x, w, w, b) }"
        ),
        basis=Basis.SPECIFICATION,
    ),
    Quirk(
        _EVERY_KERNEL,
        f"a tensor is larger than the {LARGEST_BUFFER >> 20} MiB that every adapter allows a buffer",
        Effect.FAILS,
        releases("webgpu"),
        lambda node: any(least_bytes(value) > LARGEST_BUFFER for value in (*node.inputs, *node.outputs)),
        "exceeds the max buffer size limit",
        ADAPTER_LIMIT,
        example=Example(13, "(float[1] x) => (y) { y = Expand(x, s) }", s=[LARGEST_BUFFER]),
        limit=(Limit.TENSOR_BYTES, LARGEST_BUFFER),
        basis=Basis.SPECIFICATION,
    ),
    Quirk(
        _EVERY_KERNEL,
        "float16 needs an adapter with the shader-f16 feature",
        Effect.HINT,
        releases("webgpu"),
        lambda node: "float16" in map(type_name, (*node.inputs, *node.outputs)),
        "requires f16 but the device does not support it",
        "shader-f16",
        example=Example(13, "(float16[2] x) => (y) { y = Neg(x) }"),
        basis=Basis.SPECIFICATION,
    ),
]
