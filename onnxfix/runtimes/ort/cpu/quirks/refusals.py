"""Uses of a kernel that the CPU refuses when it runs."""

from onnxfix.graph import attribute, rank, type_name
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "GlobalAveragePool GlobalLpPool GlobalMaxPool",
        "a global pool takes at most three spatial axes",
        Effect.FAILS,
        releases("cpu"),
        lambda node: (rank(node.inputs[0]) or 0) > 5,
        "Unsupported pooling size",
        example=Example(13, "(float[1, 2, 2, 2, 2, 2] x) => (y) { y = GlobalAveragePool(x) }"),
    ),
    Quirk(
        "Resize",
        "cubic Resize takes integers only with antialias",
        Effect.FAILS,
        releases("cpu"),
        lambda node: (
            attribute(node, "mode") == "cubic"
            and not attribute(node, "antialias")
            and "int" in (type_name(node.inputs[0]) or "")
        ),
        "Tensor type mismatch",
        example=Example(
            13, '(uint8[1, 1, 5, 5] x) => (y) { y = Resize<mode = "cubic">(x, "", by) }', by=[1.0, 1.0, 2.0, 2.0]
        ),
    ),
    Quirk(
        "GRU LSTM",
        "the CPU's recurrent layers are registered for float64, and refuse it",
        Effect.FAILS,
        releases("cpu"),
        lambda node: type_name(node.inputs[0]) == "double",
        "operator does not support double yet",
        example=Example(
            13,
            "(double[2, 1, 2] x) => (y) <double[1, 8, 2] w> { y = LSTM<hidden_size = 2>(x, w, w) }",
        ),
    ),
]
