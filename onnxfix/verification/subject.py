"""A model under verification, with the scratch copies that runs need."""

import contextlib
import itertools
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix import files
from onnxfix.graph import Editor, all_graphs, all_nodes, attribute, constant, op_name
from onnxfix.graph.inference import infer_graph, restore_declarations, set_declarations_aside
from onnxfix.graph.inlining import InlinedFunctions
from onnxfix.graph.nodes import SMALL, all_values
from onnxfix.runtime import Runner
from onnxfix.verification import saturation
from onnxfix.verification.compare import jitter
from onnxfix.verification.inputs import Feed

_RANDOM = frozenset("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split())
_copies = itertools.count()


class Subject:
    def __init__(self, source: files.Source, scratch: Path) -> None:
        self.source, self._scratch = source, scratch

    @cached_property
    def model(self) -> ir.Model:
        """Sorted, inlined and typed, for reading only."""
        return self.fresh_model()

    @cached_property
    def is_random(self) -> bool:
        return any(map(_is_random, all_nodes(self.model.graph)))

    @cached_property
    def file(self) -> Path:
        """The model as it is: the very file, where ONNX Runtime can open that."""
        return self.source.runnable_path or self.copy

    @cached_property
    def copy(self) -> Path:
        return files.write_temporary(self.source.load(), self._new_path())

    @cached_property
    def path(self) -> Path:
        """The model to take numbers from: a copy, if the file's own would depend on chance or on the processor."""
        return self.write(self.fresh_model()) if self.is_random or saturation.threatens(self.model.graph) else self.file

    def fresh_model(self) -> ir.Model:
        model = self.source.load()
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            with contextlib.suppress(ValueError):  # a cycle, which the run reports
                graph.sort()
        model.opset_imports.setdefault("", 13)
        for node in all_nodes(model.graph):
            node.version = model.opset_imports.get(node.domain, 1)
        set_declarations_aside(model.graph)
        InlinedFunctions(Editor(model))
        model.functions.clear()
        infer_graph(model.graph)
        for node in filter(_is_random, all_nodes(model.graph)):
            # ONNX Runtime's global seed is mixed with the node's index, which any repair shifts.
            if attribute(node, "seed") is None:
                seed = zlib.crc32((node.outputs[0].name or "").encode()) % 2**20
                node.attributes["seed"] = ir.convenience.convert_attribute(
                    "seed", seed if _is_dropout(node) else 1.0 * seed
                )
        return model

    def write(self, model: ir.Model) -> Path:
        saturation.avoid(model.graph)
        restore_declarations(model.graph)
        return files.write_temporary(model, self._new_path())

    def capture(self, runner: Runner, names: Sequence[str], feeds: Sequence[Feed]) -> list[dict[str, Any]]:
        """For each feed, these values of the main graph; none for a feed that the model refuses."""
        if not names:
            return [{} for _ in feeds]
        model = self.fresh_model()
        values = {value.name: value for value in all_values(model.graph) if value.graph is model.graph}
        model.graph.outputs.clear()
        model.graph.outputs.extend(values[name] for name in names)
        runs = runner.run(self.write(model), feeds, level="none")
        return [dict(zip(names, run, strict=True)) if isinstance(run, list) else {} for run in runs]

    def with_jittered_weights(self, seed: int) -> Path:
        """A copy whose floating-point weights are off by rounding errors."""
        model = self.fresh_model()

        def jittered(tensor: ir.TensorProtocol, index: int) -> ir.TensorProtocol:
            def compute() -> ir.TensorProtocol:
                return ir.Tensor(jitter(tensor.numpy(), np.random.default_rng([seed, index])))

            return ir.LazyTensor(compute, tensor.dtype, ir.Shape(tensor.shape.numpy()))

        weights = (value for graph in all_graphs(model.graph) for value in graph.initializers.values())
        for index, value in enumerate(weights):
            if (tensor := value.const_value) is not None and tensor.size > SMALL and tensor.dtype.is_floating_point():
                value.const_value = jittered(tensor, index)
        return self.write(model)

    def _new_path(self) -> Path:
        return self._scratch / f"copy-{next(_copies)}.onnx"


def _is_dropout(node: ir.Node) -> bool:
    return op_name(node) == "Dropout"


def _is_random(node: ir.Node) -> bool:
    if _is_dropout(node):
        training = constant(node.inputs[2]) if len(node.inputs) > 2 and node.inputs[2] is not None else False
        return training is None or bool(np.any(training))
    return op_name(node) in _RANDOM
