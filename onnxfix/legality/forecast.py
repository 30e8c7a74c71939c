"""What a runtime is predicted to leave on the CPU, and to copy between host and device."""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import rank
from onnxfix.graph.values import element_count


class Survivor(NamedTuple):
    node: ir.Node
    inputs: tuple[ir.Value | None, ...]  # equal values are replaced by the first of them
    owner: ir.Node  # the node in the model: `node` itself, or the one whose function body holds it
    nodes: list[ir.Node]  # `node` and the duplicates that are merged into it


class Copy(NamedTuple):
    """One MemcpyFromHost or MemcpyToHost."""

    value: ir.Value
    to_device: bool
    source: Survivor | None  # None for an input of the graph
    readers: tuple[tuple[Survivor, int], ...]  # each with the index of the input that reads the copy

    @property
    def ends(self) -> list[Survivor]:
        return [*filter(None, [self.source]), *(reader for reader, _ in self.readers)]


@dataclass
class Forecast:
    spares_sizes: bool = True  # whether the runtime moves shape arithmetic to the CPU
    chosen: list[Survivor] = field(default_factory=list)  # moved to the CPU as shape arithmetic
    misplaced: list[Survivor] = field(default_factory=list)  # the chosen nodes that work on the model's data
    control_flow: list[ir.Node] = field(default_factory=list)
    waiting: list[ir.Node] = field(default_factory=list)  # nodes that read their output's size from the device
    copies: list[Copy] = field(default_factory=list)
    on_host: set[ir.Value] = field(default_factory=set)  # the computed values that are on the host
    host_inputs: list[ir.Value] = field(default_factory=list)  # the inputs whose elements only the host reads


def is_data(value: ir.Value) -> bool:
    """Whether the value looks like tensor data, as opposed to a length, a position or a factor."""
    is_float = isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
    return rank(value) not in (0, 1) or (is_float and element_count(value) > 1)
