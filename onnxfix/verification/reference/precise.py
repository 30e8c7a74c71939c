"""Computes a reference on a copy that neither overflows in 16-bit floats nor saturates in 8-bit products."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix import files
from onnxfix.graph import Builder, Editor, all_graphs, all_nodes, op_name
from onnxfix.graph.inference import Declaration, declare, declared
from onnxfix.graph.nodes import all_values
from onnxfix.legality.conditions.saturation import INTEGER_KERNELS, Signed, saturating_operands
from onnxfix.runtimes import Runner
from onnxfix.runtimes.runner import Feed, Run
from onnxfix.verification.model_under_test import ModelUnderTest

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "precision", "softmax_precision", "stash_type", "to")


class PreciseRunner(Runner):
    """Runs a more precise copy of each model, but takes and returns the model's own types."""

    def __init__(self, inner: Runner, scratch: Path, models: Sequence[ModelUnderTest]) -> None:
        """The runner will get only `models` and pieces of them, so it makes copies only if one of them needs it."""
        super().__init__(inner.runtime, inner.version, inner.device)
        self._inner, self._scratch = inner, scratch
        self._needs_copies = any(_is_imprecise(model.model.graph) for model in models)

    @property
    def product(self) -> str:
        return self._inner.product

    def run(self, model: Path, feeds: Sequence[Feed]) -> Sequence[Run]:
        if not self._needs_copies:
            return self._inner.run(model, feeds)
        given = ModelUnderTest(files.read(model), self._scratch)
        copy = given.fresh_model()
        is_half = [_element_type(value) == ir.DataType.FLOAT16 for value in copy.graph.outputs]
        if is_widened := make_precise(copy):
            feeds = [converted(feed, np.float16, np.float32) for feed in feeds]
        with given.temporary(copy) as path:
            runs = self._inner.run(path, feeds)
        return [
            [converted(item, np.float32, np.float16) if half else item for item, half in zip(run, is_half, strict=True)]
            if is_widened and isinstance(run, list)
            else run
            for run in runs
        ]

    def keeping_sessions(self) -> Runner:
        return self if self._needs_copies else PreciseRunner(self._inner.keeping_sessions(), self._scratch, ())

    def durations(self) -> Sequence[float]:
        return self._inner.durations()

    def executed(self, model: Path, feeds: Sequence[Feed]) -> set[str] | None:
        return self._inner.executed(model, feeds)


def make_precise(copy: ir.Model) -> bool:
    """Edit a scratch copy. Returns whether it had 16-bit floats, which are now float32."""
    _avoid_saturation(copy)
    if has_halves := _has_halves(copy.graph):
        _widen(copy)
    for value in all_values(copy.graph):
        if not (value.is_graph_input() or value.is_graph_output()):
            declare(value, None)
    return has_halves


def _is_imprecise(graph: ir.Graph) -> bool:
    return _has_halves(graph) or any(_saturating(graph)) or any(map(_has_stale_shape, all_values(graph)))


def _has_stale_shape(value: ir.Value) -> bool:
    """Whether the declared shape is wrong. A runtime may size its buffers, or fold a Shape, by it."""
    stated = declared(value)
    if stated is None or stated.shape is None or value.shape is None or value.is_graph_output():
        return False
    return any(isinstance(size, int) and size != real for size, real in zip(stated.shape, value.shape, strict=False))


def _saturating(graph: ir.Graph) -> Iterator[Signed]:
    return (one for node in all_nodes(graph) if op_name(node) in INTEGER_KERNELS for one in saturating_operands(node))


def _avoid_saturation(model: ir.Model) -> None:
    """In a scratch copy, shift int8 operands and their zero points to uint8, which never saturates."""
    editor = Editor(model)
    for node, *positions in list(_saturating(model.graph)):
        node.resize_inputs(max(len(node.inputs), positions[-1] + 1))
        for position in positions:
            op = Builder(editor.opset)
            signed = op.Cast(node.inputs[position] or np.int8(0), to=ir.DataType.INT32)
            unsigned = op.Cast(op.Add(signed, 128), to=ir.DataType.UINT8)
            editor.insert(op.take(), before=node)
            editor.set_input(node, position, unsigned)


def _has_halves(graph: ir.Graph) -> bool:
    """A BitCast depends on the width of its type, so a model with one stays as it is."""
    has_halves = any(_element_type(value) in _HALVES for value in all_values(graph))
    return has_halves and not any(node.op_type == "BitCast" for node in all_nodes(graph))


def _element_type(value: ir.Value) -> ir.DataType | None:
    return value.type.dtype if isinstance(value.type, ir.TensorType | ir.SequenceType | ir.OptionalType) else None


def _widen(model: ir.Model) -> None:
    """Edits a typed scratch copy to compute in float32. Weights stay narrow on disk, behind a Cast."""
    editor, wide = Editor(model), ir.DataType.FLOAT
    for value in all_values(model.graph):
        if _element_type(value) in _HALVES and value.type and not value.is_initializer():
            value.type = _widened(value.type)
            stated = declared(value)
            declare(value, Declaration(value.type, stated.shape if stated else None))
    for node in all_nodes(model.graph):
        for name, found in list(node.attributes.items()):
            if found.type == ir.AttributeType.TENSOR and found.value.dtype in _HALVES:
                node.attributes[name] = ir.AttrTensor(name, ir.Tensor(found.value.numpy().astype(np.float32)))
            elif found.type == ir.AttributeType.TYPE_PROTO and found.value.type.dtype in _HALVES:
                kind = ir.TypeAndShape(_widened(found.value.type), found.value.shape)
                node.attributes[name] = ir.AttrTypeProto(name, kind)
            elif name in _TYPE_ATTRIBUTES and found.value in _HALVES:
                node.attributes[name] = ir.AttrInt64(name, wide)
    for graph in list(all_graphs(model.graph)):
        for weight in list(graph.initializers.values()):
            if weight.dtype in _HALVES and (uses := list(weight.uses())):
                cast = (op := Builder(editor.opset)).Cast(weight, to=wide)
                editor.insert(op.take(), before=graph[0])
                for reader, position in uses:
                    reader.replace_input_with(position, cast)


def _widened(kind: ir.TypeProtocol) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_widened(kind.elem_type))
    return ir.TensorType(ir.DataType.FLOAT)


def converted(item: Any, old: type, new: type) -> Any:
    """Convert the arrays of type `old` in a feed or an output to `new`."""
    if isinstance(item, Mapping):
        return {name: converted(part, old, new) for name, part in item.items()}
    if isinstance(item, list):
        return [converted(part, old, new) for part in item]
    with np.errstate(over="ignore"):
        return item.astype(new) if isinstance(item, np.ndarray) and item.dtype == old else item
