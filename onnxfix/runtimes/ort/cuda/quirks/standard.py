"""Quirks of CUDA's kernels for reductions, scatters, recurrent layers and the remaining standard operators."""

import onnx_ir as ir

from onnxfix.graph import attribute
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.quirks.standard import reduced_type
from onnxfix.runtimes.ort.releases import releases

_CUDNN_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_NO_KERNEL_FITS = "CUDA kernel not supported. Fallback to CPU execution provider"


def _is_beyond_cudnn(node: ir.Node) -> bool:
    activations = [name.lower() for name in attribute(node, "activations", [])]
    return bool(
        activations != (_CUDNN_ACTIVATIONS[node.op_type] * 2)[: len(activations)]
        or node.attributes.keys() & {"activation_alpha", "activation_beta", "clip"}
        or attribute(node, "input_forget")
        or operand(node, 7)
        or (node.op_type == "GRU" and not attribute(node, "linear_before_reset"))
    )


QUIRKS = [
    Quirk(
        "ArgMax ArgMin",
        "CUDA has no kernel for select_last_index",
        Effect.STRANDED,
        releases("cuda"),
        lambda node: attribute(node, "select_last_index"),
        _NO_KERNEL_FITS,
        example=Example(13, "(float[2, 3] x) => (y) { y = ArgMax<select_last_index = 1>(x) }"),
    ),
    Quirk(
        "ScatterND",
        "CUDA's ScatterND reduces only float32 and float16",
        Effect.FAILS,
        releases("cuda"),
        lambda node: reduced_type(node) not in (None, "float", "float16"),
        "not implemented for ScatterND operator",
        example=Example(
            16, '(int32[4] x, int32[2] u) => (y) { y = ScatterND<reduction = "add">(x, at, u) }', at=[[1], [3]]
        ),
    ),
    Quirk(
        "ScatterElements",
        "CUDA's ScatterElements reduces elements as if they were floats of the same width",
        Effect.WRONG,
        releases("cuda", last="1.29"),
        lambda node: reduced_type(node) not in (None, "double", "float", "float16", "int8"),
        example=Example(
            16,
            '(int32[4] x, int32[2] u) => (y) { y = ScatterElements<reduction = "add">(x, at, u) }',
            at=[1, 3],
            x=[-5, 1 << 30],
            u=[-7, 9],
        ),
        basis=Basis.SOURCE,
    ),
    Quirk(
        "RNN GRU LSTM",
        "cuDNN has no peepholes, clip, input_forget, other activations, or GRU without linear_before_reset",
        Effect.STRANDED,
        releases("cuda"),
        _is_beyond_cudnn,
        _NO_KERNEL_FITS,
        example=Example(
            14, "(float[3, 2, 4] x) => (y) <float[1, 6, 4] w, float[1, 6, 2] r> { y = GRU<hidden_size = 2>(x, w, r) }"
        ),
    ),
    Quirk(
        "BatchNormalization",
        "CUDA's BatchNormalization has no training mode",
        Effect.FAILS,
        releases("cuda"),
        lambda node: attribute(node, "training_mode"),
        "Training mode does not support BN opset 14 (or higher) yet",
        example=Example(
            15,
            "(float[2, 3, 4] x) => (y, mean, variance) <float[3] s, float[3] b, float[3] m, float[3] v>"
            " { y, mean, variance = BatchNormalization<training_mode = 1>(x, s, b, m, v) }",
            v=1,
        ),
    ),
]
