"""Faults of the optimizer when it merges Reshapes, or replaces a Gather by a Slice."""

from onnxfix.graph import attribute, dims
from onnxfix.graph.chains import Match, feeds, successions
from onnxfix.graph.folded import is_constant
from onnxfix.graph.inference import declared
from onnxfix.graph.spans import span
from onnxfix.graph.values import Dim, shape_dims
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import FusionQuirk
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.releases import ORT, releases

_RESHAPES = "Reshape Reshape|Squeeze|Unsqueeze* Reshape|Squeeze|Unsqueeze"


def _may_count_from_the_end(match: Match) -> bool:
    """Whether the Range may cross zero. The Slice is right only if both bounds count from the same end."""
    indices, gather = match.nodes
    if is_constant(indices.outputs[0]) or not feeds(indices, gather.inputs[1]):
        return False
    bounds = [span(value) for value in indices.inputs[:2]]
    return any(bound.low < 0 for bound in bounds) and any(bound.high >= 0 for bound in bounds)


def _merged_shape(match: Match) -> tuple[Dim, ...] | None:
    """The shape of the one Reshape that replaces these nodes, if they are replaced."""
    if attribute(match[0], "allowzero") or is_constant(match[0].outputs[0]):
        return None
    results = list(successions(match[-1]))
    stated = (found.shape for found in map(declared, results) if found and found.shape is not None)
    shapes = (*map(dims, results), *map(shape_dims, stated))  # the optimizer believes what the file declares
    return next((shape for shape in shapes if shape is not None and all(isinstance(n, int) for n in shape)), None)


def _merges_reshapes(match: Match) -> frozenset[Release]:
    return releases(first="1.25") if (match[0].version or 1) >= 21 else ORT


def _copies_a_size_for_zero(match: Match) -> bool:
    before = dims(match[0].inputs[0]) or ()
    zeros = (axis for axis, size in enumerate(_merged_shape(match) or ()) if size == 0)
    return any(before[axis : axis + 1] != (0,) for axis in zeros) and feeds(match[-2], match[-1].inputs[0])


def _takes_shape_for_data(match: Match) -> bool:
    return _merged_shape(match) is not None and not feeds(match[-2], match[-1].inputs[0])


QUIRKS = [
    FusionQuirk(
        "[Range] Gather",
        "the optimizer turns a Gather of a Range into a Slice, which counts a negative bound from the end",
        Effect.WRONG,
        ORT,
        _may_count_from_the_end,
        example=Example(
            14,
            "(float[6] x, int64 stop) => (y) { r = Range(start, stop, step) y = Gather(x, r) }",
            start=-2,
            stop=2,
            step=1,
        ),
    ),
    FusionQuirk(
        _RESHAPES,
        "the optimizer merges Reshapes into one, which takes a size of 0 for a size to copy",
        Effect.WRONG,
        releases(first="1.21", last="1.26"),
        lambda match: _copies_a_size_for_zero(match) and _merges_reshapes(match),
        example=Example(
            14,
            "(float[0, 4, 5] x) => (y) { r = Reshape(x, first) y = Reshape<allowzero = 1>(r, second) }",
            first=[2, 10, -1],
            second=[0, 0, 2],
        ),
    ),
    FusionQuirk(
        _RESHAPES,
        "the optimizer merges a Reshape with the one that computes its shape",
        Effect.FAILS,
        releases(first="1.21"),
        lambda match: _takes_shape_for_data(match) and _merges_reshapes(match),
        "of node (_new_reshape) does not match expected type",
        example=Example(
            14,
            "(float[2, 6] x, float[n, 4] like) => (float[3, 4] y)"
            " { sizes = Shape(like) s = Reshape(sizes, flat) y = Reshape(x, s) }",
            flat=[2],
        ),
    ),
]
