"""Quirks of the CPU's kernels for reductions, scatters, recurrent layers and the remaining standard operators."""

import onnx_ir as ir

from onnxfix.graph import dims, type_name
from onnxfix.graph.folded import (
    folded_constant,
)
from onnxfix.legality.conditions.operands import fixed, operand
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk, is_model_input
from onnxfix.runtimes.ort.quirks.standard import reduced_type, reduces_empty_axis
from onnxfix.runtimes.ort.releases import releases


def _may_have_empty_sequence(node: ir.Node) -> bool:
    lengths = folded_constant(node.inputs[1])
    return is_model_input(node.inputs[1]) if lengths is None else 0 in lengths


def _is_complex(node: ir.Node) -> bool:
    return (dims(node.inputs[0]) or ())[2:] == (2,)


QUIRKS = [
    Quirk(
        "ReduceMax ReduceMin",
        "the extreme of no booleans is not implemented",
        Effect.FAILS,
        releases("cpu"),
        lambda node: type_name(node.inputs[0]) == "bool" and reduces_empty_axis(node),
        example=Example(20, "(bool[2, 0] x) => (y) { y = ReduceMax(x, axes) }", axes=[1]),
    ),
    Quirk(
        "ReduceMax ReduceMin",
        "the extreme of no integers is not the limit of their type",
        Effect.WRONG,
        releases("cpu", last="1.26"),
        lambda node: "int" in (type_name(node.inputs[0]) or "") and reduces_empty_axis(node),
        example=Example(13, "(int32[2, 0] x) => (y) { y = ReduceMin<axes = [1]>(x) }"),
    ),
    Quirk(
        "ScatterElements ScatterND",
        "the CPU's scatter lacks reductions in half precision",
        Effect.FAILS,
        releases("cpu"),
        lambda node: reduced_type(node) in ("float16", "bfloat16"),
        "data type is not supported with Scatter",
        example=Example(
            16, '(float16[4] x, float16[2] u) => (y) { y = ScatterElements<reduction = "add">(x, at, u) }', at=[1, 3]
        ),
    ),
    Quirk(
        "ReverseSequence",
        "ReverseSequence loses a sequence whose length is 0",
        Effect.WRONG,
        releases("cpu", last="1.27"),
        _may_have_empty_sequence,
        example=Example(
            13, "(float[3, 2] x, int64[2] lengths) => (y) { y = ReverseSequence(x, lengths) }", lengths=[0, 2]
        ),
    ),
    Quirk(
        "STFT",
        "STFT misreads a complex signal",
        Effect.WRONG,
        releases("cpu", last="1.27"),
        _is_complex,
        example=Example(
            17, '(float[1, 16, 2] x) => (y) { y = STFT<onesided = 0>(x, step, "", length) }', step=4, length=8
        ),
    ),
    Quirk(
        "STFT",
        "STFT misapplies its window to a complex signal",
        Effect.WRONG,
        releases("cpu", first="1.28", last="1.30"),
        lambda node: _is_complex(node) and operand(node, 2),
        example=Example(
            17, "(float[1, 16, 2] x) => (y) <float[8] window> { y = STFT<onesided = 0>(x, step, window) }", step=4
        ),
    ),
    Quirk(
        "MatMul",
        "over an empty inner axis, MatMul keeps any NaN that its output's memory held",
        Effect.WRONG,
        releases("cpu", last="1.19"),
        lambda node: fixed(node, 0, -1) == 0,
        example=Example(
            13,
            "(float[2, 3] x, float[2, 0] a, float[0, 3] b) => (y) { nans = Sqrt(x) sum = ReduceSum(nans)"
            " none = Mul(a, sum) zeros = MatMul(none, b) y = Neg(zeros) }",
            x=-1,
        ),
    ),
]
