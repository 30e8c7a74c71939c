"""Quirks that several providers have in normalizations."""

import itertools

import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, wants
from onnxfix.legality.conditions.operands import is_one_number
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import ORT, releases


def _normalizes_single_elements(norm: ir.Node) -> bool:
    """Whether each row has one element. A dynamic row is as wide as the scale: these releases require that."""
    row = (dims(norm.inputs[0]) or ())[attribute(norm, "axis", -1) :]
    is_open = not all(isinstance(size, int) for size in row)
    return set(row) == {1} or (is_open and is_one_number(norm.inputs[1]))


def _broadcasts_weights(norm: ir.Node) -> bool:
    """Whether a scale or bias can have another size than the normalized axes."""
    shape = dims(norm.inputs[0])
    normalized = shape[attribute(norm, "axis", -1) :] if shape else (None,) * -attribute(norm, "axis", -1)
    for weight in map(dims, norm.inputs[1:]) if normalized else ():
        pairs = itertools.zip_longest(reversed(weight or ()), reversed(normalized), fillvalue=1)
        if weight is not None and any(ours != theirs and 1 in (ours, theirs) for ours, theirs in pairs):
            return True
    return False


def broadcasts_beyond_rows(norm: ir.Node) -> bool:
    """Whether the weights broadcast, except as in adaptive layer normalization: 3-D weights of one shape."""
    x, scale, *bias = (dims(value) or () for value in norm.inputs if value is not None)
    is_adaptive = len(x) == len(scale) == 3 and scale[-1] != 1 and attribute(norm, "axis", -1) in (-1, 2)
    return _broadcasts_weights(norm) and not (is_adaptive and bias in ([], [scale]))


QUIRKS = [
    Quirk(
        "com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization",
        "the kernel leaves its mean and inv_std_var outputs unwritten",
        Effect.WRONG,
        releases("cpu", last="1.29") | releases("cuda"),
        lambda node: wants(node, 1) or wants(node, 2),
        example=Example(
            13,
            "(float[1, 2, 4] x, float[1, 2, 4] skip) => (y, mean) <float[4] gamma>"
            " { y, mean = com.microsoft.SkipLayerNormalization(x, skip, gamma) }",
        ),
    ),
    Quirk(
        "LayerNormalization RMSNormalization",
        "a normalization takes no rows of one element",
        Effect.FAILS,
        releases("cpu", first="1.21", last="1.23") | releases("cuda", last="1.23"),
        _normalizes_single_elements,
        "Size of X.shape[axis:] must be larger than 1, got 1",
        example=Example(17, "(float[3, 1] x) => (y) <float[1] scale> { y = LayerNormalization(x, scale) }"),
    ),
    Quirk(
        "LayerNormalization RMSNormalization",
        "a normalization cannot broadcast its scale or bias",
        Effect.FAILS,
        releases(first="1.21", last="1.23"),
        broadcasts_beyond_rows,
        example=Example(17, "(float[2, 3, 4] x) => (y) <float[1] scale> { y = LayerNormalization(x, scale) }"),
    ),
    Quirk(
        "LayerNormalization",
        "a normalization cannot broadcast its scale or bias",
        Effect.FAILS,
        releases(last="1.20"),
        _broadcasts_weights,
        "Size of scale and bias (if provided) must match this",
        example=Example(17, "(float[2, 3, 4] x) => (y) <float[2, 1, 4] scale> { y = LayerNormalization(x, scale) }"),
    ),
    Quirk(
        "LRN",
        "LRN takes only an odd size",
        Effect.FAILS,
        ORT,
        lambda node: attribute(node, "size") % 2 == 0,
        "% 2 == 1 was false",
        example=Example(13, "(float[4, 4, 2, 2] x) => (y) { y = LRN<size = 2>(x) }"),
    ),
    Quirk(
        "LRN",
        "LRN takes only 4-D input",
        Effect.FAILS,
        ORT,
        lambda node: rank(node.inputs[0]) not in (None, 4),
        "NumDimensions() == 4 was false",
        example=Example(13, "(float[1, 4, 5] x) => (y) { y = LRN<size = 3>(x) }"),
    ),
]
