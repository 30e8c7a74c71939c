"""TensorRT's quirks in Einsum and MatMul."""

from onnxfix.graph import attribute, rank
from onnxfix.legality.example import Example
from onnxfix.runtimes.tensorrt.quirks import refused

QUIRKS = [
    refused(
        "MatMul",
        "multiplies no vector by a batch of matrices",
        lambda node: rank(node.inputs[0]) == 1 and (rank(node.inputs[1]) or 0) > 2,
        Example(13, "(float[4] x, float[2, 4, 3] w) => (y) { y = MatMul(x, w) }"),
    ),
    refused(
        "Einsum",
        "reads only lowercase letters in Einsum",
        lambda node: (equation := attribute(node, "equation")) != equation.lower(),
        Example(13, '(float[2, 3] x) => (y) { y = Einsum<equation = "iJ->Ji">(x) }'),
    ),
]
