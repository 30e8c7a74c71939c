"""Float32 copies of a model: one measures its tensors, and one rounds any chosen set of them to float16.

ONNX Runtime's CPU provider keeps float32 between float16 nodes, so the model itself shows no overflow there.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Editor,
    all_graphs,
    attribute,
    consumers,
    dims,
    is_used,
    label,
    op_name,
    stored_tensor,
)
from onnxfix.graph.fills import MOVES, fills
from onnxfix.graph.inference import Declaration, declare
from onnxfix.graph.nodes import all_values
from onnxfix.graph.values import Array
from onnxfix.runtimes import RunFailure, Runner
from onnxfix.runtimes.runner import Feed, Run
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.reference import precise

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
EXACT = 0.0  # as a tensor's scale: it is not rounded
PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_SCALES = "onnxfix.scales"
_LARGEST_WEIGHT = 2**18  # elements. Rounding larger ones in every run would take most of the time.
_FIRST_OPSET_WITH_WHERE = 9
# Measured on WebGPU: a float16 sum of n terms has about this times the root of n of one rounding's error.
_ERROR_PER_TERM = 0.7
# A run's work is counted in elements. These make the other costs comparable to that of rounding one.
_ELEMENTS_PER_TENSOR, _TERMS_PER_ELEMENT, _WEIGHTS_PER_ELEMENT = 2**13, 2**8, 2**3

Scales = Mapping[int, float]  # by a tensor's position: the factor at which it is rounded. One that is missing is exact.


class Tensor(NamedTuple):
    name: str
    op: str  # of the node that computes it
    node: str
    is_rounded: bool  # whether the target holds it in float16
    is_mask: bool
    is_at_product: bool  # whether a product computes or reads it, and so would be widened with it
    origin: int  # the position of the tensor whose elements it holds. Its own, unless its node only moves them.


class Measurement(NamedTuple):
    outputs: list[Any]  # in float32
    peaks: Array  # each tensor's largest finite magnitude
    work: float  # what one run on this feed costs


class Emulation:
    def __init__(
        self,
        model: ModelUnderTest,
        runner: Runner,
        *,
        accumulates: bool = False,
        converts: bool = False,
        lacks_float32: bool = False,
    ) -> None:
        """With `accumulates`, a product adds up its terms in float16.

        With `converts`, the model is in float32, and every tensor but a mask counts as one that would become float16.
        With `lacks_float32`, every tensor is rounded, whatever its type.
        """
        self._model, self._runner, self.accumulates = model, runner, accumulates
        self.lacks_float32 = lacks_float32
        self._rounds_given = converts or lacks_float32
        graph = model.model.graph
        masks = fills(graph)

        origins: dict[ir.Value | None, int] = {}

        def described(position: int, value: ir.Value) -> Tensor:
            node, name = value.producer(), value.name or ""
            is_only_returned = value in graph.outputs and not value.uses()
            is_rounded = value not in masks if converts else value.dtype == HALF and not is_only_returned
            is_rounded |= lacks_float32
            source = "a constant" if stored_tensor(value) else op_name(node) if node else "an input"
            origin = origins.get(node.inputs[0], position) if node and op_name(node) in MOVES else position
            if is_rounded:
                origins[value] = origin
            is_at_product = any(op_name(one) in PRODUCTS for one in (node, *consumers(value)) if one)
            where = label(node) if node else name
            return Tensor(name, source, where, is_rounded, value in masks, is_at_product, origin)

        self.tensors = [described(position, value) for position, value in enumerate(self._floats(graph))]

    def measure(self, feeds: Sequence[Feed]) -> list[Measurement | None]:
        """None for a feed that does not run."""
        copy, values = self._copy()
        editor, peaks, counts = Editor(copy), [], []
        end, op = _append_identity(editor, copy.graph.outputs[0], copy.graph[-1]), Builder(editor.opset)
        for value in values:
            if value.graph is copy.graph:
                size = op.Concat(op.Reshape(op.Abs(value), [-1]), [0.0], axis=0)
                peaks.append(op.ReduceMax(op.Where(op.Less(size, math.inf), size, 0.0), keepdims=1))
                counts.append(op.Shape(size))
            else:  # a subgraph returns nothing but its outputs
                peaks.append(op.const([math.nan]))
                counts.append(op.const([0]))
        copy.graph.outputs.extend([op.Concat(*peaks, axis=0), op.Concat(*counts, axis=0)])
        editor.insert(op.take(), before=end)
        rates = np.array([1 + _terms(value.producer()) / _TERMS_PER_ELEMENT for value in values])
        weights = sum(tensor.size for tensor in map(stored_tensor, all_values(copy.graph)) if tensor is not None)
        fixed = len(values) * _ELEMENTS_PER_TENSOR + weights / _WEIGHTS_PER_ELEMENT
        with self._model.temporary(copy) as path:
            runs = self._run(path, feeds)
        return [
            Measurement(run[:-2], run[-2], fixed + run[-1] @ rates) if isinstance(run, list) else None for run in runs
        ]

    def run(self, feeds: Sequence[Feed], choices: Sequence[Scales]) -> list[list[Any] | None]:
        """The outputs for each feed with its own choice of tensors to round. None where the rounding made it fail."""
        vectors = np.zeros((len(choices), len(self.tensors) + 1), np.float32)
        vectors[:, -1] = 1
        for vector, scales in zip(vectors, choices, strict=True):
            vector[list(scales)] = list(scales.values())
        runs = self._run(self._rounding, [{**feed, _SCALES: one} for feed, one in zip(feeds, vectors, strict=True)])
        if any(isinstance(run, list) and np.isfinite(run[-1]) for run in runs):
            raise RunFailure("the runtime skips the rounding")
        return [run[:-1] if isinstance(run, list) else None for run in runs]

    def _run(self, path: Path, feeds: Sequence[Feed]) -> Sequence[Run]:
        feeds = [precise.converted(feed, np.float16, np.float32) for feed in feeds]
        if self._model.is_random:  # only the first run of a session draws the same numbers
            return [run for feed in feeds for run in self._runner.run(path, [feed])]
        return self._runner.keeping_sessions().run(path, feeds)

    @cached_property
    def _rounding(self) -> Path:
        """An input switches each tensor's rounding, so that one file serves the whole search."""
        copy, values = self._copy()
        editor, graph = Editor(copy), copy.graph
        scales = ir.Value(name=_SCALES, type=ir.TensorType(FLOAT), shape=ir.Shape([len(values) + 1]))
        declare(scales, Declaration(scales.type, scales.shape))
        graph.inputs.append(scales)

        def rounded(op: Builder, value: ir.Value, position: int) -> ir.Value:
            scale = op.Gather(scales, position)
            half = op.Identity(op.Cast(op.Mul(value, scale), to=HALF))  # two Casts in a row would be dropped
            result = op.Div(op.Cast(half, to=FLOAT), scale)
            if self.accumulates and (gain := _ERROR_PER_TERM * math.sqrt(_terms(value.producer()))) > 1:
                result = op.Add(value, op.Mul(op.Sub(result, value), gain))
            return op.Where(op.Greater(scale, EXACT), result, value)

        with editor.batch():
            for position, value in enumerate(values):
                if self.tensors[position].is_rounded and self.tensors[position].origin == position:
                    uses, place = list(value.uses()), _append_identity(editor, value, value.producer())
                    for reader, index in uses:
                        reader.replace_input_with(index, place.outputs[0])
                    outputs = place.graph.outputs if place.graph is not None else []
                    for index in [index for index, output in enumerate(outputs) if output is value]:
                        outputs[index] = place.outputs[0]
                    op = Builder(editor.opset)
                    editor.replace(place, op.draft(place, rounded(op, value, position)))
        # The last output has to overflow. It shows that the rounding takes place.
        end, op = _append_identity(editor, scales, graph[-1]), Builder(editor.opset)
        graph.outputs.append(rounded(op, op.const(1e5), len(values)))
        editor.insert(op.take(), before=end)
        return self._model.write(copy)

    def _copy(self) -> tuple[ir.Model, list[ir.Value]]:
        copy = self._model.fresh_model()
        values = list(self._floats(copy.graph))
        precise.make_precise(copy)
        copy.opset_imports[""] = max(copy.opset_imports[""], _FIRST_OPSET_WITH_WHERE)
        return copy, values

    def _floats(self, graph: ir.Graph) -> Iterator[ir.Value]:
        """In the order of the nodes. A float16 weight, and what is given to a float16 model, is rounded already."""
        for scope in all_graphs(graph):
            given = dict.fromkeys([*scope.inputs, *scope.initializers.values()] if self._rounds_given else ())
            for value in (*given, *(value for node in scope for value in node.outputs)):
                tensor = stored_tensor(value) or value.const_value
                is_float = isinstance(value.type, ir.TensorType) and value.dtype in (HALF, FLOAT)
                is_wanted = not tensor or (
                    self._rounds_given and tensor.dtype == FLOAT and tensor.size <= _LARGEST_WEIGHT
                )
                if is_float and is_used(value) and is_wanted:
                    yield value


def _terms(node: ir.Node | None) -> int:
    """How many terms a product adds up for each element. 1 for any other node, or if that is unknown."""
    if node is None or op_name(node) not in ("Conv", "Gemm", "MatMul"):
        return 1
    left, right = (tuple(dims(value) or ()) for value in node.inputs[:2])
    if op_name(node) == "MatMul":
        sizes = left[-1:] if left and isinstance(left[-1], int) else right[-2:-1]
    else:
        sizes = right[1:] if op_name(node) == "Conv" or attribute(node, "transB") else right[:1]
    return math.prod(size for size in sizes if isinstance(size, int))


def _append_identity(editor: Editor, value: ir.Value, after: ir.Node | None) -> ir.Node:
    """A node to insert others before. Without `after`, it comes first in the value's graph."""
    node = ir.Node("", "Identity", [value], name=editor.fresh_name("emulation"), version=editor.opset)
    node.outputs[0].name, node.outputs[0].type = editor.fresh_name("emulation_output"), value.type
    graph = value.graph if after is None else after.graph
    assert graph is not None
    if after is None and len(graph):
        graph.insert_before(graph[0], node)
    elif after is None:
        graph.append(node)
    else:
        graph.insert_after(after, node)
    return node
