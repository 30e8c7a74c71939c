"""Quirks of CUDA's kernels for reductions, scatters, recurrent layers and the remaining standard operators."""

import onnx_ir as ir

from onnxfix.graph import attribute
from onnxfix.targets.ort.quirks.operands import operand
from onnxfix.targets.ort.quirks.standard import reduced_type
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Quirk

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
        runtimes("cuda"),
        lambda node: attribute(node, "select_last_index"),
        _NO_KERNEL_FITS,
    ),
    Quirk(
        "ScatterND",
        "CUDA's ScatterND reduces only float32 and float16",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: reduced_type(node) not in (None, "float", "float16"),
        "not implemented for ScatterND operator",
    ),
    Quirk(
        "ScatterElements",
        "CUDA's ScatterElements reduces elements as if they were floats of the same width",
        Effect.WRONG,
        runtimes("cuda", last="1.29"),
        lambda node: reduced_type(node) not in (None, "double", "float", "float16", "int8"),
    ),
    Quirk(
        "RNN GRU LSTM",
        "cuDNN has no peepholes, clip, input_forget, other activations, or GRU without linear_before_reset",
        Effect.STRANDED,
        runtimes("cuda"),
        _is_beyond_cudnn,
        _NO_KERNEL_FITS,
    ),
    Quirk(
        "BatchNormalization",
        "CUDA's BatchNormalization has no training mode",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: attribute(node, "training_mode"),
        "Training mode does not support BN opset 14 (or higher) yet",
    ),
]
