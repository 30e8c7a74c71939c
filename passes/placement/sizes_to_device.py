"""Avoids host-to-device copies of sizes, which are in host memory, where a node on the device reads them."""

import contextlib

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, attribute, constant, dims, op_name, rank
from onnxfix.graph.nodes import ASK_FOR_SIZES
from onnxfix.graph.terms import Term, const, operands
from onnxfix.graph.values import contents, element_count
from onnxfix.legality.forecast import Forecast, Survivor
from onnxfix.legality.placement import Layout
from onnxfix.rewrite import Unsupported, relocates

_OPSET = 13
_LONGEST_VECTOR = 8  # each element takes a kernel launch
# Range computes in float64, so it cannot reproduce the huge number that stands for the open end of a Slice.
_LARGEST_NUMBER = 2**31
_INDICES = (ir.DataType.INT64, ir.DataType.INT32)


@relocates
def slice_instead_of_gather(editor: Editor, layout: Layout) -> None:
    """Pick the position with a Slice, whose bounds stay on the CPU.

    Gather needs its index on the GPU, so `x[n - 1]` copies the size there.
    """
    for step, slot in layout.unwanted_uploads():
        if op_name(step.node) == "Gather" and slot == 1 and rank(step.inputs[1]) == 0 and step.node is step.owner:
            for node in step.nodes:
                op, axis = Builder(_OPSET), attribute(node, "axis", 0)
                x, index = operands(op, node, 2)
                index = index.to(ir.DataType.INT64)
                start = (index < 0).Where(index + x.shape.Gather(const(op, axis)), index)
                editor.replace(node, op.draft(node, x.part(start, start + 1, axis).Squeeze([axis]).value))


@relocates
def bring_sizes_to_device(editor: Editor, layout: Layout) -> None:
    """Hand each size to the GPU as `Range(n, n + 1, 1)`, and compute what follows from it there.

    Range reads its operands on the CPU and writes its result on the GPU, so it needs no copy. This also keeps ONNX
    Runtime from moving a node to the CPU because it reads only sizes and inputs of the model.
    """
    forecast = layout.forecast
    data = {value for step in forecast.misplaced for value in step.node.outputs}
    needs = [*layout.unwanted_uploads()]
    needs += [(step, slot) for step in forecast.misplaced for slot, v in enumerate(step.inputs) if v not in data]
    order = {node: index for index, node in enumerate(all_nodes(editor.model.graph))}
    device_values = _DeviceValues(editor, forecast)
    for step, slot in sorted(needs, key=lambda need: order[need[0].owner]):
        if (value := step.inputs[slot]) in forecast.on_host and value and step.node is step.owner:
            with contextlib.suppress(Unsupported):
                moved = device_values.on_device(value, before=step.node)
                for node in step.nodes:
                    editor.set_input(node, slot, moved)


class _DeviceValues:
    """Builds the device's equivalent of a value on the host, once for each value."""

    def __init__(self, editor: Editor, forecast: Forecast) -> None:
        self._editor, self._on_host = editor, forecast.on_host
        self._chosen = {step.node: step for step in forecast.chosen}
        self._moved: dict[ir.Value, ir.Value] = {}
        self._sizes = {v for v in forecast.on_host if (source := v.producer()) and source.op_type in ASK_FOR_SIZES}
        for step in forecast.chosen:
            if all(value in self._sizes or _is_small_constant(value) for value in _value_inputs(step)):
                self._sizes.update(value for value in step.node.outputs if value.dtype in _INDICES)

    def on_device(self, value: ir.Value, before: ir.Node) -> ir.Value:
        pending = [value]
        while pending:  # a long chain would exceed Python's recursion limit
            if (current := pending[-1]) in self._moved:
                pending.pop()
            elif constant(current) is not None or (current in self._sizes and _is_short(current)):
                op = Builder(_OPSET)
                self._insert(op, {current: _by_range(Term(op, current))}, before)
            elif (source := current.producer()) not in self._chosen or source is None or source.graph is None:
                raise Unsupported("only the CPU can compute it")
            elif missing := [v for v in self._chosen[source].inputs if v in self._on_host and v not in self._moved]:
                pending += filter(None, missing)
            else:
                op = Builder(source.version or _OPSET)
                recomputed = op.like(source, [v and self._moved.get(v, v) for v in self._chosen[source].inputs])
                self._insert(op, dict(zip(source.outputs, recomputed, strict=True)), before)
        return self._moved[value]

    def _insert(self, op: Builder, replacements: dict[ir.Value, ir.Value], before: ir.Node) -> None:
        self._editor.insert(op.take(), before=before)
        self._moved |= replacements


def _by_range(sizes: Term) -> ir.Value:
    """Rebuild a constant or a short vector of sizes with nodes that write to device memory without a copy."""
    op, shape = sizes.op, list(dims(sizes.value) or ())
    if (known := constant(sizes.value)) is not None:
        return op.Identity(op.const(known))
    count = int(element_count(sizes.value))
    elements = [sizes.element(at) for at in range(count)] if shape else [sizes.to(ir.DataType.INT64)]
    parts = [const(op, [n]) if isinstance(n, int) else n.Range(n + 1, 1) for n in elements]
    whole = parts[0].Concat(*parts[1:], axis=0) if count > 1 else parts[0]
    return whole.Reshape(const(op, shape)).to(sizes.dtype).value


def _is_short(value: ir.Value) -> bool:
    return 0 < element_count(value) <= _LONGEST_VECTOR


def _value_inputs(step: Survivor) -> tuple[ir.Value | None, ...]:
    """The inputs that the output's values come from. The bounds of a Slice only select among them."""
    return step.inputs[:1] if step.node.op_type == "Slice" else step.inputs


def _is_small_constant(value: ir.Value | None) -> bool:
    known = contents(value)
    return known is not None and known.dtype != object and bool((abs(known.astype(float)) < _LARGEST_NUMBER).all())
