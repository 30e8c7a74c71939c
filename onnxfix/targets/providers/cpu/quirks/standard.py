"""Quirks of the CPU's kernels for reductions, scatters, recurrent layers and the remaining standard operators."""

import onnx_ir as ir

from onnxfix.graph import constant, dims, type_name
from onnxfix.targets.ort.quirks.operands import operand
from onnxfix.targets.ort.quirks.standard import reduced_type, reduces_empty_axis
from onnxfix.targets.problems import Effect, runtimes
from onnxfix.targets.quirk import Quirk, is_model_input


def _may_have_empty_sequence(node: ir.Node) -> bool:
    lengths = constant(node.inputs[1])
    return is_model_input(node.inputs[1]) if lengths is None else 0 in lengths


def _is_complex(node: ir.Node) -> bool:
    return (dims(node.inputs[0]) or ())[2:] == (2,)


QUIRKS = [
    Quirk(
        "ReduceMax ReduceMin",
        "the extreme of no booleans is not implemented",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: type_name(node.inputs[0]) == "bool" and reduces_empty_axis(node),
    ),
    Quirk(
        "ReduceMax ReduceMin",
        "the extreme of no integers is not the limit of their type",
        Effect.WRONG,
        runtimes("cpu", last="1.26"),
        lambda node: "int" in (type_name(node.inputs[0]) or "") and reduces_empty_axis(node),
    ),
    Quirk(
        "ScatterElements ScatterND",
        "the CPU's scatter lacks reductions in half precision",
        Effect.FAILS,
        runtimes("cpu"),
        lambda node: reduced_type(node) in ("float16", "bfloat16"),
        "data type is not supported with Scatter",
    ),
    Quirk(
        "ReverseSequence",
        "ReverseSequence loses a sequence whose length is 0",
        Effect.WRONG,
        runtimes("cpu", last="1.27"),
        _may_have_empty_sequence,
    ),
    Quirk("STFT", "STFT misreads a complex signal", Effect.WRONG, runtimes("cpu", last="1.27"), _is_complex),
    Quirk(
        "STFT",
        "STFT misapplies its window to a complex signal",
        Effect.WRONG,
        runtimes("cpu", first="1.28", last="1.30"),
        lambda node: _is_complex(node) and operand(node, 2),
    ),
]
