"""Neighbouring axes that an operator treats alike, and that can therefore be merged into one."""

import itertools
from collections.abc import Hashable, Sequence

from onnxfix.graph.values import Dim, same_size

Shape = tuple[Dim, ...]


def runs(roles: Sequence[Hashable | None]) -> list[list[int]]:
    """Group neighbouring axes that have equal roles. An axis whose role is None has size 1, and is left out."""
    kept = [axis for axis, role in enumerate(roles) if role is not None]
    return [list(group) for _, group in itertools.groupby(kept, roles.__getitem__)]


def aligned(shapes: Sequence[Shape]) -> list[Shape]:
    """Pad the shapes to one rank with leading axes of size 1, as broadcasting does."""
    longest = max(map(len, shapes))
    return [(1,) * (longest - len(shape)) + shape for shape in shapes]


def broadcast_runs(shapes: Sequence[Shape]) -> list[list[int]]:
    """The groups of axes along which the same operands are repeated."""

    def role(axis: int, sizes: Shape) -> Hashable | None:
        full = [size for size in sizes if size != 1]
        if not full:
            return None
        return tuple(size == 1 for size in sizes) if all(same_size(full[0], size) for size in full[1:]) else axis

    return runs([role(axis, sizes) for axis, sizes in enumerate(zip(*aligned(shapes), strict=True))])
