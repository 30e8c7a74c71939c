"""The CPU provider's quirks in operators that get an empty tensor."""

from onnxfix.graph import attribute, dims, type_name, wants
from onnxfix.legality.conditions.empty import is_empty
from onnxfix.legality.conditions.operands import fixed
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.empty_tensors import IMAGES, fails_on_empty_input, reduces_empty_axis
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    fails_on_empty_input(
        "InstanceNormalization",
        releases("cpu"),
        Example(13, "(float[2, 2, 0] x) => (y) <float[2] p> { a = Abs(x) y = InstanceNormalization(a, p, p) }"),
        also=lambda node: 0 in (dims(node.inputs[0]) or ())[2:],
    ),
    fails_on_empty_input(
        "LpNormalization",
        releases("cpu", last="1.29"),
        Example(13, "(float[2, 0] x) => (y) { y = LpNormalization(x) }"),
        also=lambda node: fixed(node, 0, attribute(node, "axis", -1)) == 0,
    ),
    fails_on_empty_input(
        "LogSoftmax Softmax",
        releases("cpu", last="1.20"),
        Example(13, "(float16[0, 2] x) => (y) { y = LogSoftmax<axis = 0>(x) }"),
        also=lambda node: type_name(node.inputs[0]) == "float16" and fixed(node, 0, attribute(node, "axis", -1)) == 0,
    ),
    Quirk(
        "LSTM",
        "LSTM leaves its last cell state unwritten after no steps",
        Effect.WRONG,
        releases("cpu", first="1.26"),
        lambda node: is_empty(node.inputs[0]) and wants(node, 2),
        example=Example(
            13,
            # The state reuses the buffer of `used`, so its unwritten elements are not zeros by chance.
            """(float[0, 1, 2] x, float[1, 1, 2] z) => (y) <float[1, 8, 2] weights> {
            used = Exp(z) w = Mul(weights, used) "", "", state = LSTM<hidden_size = 2>(x, w, w) y = Abs(state) }""",
            y=[[[0, 0]]],
        ),
    ),
    Quirk(
        "Einsum",
        "Einsum can crash the process on an empty tensor",
        Effect.FAILS,
        releases("cpu"),
        lambda node: any(map(is_empty, node.inputs)),
        example=Example(13, f'{IMAGES} {{ y = Einsum<equation = "abij,abkj->abik">(x, x) }}'),
    ),
    Quirk(
        "ReduceSum",
        "ReduceSum of an empty tensor ignores noop_with_empty_axes",
        Effect.WRONG,
        releases("cpu", first="1.17", last="1.29"),
        lambda node: is_empty(node.inputs[0]) and attribute(node, "noop_with_empty_axes") and fixed(node, 1, 0) == 0,
        example=Example(13, f"{IMAGES} <int64[0] axes> {{ y = ReduceSum<noop_with_empty_axes = 1>(x, axes) }}"),
    ),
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
