"""Lays out the plot of each tensor's range along the graph, against the limit of float16."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from onnxfix.legality.float16 import LARGEST
from onnxfix.verification.claims import TensorRange

WIDTH, HEIGHT, LEFT = 720, 220, 56
_PADDING = 18
_MOST_TICKS = 6


class Point(NamedTuple):
    x: float
    y: float
    style: str  # "float32", "float16" or "overflow"
    caption: str


class Plot(NamedTuple):
    points: list[Point]
    ticks: list[tuple[float, str]]  # the y coordinate and label of each power of ten
    limit: float  # the y coordinate of float16's largest number


def plot(ranges: Sequence[TensorRange]) -> Plot:
    """The vertical axis is logarithmic."""
    peaks = [1, LARGEST, *(one.peak for one in ranges)]
    low, high = math.floor(math.log10(min(peaks))), math.ceil(math.log10(max(peaks)))

    def height(value: float) -> float:
        return round(_PADDING + (HEIGHT - 2 * _PADDING) * (high - math.log10(value)) / (high - low), 1)

    def point(index: int, one: TensorRange) -> Point:
        x = round(LEFT + (WIDTH - LEFT - _PADDING) * (index + 0.5) / len(ranges), 1)
        style = "float32" if not one.is_float16 else "overflow" if one.peak > LARGEST else "float16"
        return Point(x, height(one.peak), style, f"{one.tensor} ({one.op}): {one.peak:,.6g}")

    powers = range(low, high + 1, math.ceil((high - low) / _MOST_TICKS))
    ticks = [(height(10.0**power), f"1e{power}") for power in powers]
    return Plot([point(index, one) for index, one in enumerate(ranges)], ticks, height(LARGEST))
