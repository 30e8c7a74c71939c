"""Works out the block size that an NCHWc model was packed with. The file does not say, and this CPU is no evidence."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.passes.unfuse.nchwc.blocked_tensors import Contradiction, Filter, Layout
from onnxfix.rewrite import Unsupported

_BLOCK_SIZES = (8, 16)
# Neighbouring taps of trained kernels correlate by about 0.9 (both axes summed), misread ones by less than 0.2.
_TRAINED_CORRELATION = 0.3
_UNDECIDED = (
    "the file does not show its block size. Pass --block-size 8 if it was saved on a CPU with AVX2, "
    "or --block-size 16 for AVX-512 or ARM"
)


class Choice(NamedTuple):
    layout: Layout
    evidence: str | None  # None if the block size makes no difference


def choose_layout(graph: ir.Graph, requested: int | None) -> Choice:
    layouts, objections = {}, {}
    for block in _BLOCK_SIZES:
        try:
            layouts[block] = Layout(graph, block)
        except Contradiction as objection:
            objections[block] = str(objection)
    if not layouts:
        raise Unsupported("it fits no block size: " + "; ".join(f"with {b}, {why}" for b, why in objections.items()))
    if len(layouts) == len(_BLOCK_SIZES):
        if not any(map(_differ, *(layout.filters.values() for layout in layouts.values()))):
            return Choice(layouts[_BLOCK_SIZES[0]], None)
        if padded := _unanimous(layouts, _padding_explains_zeros):
            objections = {block: "the weights' zero padding lies elsewhere" for block in layouts if block != padded}
    if requested in objections:
        raise Unsupported(f"the file contradicts --block-size {requested}: {objections[requested]}")
    if objections:
        (block,) = layouts.keys() - objections.keys()
        return Choice(layouts[block], "from the file's structure")
    if requested:
        return Choice(layouts[requested], "as given")
    if trained := _unanimous(layouts, _looks_trained):
        return Choice(layouts[trained], "from the trained weights")
    raise Unsupported(_UNDECIDED)


def _unanimous(layouts: dict[int, Layout], speaks_for: Callable[[Filter, Filter], bool]) -> int | None:
    """The block size that some weight speaks for, if none speaks for the other."""
    narrow, wide = (layout.filters.values() for layout in layouts.values())
    pairs = [*zip(narrow, wide, strict=True), *zip(wide, narrow, strict=True)]
    votes = {reading.block for reading, rival in pairs if speaks_for(reading, rival)}
    return votes.pop() if len(votes) == 1 else None


def _differ(reading: Filter, rival: Filter) -> bool:
    return not np.array_equal(reading.unpacked(), rival.unpacked())


def _padding_explains_zeros(reading: Filter, rival: Filter) -> bool:
    """Whether the weight's zeros are exactly its trailing channels, in this reading alone."""
    outputs, channels = reading.extent
    return reading.extent != rival.extent and outputs > 0 and bool(reading.unpacked()[:outputs, :channels].all())


def _looks_trained(reading: Filter, rival: Filter) -> bool:
    # A misread OIHWBo kernel keeps each channel's taps together, so it can correlate too.
    if not reading.blocks_inputs:
        return False
    return _tap_correlation(reading) > max(_TRAINED_CORRELATION, 2 * _tap_correlation(rival))


def _tap_correlation(reading: Filter) -> float:
    kernels = reading.unpacked()
    if min(kernels.shape[2:]) < 2:
        return 0.0
    neighbours = ((kernels[:, :, 1:], kernels[:, :, :-1]), (kernels[..., 1:], kernels[..., :-1]))
    with np.errstate(invalid="ignore", divide="ignore"):  # constant weights correlate with nothing
        return float(np.nansum([abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) for a, b in neighbours]))
