"""Quirks of the kernels for reductions, scatters, recurrent layers and the remaining standard operators.

Those of the CPU and of placement were measured in every release. Those of a running CUDA kernel follow from its source.
"""

import itertools

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, constant, dims, type_name
from onnxfix.targets.problems import ORT, Effect, runtimes
from onnxfix.targets.quirk import Quirk, is_model_input

_REDUCTIONS_BUT_MAX = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
_REDUCTIONS = f"{_REDUCTIONS_BUT_MAX} ReduceMax"
_CUDNN_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_NO_KERNEL_FITS = "CUDA kernel not supported. Fallback to CPU execution provider"


def _optional_input(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def _reduces_no_axis(node: ir.Node) -> bool:
    axes = _optional_input(node, 1)
    if not attribute(node, "noop_with_empty_axes"):
        return False
    return axes is None or (dims(axes) == (0,) and node.op_type != "ReduceSum")


def _reduces_empty_axis(node: ir.Node) -> bool:
    shape, given = dims(node.inputs[0]) or (), _optional_input(node, 1)
    if 0 not in shape:
        return False
    axes = attribute(node, "axes", []) if given is None else constant(given)
    if axes is not None and np.size(axes) == 0:
        return not attribute(node, "noop_with_empty_axes")
    return axes is None or any(shape[axis % len(shape)] == 0 for axis in np.ravel(axes))


def _reduced_type(node: ir.Node) -> str | None:
    """The type in which a scatter adds, multiplies or compares, if it does."""
    return type_name(node.inputs[0]) if attribute(node, "reduction") in ("add", "mul", "max", "min") else None


def _is_beyond_cudnn(node: ir.Node) -> bool:
    activations = [name.lower() for name in attribute(node, "activations", [])]
    return bool(
        activations != (_CUDNN_ACTIVATIONS[node.op_type] * 2)[: len(activations)]
        or node.attributes.keys() & {"activation_alpha", "activation_beta", "clip"}
        or attribute(node, "input_forget")
        or _optional_input(node, 7)
        or (node.op_type == "GRU" and not attribute(node, "linear_before_reset"))
    )


def _may_have_empty_sequence(node: ir.Node) -> bool:
    lengths = constant(node.inputs[1])
    return is_model_input(node.inputs[1]) if lengths is None else 0 in lengths


def emptied_axes(expand: ir.Node) -> list[int]:
    """The axes, counted from the back, that an Expand is known to take from size 1 to size 0."""
    shape, asked = dims(expand.inputs[0]) or (), constant(expand.inputs[1])
    pairs = zip(reversed(shape), [] if asked is None else asked.ravel()[::-1].tolist(), strict=False)
    return [-1 - position for position, pair in enumerate(pairs) if pair == (1, 0)]


def sums_no_products(matmul: ir.Node) -> bool:
    """Whether a batch of rows without elements meets a single matrix."""
    left, right = (dims(value) or () for value in matmul.inputs)
    return len(left) > 2 and len(right) == 2 and left[-1] == 0


def _broadcasts_weights(norm: ir.Node) -> bool:
    """Whether a scale or bias is known to have another size than the normalized axes."""
    shape = dims(norm.inputs[0])
    normalized = shape[attribute(norm, "axis", -1) :] if shape else (None,) * -attribute(norm, "axis", -1)
    for weight in filter(None, map(dims, norm.inputs[1:])) if normalized else ():
        pairs = itertools.zip_longest(reversed(weight), reversed(normalized), fillvalue=1)
        if any(ours != theirs and (theirs == 1 or (ours == 1 and isinstance(theirs, int))) for ours, theirs in pairs):
            return True
    return False


def _broadcasts_beyond_rows(norm: ir.Node) -> bool:
    """All but the form of adaptive layer normalization: weights of one shape, with three axes like the input."""
    x, scale, *bias = (dims(value) or () for value in norm.inputs if value is not None)
    is_adaptive = len(x) == len(scale) == 3 and scale[-1] != 1 and attribute(norm, "axis", -1) in (-1, 2)
    return _broadcasts_weights(norm) and not (is_adaptive and bias in ([], [scale]))


def _is_complex(node: ir.Node) -> bool:
    return (dims(node.inputs[0]) or ())[2:] == (2,)


QUIRKS = [
    Quirk(
        _REDUCTIONS,
        "a reduction mishandles noop_with_empty_axes",
        Effect.WRONG,
        runtimes(last="1.23"),
        _reduces_no_axis,
        "Reduction on all axes, output size should be 1",
    ),
    Quirk(
        _REDUCTIONS_BUT_MAX,
        "a reduction cannot run over an empty axis",
        Effect.FAILS,
        runtimes("cpu", last="1.16") | runtimes("cuda"),
        _reduces_empty_axis,
        "Can't reduce on dim with value of 0",
    ),
    Quirk(
        "ReduceMax",
        "a reduction cannot run over an empty axis",
        Effect.FAILS,
        runtimes("cpu", last="1.20") | runtimes("cuda"),
        _reduces_empty_axis,
        "Can't reduce on dim with value of 0",
    ),
    Quirk(
        "ReduceMax ReduceMin",
        "the extreme of no booleans is not implemented",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: type_name(node.inputs[0]) == "bool" and _reduces_empty_axis(node),
    ),
    Quirk(
        "ReduceMax ReduceMin",
        "the extreme of no integers is not the limit of their type",
        Effect.WRONG,
        runtimes("cpu", last="1.26"),
        lambda node: "int" in (type_name(node.inputs[0]) or "") and _reduces_empty_axis(node),
    ),
    Quirk(
        "ArgMax ArgMin",
        "CUDA has no kernel for select_last_index",
        Effect.STRANDED,
        runtimes("cuda"),
        lambda node: attribute(node, "select_last_index"),
        _NO_KERNEL_FITS,
    ),
    Quirk(
        "ScatterElements ScatterND",
        "the CPU's scatter lacks reductions in half precision",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: _reduced_type(node) in ("float16", "bfloat16"),
        "data type is not supported with Scatter",
    ),
    Quirk(
        "ScatterND",
        "CUDA's ScatterND reduces only float32 and float16",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: _reduced_type(node) not in (None, "float", "float16"),
        "not implemented for ScatterND operator",
    ),
    Quirk(
        "ScatterElements",
        "CUDA's ScatterElements reduces elements as if they were floats of the same width",
        Effect.WRONG,
        runtimes("cuda", last="1.29"),
        lambda node: _reduced_type(node) not in (None, "double", "float", "float16", "int8"),
    ),
    Quirk(
        "RNN GRU LSTM",
        "no recurrent layer takes layout=1",
        Effect.FAILS,
        ORT,
        lambda node: attribute(node, "layout"),
        "Batchwise recurrent operations (layout == 1) are not supported",
    ),
    Quirk(
        "RNN GRU LSTM",
        "a recurrent layer needs its hidden_size stated",
        Effect.FAILS,
        ORT,
        lambda node: "hidden_size" not in node.attributes,
        'GetAttr("hidden_size"',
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
        "ReverseSequence",
        "ReverseSequence loses a sequence whose length is 0",
        Effect.WRONG,
        runtimes("cpu", last="1.27"),
        _may_have_empty_sequence,
    ),
    Quirk(
        "BatchNormalization",
        "CUDA's BatchNormalization has no training mode",
        Effect.FAILS,
        runtimes("cuda"),
        lambda node: attribute(node, "training_mode"),
        "Training mode does not support BN opset 14 (or higher) yet",
    ),
    Quirk(
        "LayerNormalization",
        "a normalization cannot broadcast its scale or bias",
        Effect.FAILS,
        runtimes(last="1.20"),
        _broadcasts_weights,
        "Size of scale and bias (if provided) must match this",
    ),
    Quirk(
        "LayerNormalization RMSNormalization",
        "a normalization cannot broadcast its scale or bias",
        Effect.FAILS,
        runtimes(first="1.21", last="1.23"),
        _broadcasts_beyond_rows,
    ),
    Quirk(
        "Expand",
        "the optimizer removes an Expand from size 1 to size 0",
        Effect.WRONG,
        ORT,
        emptied_axes,
    ),
    Quirk(
        "Gemm",
        "Gemm takes no empty inner axis",
        Effect.FAILS,
        runtimes(last="1.19"),
        lambda node: (dims(node.inputs[0]) or ())[1 - attribute(node, "transA", 0) :][:1] == (0,),
        "K_ > 0",
    ),
    Quirk(
        "MatMul",
        "the optimizer cannot merge a bias into a batched MatMul whose inner axis is empty",
        Effect.FAILS,
        runtimes(first="1.21", last="1.31"),
        sums_no_products,
    ),
    Quirk(
        "DFT",
        "DFT has no one-sided inverse",
        Effect.FAILS,  # 1.25 and 1.26 load it, and return the wrong shape
        runtimes(last="1.26"),
        lambda node: attribute(node, "inverse") and attribute(node, "onesided"),
        "is_onesided and inverse attributes cannot be enabled at the same time",
    ),
    Quirk("STFT", "STFT misreads a complex signal", Effect.WRONG, runtimes("cpu", last="1.27"), _is_complex),
    Quirk(
        "STFT",
        "STFT misapplies its window to a complex signal",
        Effect.WRONG,
        runtimes("cpu", first="1.28", last="1.30"),
        lambda node: _is_complex(node) and _optional_input(node, 2),
    ),
]
