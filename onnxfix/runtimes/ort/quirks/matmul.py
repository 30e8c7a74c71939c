"""Quirks that several providers have in Einsum."""

import onnx_ir as ir

from onnxfix.graph.einsum_equations import equation
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases


def _reorders_after_inner_sum(einsum: ir.Node) -> bool:
    """The kernel assumes that the axes left after the sum are the leading ones. It orders an ellipsis first."""
    (labels, *others), wanted = equation(einsum)
    axes = sorted(dict.fromkeys(labels), key=str.isalpha)
    kept = [label for label in axes if label in wanted]
    return not others and kept != wanted and kept != axes[: len(kept)]


QUIRKS = [
    Quirk(
        "Einsum",
        "an Einsum of one operand cannot both sum over an inner axis and reorder the rest",
        Effect.FAILS,
        releases("cpu", last="1.24") | releases("cuda", last="1.24"),
        _reorders_after_inner_sum,
        "The candidate output does not match the actual output's shape",
        example=Example(13, '(float[2, 3, 4] x) => (y) { y = Einsum<equation = "ijk->ki">(x) }'),
    ),
]
