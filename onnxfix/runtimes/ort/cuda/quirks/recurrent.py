"""The CUDA provider's quirks in RNN, GRU and LSTM."""

import onnx_ir as ir

from onnxfix.graph import attribute
from onnxfix.graph.limits import Limit
from onnxfix.legality.conditions.operands import fixed, operand
from onnxfix.legality.conditions.recurrent import has_only_a_late_bias
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.cuda.quirks import MOST_ROWS, NO_KERNEL_FITS
from onnxfix.runtimes.ort.releases import releases

_CUDNN_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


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
        "RNN GRU LSTM",
        "cuDNN's recurrent layers take at most 65,535 steps",
        Effect.FAILS,
        releases("cuda", first="1.18"),  # older releases give cuDNN one descriptor for each step
        lambda node: (fixed(node, 0, attribute(node, "layout", 0)) or 0) > MOST_ROWS,
        "cudnnSetRNNDataDescriptor",
        limit=(Limit.STEPS, MOST_ROWS),
        example=Example(
            13,
            "(float[70000, 1, 2] x) => (y) <float[1, 2, 2] w, float[1, 2, 2] r> { y = RNN<hidden_size = 2>(x, w, r) }",
            r=[0.1, -0.2, 0.3],
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "RNN GRU LSTM",
        "CUDA's recurrent layers ignore a bias that arrives at run time, if their weights are constant",
        Effect.WRONG,
        releases("cuda"),
        has_only_a_late_bias,
        example=Example(
            13,
            """(float[4, 3, 2] x, float[1, 6] b) => (y) <float[1, 3, 2] w, float[1, 3, 3] r> {
            y = RNN<hidden_size = 3>(x, w, r, b) }""",
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "RNN GRU LSTM",
        "cuDNN has no peepholes, clip, input_forget, other activations, or GRU without linear_before_reset",
        Effect.STRANDED,
        releases("cuda"),
        _is_beyond_cudnn,
        NO_KERNEL_FITS,
        example=Example(
            14, "(float[3, 2, 4] x) => (y) <float[1, 6, 4] w, float[1, 6, 2] r> { y = GRU<hidden_size = 2>(x, w, r) }"
        ),
    ),
]
