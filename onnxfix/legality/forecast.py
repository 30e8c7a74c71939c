"""What a runtime is predicted to leave on the CPU, and to copy between host and device."""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import rank
from onnxfix.graph.values import element_count


class Survivor(NamedTuple):
    node: ir.Node
    inputs: tuple[ir.Value | None, ...]  # of equal values, always the first
    owner: ir.Node  # the model's own node: this one, or the one whose body it is part of
    nodes: list[ir.Node]  # this one, and those that are merged into it


class Copy(NamedTuple):
    """One MemcpyFromHost or MemcpyToHost."""

    value: ir.Value
    to_device: bool
    source: Survivor | None  # None for an input of the graph
    readers: tuple[tuple[Survivor, int], ...]  # on the other side, each with its slot

    @property
    def ends(self) -> list[Survivor]:
        return [*filter(None, [self.source]), *(reader for reader, _ in self.readers)]


@dataclass
class Forecast:
    spares_sizes: bool = True  # whether any node is chosen for the CPU at all
    chosen: list[Survivor] = field(default_factory=list)  # they have kernels, but seem to be shape arithmetic
    misplaced: list[Survivor] = field(default_factory=list)  # those of the chosen that work on the model's data
    control_flow: list[ir.Node] = field(default_factory=list)
    waiting: list[ir.Node] = field(default_factory=list)  # their kernels fetch the size of their result from the device
    copies: list[Copy] = field(default_factory=list)
    on_host: set[ir.Value] = field(default_factory=set)  # of the computed values
    host_inputs: list[ir.Value] = field(default_factory=list)  # the inputs whose elements only the host reads


def is_data(value: ir.Value) -> bool:
    """As opposed to a length, a position or a factor."""
    is_float = isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
    return rank(value) not in (0, 1) or (is_float and element_count(value) > 1)
