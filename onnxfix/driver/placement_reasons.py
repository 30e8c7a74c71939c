"""Why a copy or a piece of control flow has to stay, and which frozen shapes would remove it."""

import shlex
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import all_nodes, label, op_name, stored_tensor, subgraphs, unreliable_sizes
from onnxfix.graph.freezing import open_sizes
from onnxfix.graph.nodes import ASK_FOR_SIZES
from onnxfix.graph.values import contents, untagged
from onnxfix.legality.forecast import Copy
from onnxfix.legality.kinds import MISPLACED
from onnxfix.legality.placement import Crossing, Layout


class _Roots(NamedTuple):
    """What a value depends on."""

    data: str | None = None  # names one source of data that it depends on, if there is any
    shapes: frozenset[str] = frozenset()  # the dynamic sizes, as `--freeze-shape` takes them


class Obstacles:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._roots: dict[ir.Value, _Roots] = {}
        self._inputs: dict[ir.Value, frozenset[ir.Value]] = {}  # the graph inputs upstream

    def __call__(self, crossing: Crossing) -> str | None:
        subject = crossing.subject
        if isinstance(subject, ir.Value):
            return f"if you always pass the same value, add --freeze-value {shlex.quote(f'{subject.name}=VALUE')}"
        if not crossing.problem.effect:
            return self._layout.rules.copy_advice
        if isinstance(subject, Copy):
            reader, side = op_name(subject.readers[0][0].owner), "GPU" if subject.to_device else "CPU"
            return f"{reader} reads it on the {side}, and it {self._why(subject.value)}"
        if op_name(subject) == "If" and subject.inputs[0] is not None:
            return f"its condition {self._why(subject.inputs[0])}"
        if crossing.problem.kind == MISPLACED:
            return "the sizes that it reads cannot be brought to the GPU"
        return "onnxfix does not unroll loops" if subgraphs(subject) else "the data decides how large its result is"

    def _why(self, value: ir.Value) -> str:
        if not self._roots:
            self._trace(self._layout.graph)
        data, shapes = self._roots.get(value, _Roots("an inlined function body"))
        if data or not shapes:
            return f"depends on {data or 'an operator that onnxfix cannot evaluate'}"
        flags = " ".join(f"--freeze-shape {shlex.quote(shape)}" for shape in sorted(shapes))
        return f"depends on dynamic sizes; {flags} would remove it"

    def _trace(self, graph: ir.Graph) -> None:
        for value in graph.inputs:
            if stored_tensor(value) is None:
                self._roots[value], self._inputs[value] = _Roots(f"the input {value.name}"), frozenset([value])
        for node in all_nodes(graph):
            read = [value for inner in all_nodes([node]) for value in inner.inputs if value is not None]
            upstream = frozenset().union(*(self._inputs.get(value, ()) for value in read))
            sizes = contents(node.outputs[0]) if node.outputs else None
            if sizes is not None and None not in list(sizes.flat):
                roots = _Roots(None, frozenset(f"{untagged(size)}=N" for size in sizes.flat if isinstance(size, str)))
            elif unreliable_sizes.asks_for_size(node, unreliable_sizes.UNSTEADY):
                roots = _Roots("a size that the data decides")
            elif node.op_type in ASK_FOR_SIZES:
                roots = _Roots(None, frozenset(shape for value in upstream for shape in open_sizes(value)))
            else:
                known = [self._roots[value] for value in read if value in self._roots]
                data = next((one.data for one in known if one.data), None)
                roots = _Roots(data, frozenset().union(*(one.shapes for one in known)))
            for value in node.outputs:
                self._roots[value], self._inputs[value] = roots, upstream
            for value in (value for body in subgraphs(node) for value in body.inputs):
                self._roots[value] = _Roots(f"the iteration of {label(node)}")
