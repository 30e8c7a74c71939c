"""Infers the block size that an NCHWc model was packed with.

The file does not record it, and may have been saved on another kind of CPU.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.passes.unfuse.nchwc.blocked_tensors import Contradiction, Filter, Layout
from onnxfix.rewrite import Unsupported

_BLOCK_SIZES = (8, 16)
# Neighbouring taps of trained filters correlate by about 0.9, summed over both axes. Unpacked with the wrong block
# size, they correlate by less than 0.2.
_TRAINED_CORRELATION = 0.3
_UNDECIDED = (
    "the file does not show its block size. Pass --block-size 8 if it was saved on a CPU with AVX2, "
    "or --block-size 16 for AVX-512 or ARM"
)


class Choice(NamedTuple):
    layout: Layout
    evidence: str | None  # None if the block size makes no difference


def choose_layout(graph: ir.Graph, requested: int | None) -> Choice:
    layouts, contradictions = {}, {}
    for block in _BLOCK_SIZES:
        try:
            layouts[block] = Layout(graph, block)
        except Contradiction as contradiction:
            contradictions[block] = str(contradiction)
    if not layouts:
        raise Unsupported(
            "it fits no block size: " + "; ".join(f"with {b}, {why}" for b, why in contradictions.items())
        )
    if len(layouts) == len(_BLOCK_SIZES):
        if not any(map(_differ, *(layout.filters.values() for layout in layouts.values()))):
            return Choice(layouts[_BLOCK_SIZES[0]], None)
        if padded := _unanimous_block_size(layouts, _padding_explains_zeros):
            contradictions = {block: "the weights' zero padding lies elsewhere" for block in layouts if block != padded}
    if requested in contradictions:
        raise Unsupported(f"the file contradicts --block-size {requested}: {contradictions[requested]}")
    if contradictions:
        (block,) = layouts.keys() - contradictions.keys()
        return Choice(layouts[block], "from the file's structure")
    if requested:
        return Choice(layouts[requested], "as given")
    if trained := _unanimous_block_size(layouts, _looks_trained):
        return Choice(layouts[trained], "from the trained weights")
    raise Unsupported(_UNDECIDED)


def _unanimous_block_size(layouts: dict[int, Layout], favours: Callable[[Filter, Filter], bool]) -> int | None:
    """The block size that at least one weight favours, provided that no weight favours the other.

    `favours` gets the same weight twice: unpacked with the block size in question, and with the other one.
    """
    narrow, wide = (layout.filters.values() for layout in layouts.values())
    pairs = [*zip(narrow, wide, strict=True), *zip(wide, narrow, strict=True)]
    votes = {candidate.block for candidate, other in pairs if favours(candidate, other)}
    return votes.pop() if len(votes) == 1 else None


def _differ(candidate: Filter, other: Filter) -> bool:
    return not np.array_equal(candidate.unpacked(), other.unpacked())


def _padding_explains_zeros(candidate: Filter, other: Filter) -> bool:
    """Whether the weight's zeros are exactly its trailing channels, with the candidate's block size only."""
    outputs, channels = candidate.extent
    return candidate.extent != other.extent and outputs > 0 and bool(candidate.unpacked()[:outputs, :channels].all())


def _looks_trained(candidate: Filter, other: Filter) -> bool:
    # An OIHWBo weight keeps each channel's taps together even with the wrong block size, so it proves nothing.
    if not candidate.blocks_inputs:
        return False
    return _tap_correlation(candidate) > max(_TRAINED_CORRELATION, 2 * _tap_correlation(other))


def _tap_correlation(candidate: Filter) -> float:
    kernels = candidate.unpacked()
    if min(kernels.shape[2:]) < 2:
        return 0.0
    neighbours = ((kernels[:, :, 1:], kernels[:, :, :-1]), (kernels[..., 1:], kernels[..., :-1]))
    with np.errstate(invalid="ignore", divide="ignore"):  # constant weights correlate with nothing
        return float(np.nansum([abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) for a, b in neighbours]))
