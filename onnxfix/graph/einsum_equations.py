"""Parses an Einsum's equation into a label for each axis."""

from collections import Counter
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph.nodes import attribute
from onnxfix.graph.values import rank


class Equation(NamedTuple):
    """An ellipsis's axes are numbered from the last, as they broadcast. It has no axes if the rank is unknown."""

    operands: list[list[str]]
    result: list[str]


def equation(einsum: ir.Node) -> Equation:
    before, arrow, after = attribute(einsum, "equation").replace(" ", "").partition("->")
    subscripts = before.split(",")
    ranks = [rank(value) or 0 for value in einsum.inputs] + [0] * len(subscripts)
    spans = [count - len(text.replace("...", "")) for text, count in zip(subscripts, ranks, strict=False)]
    once = sorted(letter for letter, count in Counter(filter(str.isalpha, before)).items() if count == 1)
    return Equation(
        list(map(_labels, subscripts, spans)), _labels(after if arrow else "..." + "".join(once), max(spans))
    )


def _labels(subscript: str, span: int) -> list[str]:
    front, dots, back = subscript.partition("...")
    return [*front, *map(str, range(span * bool(dots), 0, -1)), *back]
