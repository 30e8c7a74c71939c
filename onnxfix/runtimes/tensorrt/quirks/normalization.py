"""TensorRT's quirks in normalizations."""

import onnx_ir as ir

from onnxfix.graph import attribute, rank
from onnxfix.legality.conditions.operands import has_one_pixel
from onnxfix.legality.example import Example
from onnxfix.runtimes.tensorrt.quirks import IMAGE, has_further_outputs, refused


def _is_unsupported_lrn(node: ir.Node) -> bool:
    size, beta = attribute(node, "size"), attribute(node, "beta", 0.75)
    return size % 2 == 0 or size > 15 or beta < 0.01 or rank(node.inputs[0]) not in (None, 4)


QUIRKS = [
    refused(
        "LayerNormalization MaxPool",
        "gives only the first output of LayerNormalization and MaxPool",
        has_further_outputs,
        Example(17, "(float[2, 4] x) => (y, mean) <float[4] gain> { y, mean = LayerNormalization(x, gain) }"),
    ),
    refused(
        "LpNormalization LpPool",
        "has only the norms of p=1 and p=2",
        lambda node: attribute(node, "p", 2) not in (1, 2),
        Example(13, f"({IMAGE}) => (y) {{ y = LpPool<kernel_shape = [2, 2], p = 3>(x) }}"),
    ),
    refused(
        "BatchNormalization",
        "has no BatchNormalization in training mode",
        lambda node: attribute(node, "training_mode") or has_further_outputs(node),
        Example(
            15,
            f"({IMAGE}) => (y, m, v) <float[2] k> {{ y, m, v = BatchNormalization<training_mode = 1>(x, k, k, k, k) }}",
        ),
    ),
    refused(
        "BatchNormalization",
        "has no BatchNormalization with statistics for each position",
        lambda node: (rank(node.inputs[1]) or 0) > 1,
        Example(7, "(float[2, 3, 2] x) => (y) <float[3, 2] k> { y = BatchNormalization<spatial = 0>(x, k, k, k, k) }"),
    ),
    refused(
        "InstanceNormalization",
        "builds no InstanceNormalization of a single pixel",
        has_one_pixel,
        Example(13, "(float[2, 3, 1, 1] x) => (y) <float[3] k> { y = InstanceNormalization(x, k, k) }"),
    ),
    refused(
        "LRN",
        "takes LRN only of images, with an odd size up to 15 and a beta from 0.01",
        _is_unsupported_lrn,
        Example(13, f"({IMAGE}) => (y) {{ y = LRN<size = 17>(x) }}"),
    ),
]
