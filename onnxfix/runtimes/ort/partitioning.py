"""Predicts which nodes ONNX Runtime leaves on the CPU, and which values it copies between host and device.

The rules are those of `GetCpuPreferredNodes` (fallback_cpu_capability.cc) and of transformer_memcpy.cc.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnxfix.graph import subgraphs, type_name
from onnxfix.graph.nodes import ASK_FOR_SIZES
from onnxfix.graph.values import element_count
from onnxfix.legality.forecast import Copy, Forecast, Survivor, is_data
from onnxfix.runtimes.ort.loading import Loader
from onnxfix.runtimes.ort.tables import Kernel

_LARGEST_SMALL_INITIALIZER = 100
SIZED_ON_DEVICE = ("Compress", "NonMaxSuppression", "NonZero")
_SLOW_ON_CPU = ("float16", "bfloat16", "float8")

KernelOf = Callable[[ir.Node], Kernel | None]


def forecast(graph: ir.Graph, loader: Loader, kernel_of: KernelOf, *, spares_sizes: bool = True) -> Forecast:
    result = Forecast(spares_sizes)
    _Scope(graph, loader, kernel_of, result).place()
    return result


class _Scope:
    """Places one graph or subgraph. A value from an outer scope reaches it without a Memcpy node."""

    def __init__(self, graph: ir.Graph, loader: Loader, kernel_of: KernelOf, result: Forecast) -> None:
        self._graph, self._loader, self._kernel_of, self._result = graph, loader, kernel_of, result
        self._sizes: set[ir.Value] = set()  # the host values that the walk from the pinned outputs has reached
        self._sources: dict[ir.Value, Survivor] = {}
        self._readers: dict[tuple[ir.Value, bool], list[tuple[Survivor, int]]] = defaultdict(list)  # True: on the host

    def place(self) -> None:
        chosen = [step for step in self._loader.survivors(self._graph) if self._place(step)]
        self._result.chosen += chosen
        self._result.misplaced += self._on_data(chosen)
        for (value, on_host), readers in self._readers.items():
            source = self._sources.get(value)
            if source is not None:
                is_copied = (value in self._result.on_host) != on_host
            else:
                is_copied = not on_host and (value, True) in self._readers
                # Attention's total length is only an upper bound in a capture; the real lengths are on the device.
                is_bound = all(reader.node.op_type == "GroupQueryAttention" for reader, _ in readers)
                if on_host and (value, False) not in self._readers and value in self._graph.inputs and not is_bound:
                    self._result.host_inputs.append(value)
            if is_copied:
                self._result.copies.append(Copy(value, not on_host, source, tuple(readers)))

    def _place(self, step: Survivor) -> bool:
        """Place one node. Returns whether it has a kernel, yet is moved to the CPU as shape arithmetic."""
        node, kernel = step.node, self._kernel_of(step.node)
        is_reached = self._result.spares_sizes and not self._sizes.isdisjoint(step.inputs)
        is_chosen = is_reached and kernel is not None and self._seems_to_be_arithmetic(step, kernel)
        if node.op_type in SIZED_ON_DEVICE and kernel is not None and not is_chosen:
            self._result.waiting.append(step.owner)
        for slot, value in enumerate(step.inputs):
            if value is not None and not self._loader.is_constant(value) and not value.is_initializer():
                self._readers[value, kernel is None or is_chosen or slot in kernel.pinned_inputs].append((step, slot))
        for slot, value in enumerate(node.outputs):
            self._sources[value] = step
            if kernel is None or is_chosen or slot in kernel.pinned_outputs:
                self._result.on_host.add(value)
                if kernel is not None or is_reached:
                    self._sizes.add(value)
        if bodies := subgraphs(node):
            self._result.control_flow.append(step.owner)
            for body in bodies:
                _Scope(body, self._loader, self._kernel_of, self._result).place()
        return is_chosen

    def _seems_to_be_arithmetic(self, step: Survivor, kernel: Kernel) -> bool:
        for slot, value in enumerate(step.inputs):
            if value is None or (type_name(value) or "").startswith(_SLOW_ON_CPU):
                return False
            if self._loader.is_constant(value) or value.is_initializer():
                if element_count(value) > _LARGEST_SMALL_INITIALIZER:
                    return False
            elif not self._is_input(value) and (value not in self._sizes or slot in kernel.pinned_inputs):
                return False
        return True

    def _is_input(self, value: ir.Value) -> bool:
        return value.is_graph_input() and value.graph is self._graph and not value.is_initializer()

    def _on_data(self, chosen: list[Survivor]) -> list[Survivor]:
        """The chosen nodes that compute something other than a size from an input's data."""
        data: set[ir.Value | None] = {v for v in self._graph.inputs if self._is_input(v) and is_data(v)}
        tainted = []
        for step in chosen:
            if not data.isdisjoint(step.inputs) and step.node.op_type not in ASK_FOR_SIZES:
                data.update(step.node.outputs)
                tainted.append(step)
        wanted: set[ir.Value | None] = set(self._graph.outputs)
        wanted.update(value for value, on_host in self._readers if not on_host)
        return list(_leading_to(wanted, tainted))[::-1]


def _leading_to(wanted: set[ir.Value | None], steps: list[Survivor]) -> Iterable[Survivor]:
    for step in reversed(steps):
        if not wanted.isdisjoint(step.node.outputs):
            wanted.update(step.inputs)
            yield step
