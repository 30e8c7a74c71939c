"""Quirks that several providers have in Pad."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, inputs
from onnxfix.graph.folded import folded_constant
from onnxfix.graph.values import Dim
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Quirk, is_model_input
from onnxfix.runtimes.ort.releases import ORT, releases


def _padded_axes(node: ir.Node, mode: str) -> list[tuple[Dim, int, int]]:
    """The size and the two amounts of each axis, if those are known and the Pad has this mode."""
    _, pads, _, axes = inputs(node, 4)
    amounts, shape = folded_constant(pads), dims(node.inputs[0])
    chosen = range(len(shape or ())) if axes is None else folded_constant(axes)
    if attribute(node, "mode", "constant") != mode or amounts is None or not shape or chosen is None:
        return []
    sizes = [shape[axis % len(shape)] for axis in chosen]
    return list(zip(sizes, amounts.flat, amounts.flat[len(sizes) :], strict=False))


def _may_replace_whole_axis(pad: ir.Node) -> bool:
    """Whether the Pad can crop all of an axis that it also pads, as a shift by one does to a sequence of one."""
    return any(
        min(begin, end) < 0 < max(begin, end) and (not isinstance(size, int) or size + min(begin, end) == 0)
        for size, begin, end in _padded_axes(pad, "constant")
    )


def _may_crop_beyond_the_axis(node: ir.Node) -> bool:
    if attribute(node, "mode", "constant") == "constant" and is_model_input(inputs(node, 4)[1]):
        return True
    axes = _padded_axes(node, "constant")
    return any(isinstance(size, int) and size + min(begin, 0) + min(end, 0) < 0 for size, begin, end in axes)


def reaches_past_the_axis(node: ir.Node, mode: str, spare: int) -> bool | Avoid:
    """Whether an amount is larger than its axis less `spare` elements. A reflection spares the edge."""
    shortest = 1  # the smallest dynamic size that is padded correctly
    for size, begin, end in _padded_axes(node, mode):
        needed = max(begin, end) - min(begin, 0) - min(end, 0) + spare if max(begin, end) > 0 else 0
        if not isinstance(size, int):
            shortest = max(shortest, needed)
        elif size < needed:
            return True
    return shortest > 1 and Avoid(f"fewer than {shortest} elements along a padded axis")


QUIRKS = [
    Quirk(
        "Pad",
        "Pad leaves its result unwritten when it crops all of an axis",
        Effect.WRONG,
        releases(last="1.23"),
        _may_replace_whole_axis,
        example=Example(13, "(float[n, 2] x) => (y) { y = Pad(x, pads, fill) }", n=1, pads=[2, 0, -1, 0], fill=1.5),
    ),
    Quirk(
        "Pad",
        "Pad fails if a negative amount is larger than the axis",
        Effect.FAILS,
        releases(last="1.23"),
        _may_crop_beyond_the_axis,
        "Integer overflow",
        example=Example(13, "(float[2, 3] x) => (y) { y = Pad(x, pads) }", pads=[0, -4, 0, 3]),
    ),
    Quirk(
        "Pad",
        "Pad cannot reflect more than once",
        Effect.WRONG,  # from 1.25 on it fails instead
        ORT,
        lambda node: reaches_past_the_axis(node, "reflect", spare=1),
        example=Example(
            13, '(float[3] x) => (y) { y = Pad<mode = "reflect">(x, pads) }', pads=[4, 4], x=[1, 2, 3], y=[1, 2, 3, 2]
        ),
    ),
]
