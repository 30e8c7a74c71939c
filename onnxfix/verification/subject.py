"""A model under verification, with the scratch copies that runs need."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix import files
from onnxfix.graph import Editor, all_graphs, all_nodes, attribute, constant, op_name, stored_tensor
from onnxfix.graph.inference import Declaration, declare, infer_graph, restore_declarations, set_declarations_aside
from onnxfix.graph.inlining import InlinedFunctions
from onnxfix.graph.nodes import SMALL, all_values, release
from onnxfix.runtime import RunFailure
from onnxfix.verification import narrow_types, saturation
from onnxfix.verification.changes import reads
from onnxfix.verification.compare import jitter
from onnxfix.verification.inputs import Feed

_RENAMED = "onnxfix.has_unnamed_nodes"
_RANDOM = frozenset("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split())
_copies = itertools.count()

Oracle = Callable[[Path, Sequence[Feed]], Sequence[list[Any] | RunFailure]]  # runs a model, and is trusted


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
        if not (self.source.faults or self.source.held()):  # the very bytes, since writing tidies them
            (path := self._new_path()).write_bytes(self.source.skeleton)
            return path
        return files.write_temporary(self.source.load(), self._new_path())

    @cached_property
    def path(self) -> Path:
        """The model to take numbers from: a copy, if the file's own would depend on chance or on the processor."""
        graph = self.model.graph
        needs_copy = self.is_random or saturation.threatens(graph) or narrow_types.at_interface(graph)
        return self.write(self.fresh_model()) if needs_copy else self.file

    @cached_property
    def named(self) -> Path:
        """The model with the names that `model` has, since a runtime's log tells nodes apart by nothing else."""
        return self.write(self.fresh_model(), as_it_is=True) if self.model.meta.get(_RENAMED) else self.file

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
        names: set[str | None] = {None, ""}
        for index, node in enumerate(all_nodes(model.graph)):
            if node.name in names:
                node.name, model.meta[_RENAMED] = f"{node.op_type}#{index}", True
            names.add(node.name)
        for node in filter(_is_random, all_nodes(model.graph)):
            # ONNX Runtime's global seed is mixed with the node's index, which any repair shifts.
            if attribute(node, "seed") is None:
                seed = zlib.crc32((node.outputs[0].name or "").encode()) % 2**20
                node.attributes["seed"] = ir.convenience.convert_attribute(
                    "seed", seed if _is_dropout(node) else 1.0 * seed
                )
        return model

    def write(self, model: ir.Model, *, as_it_is: bool = False) -> Path:
        if not as_it_is:
            saturation.avoid(model.graph)
            narrow_types.widen_interface(model)
        restore_declarations(model.graph)
        return files.write_temporary(model, self._new_path())

    @contextlib.contextmanager
    def temporary(self, model: ir.Model, *, as_it_is: bool = False) -> Iterator[Path]:
        """A search may write many copies of a large model."""
        path = self.write(model, as_it_is=as_it_is)
        try:
            yield path
        finally:
            for file in path.parent.glob(f"{path.name}*"):
                with contextlib.suppress(OSError):  # Windows keeps a file that a process has mapped
                    file.unlink()

    def segment(self, start: int, stop: int) -> ir.Model:
        """These nodes of the main graph, with the constants that they need. What else they read becomes an input."""
        model = self.fresh_model()
        graph, nodes = model.graph, list(model.graph)
        fixed: set[ir.Value | None] = {value for value in graph.initializers.values() if stored_tensor(value)}
        for node in nodes[:start]:
            fixed.update(node.outputs if fixed.issuperset(reads(node)) and not _is_random(node) else ())
        kept, needed = nodes[start:stop], {value for node in nodes[start:stop] for value in reads(node)}
        for node in reversed(nodes[:start]):
            if fixed.intersection(needed, node.outputs):
                kept.insert(0, node)
                needed.update(reads(node))
        later = {*graph.outputs, *(value for node in nodes[stop:] for value in reads(node))}
        results = [value for node in nodes[start:stop] for value in node.outputs if value in later]
        cuts = [value for node in nodes[:start] for value in node.outputs if value in needed and value not in fixed]
        keep_only(model, kept, results, {value: value.name or "" for value in cuts})
        return model

    def capture(self, oracle: Oracle, names: Sequence[str], feeds: Sequence[Feed]) -> list[dict[str, Any]]:
        """For each feed, these values of the main graph; none for a feed that the model refuses."""
        if not names:
            return [{} for _ in feeds]
        model = self.fresh_model()
        values = {value.name: value for value in all_values(model.graph) if value.graph is model.graph}
        model.graph.outputs.clear()
        model.graph.outputs.extend(values[name] for name in names)
        with self.temporary(model) as path:
            runs = oracle(path, feeds)
        return [dict(zip(names, run, strict=True)) if isinstance(run, list) else {} for run in runs]

    def with_jittered_weights(self, seed: int) -> ir.Model:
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
        return model

    def _new_path(self) -> Path:
        return self._scratch / f"copy-{next(_copies)}.onnx"


def keep_only(model: ir.Model, nodes: list[ir.Node], outputs: list[ir.Value], cuts: Mapping[ir.Value, str]) -> None:
    """Cut a scratch copy down to these nodes. They read each of the `cuts` from a new input of the given name."""
    graph, kept = model.graph, set(nodes)
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    release(dropped := [node for node in graph if node not in kept])
    graph.remove(dropped)
    stand_ins = {value: ir.Value(name=name, type=value.type, shape=value.shape) for value, name in cuts.items()}
    for value, stand_in in stand_ins.items():
        declare(stand_in, Declaration(value.type, value.shape and ir.Shape([None] * len(value.shape))))
        for reader, position in list(value.uses()):
            reader.replace_input_with(position, stand_in)
    given = [value for value in graph.inputs if value.uses()]
    graph.inputs.clear()
    graph.inputs.extend([*given, *stand_ins.values()])
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[name]
    for value in outputs:
        declare(value, None)


def _is_dropout(node: ir.Node) -> bool:
    return op_name(node) == "Dropout"


def _is_random(node: ir.Node) -> bool:
    if _is_dropout(node):
        training = constant(node.inputs[2]) if len(node.inputs) > 2 and node.inputs[2] is not None else False
        return training is None or bool(np.any(training))
    return op_name(node) in _RANDOM
