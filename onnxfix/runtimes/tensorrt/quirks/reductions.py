"""TensorRT's quirks in reductions, ArgMax, ArgMin and the Softmax family."""

from onnxfix.legality.conditions.axes import REDUCTIONS
from onnxfix.legality.example import Example
from onnxfix.runtimes.tensorrt.quirks import has_rank, refused

QUIRKS = [
    refused(
        "ArgMax ArgMin Hardmax LogSoftmax Softmax",
        "searches and normalizes no vectors",
        has_rank(1),
        Example(13, "(float[4] x) => (y) { y = Softmax(x) }"),
    ),
    refused(
        " ".join(REDUCTIONS),
        "reduces no scalars",
        has_rank(0),
        Example(13, "(float x) => (y) { y = ReduceSum(x) }"),
    ),
]
