"""A model under verification, with the scratch copies that runs need."""

import contextlib
import itertools
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix import files
from onnxfix.graph import Editor, all_nodes, attribute, constant, dims, op_name, stored_tensor
from onnxfix.graph.extraction import extract, reads
from onnxfix.graph.inference import infer_graph, restore_declarations, set_declarations_aside
from onnxfix.graph.inlining import InlinedFunctions
from onnxfix.runtimes import Runner, outputs_of
from onnxfix.runtimes.runner import Feed
from onnxfix.verification import narrow_types

CAPTURED = " (captured)"  # ends the name of an input that stands for one of the model's own tensors
_RENAMED = "onnxfix.has_unnamed_nodes"
_RANDOM = frozenset("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split())
_copies = itertools.count()


class ModelUnderTest:
    def __init__(self, source: files.Source, scratch: Path) -> None:
        self.source, self._scratch = source, scratch

    @cached_property
    def model(self) -> ir.Model:
        """Sorted, inlined and typed, for reading only."""
        return self.fresh_model()

    @cached_property
    def is_random(self) -> bool:
        return any(map(is_random, self.model.graph))

    @cached_property
    def file(self) -> Path:
        """The unchanged model: the source file itself if a runtime can open it, or else a copy."""
        return self.source.runnable_path or self.copy

    @cached_property
    def copy(self) -> Path:
        if not (self.source.faults or self.source.held()):  # copy the bytes, since saving would normalize them
            (path := self._new_path()).write_bytes(self.source.skeleton)
            return path
        return files.write_temporary(self.source.load(), self._new_path())

    @cached_property
    def has_narrow_interface(self) -> bool:
        return narrow_types.at_interface(self.model.graph)

    @cached_property
    def runnable(self) -> Path:
        """The file, or a copy whose random operators have seeds and whose inputs and outputs NumPy can hold."""
        return self.write(self.fresh_model()) if self.is_random or self.has_narrow_interface else self.file

    @cached_property
    def named(self) -> Path:
        """The file, or a copy with the node names that `model` has: a runtime's log tells nodes apart by name."""
        return self.write(self.fresh_model(), is_fed=False) if self.model.meta.get(_RENAMED) else self.file

    def at_sizes(self, shapes: Mapping[str, Sequence[int]], *, keep: bool = False) -> ir.Model:
        """The model with its shapes inferred from these inputs' shapes. Without `keep`, the next call reuses it."""
        model = self.fresh_model() if keep else self._sized
        for value, declared in zip(model.graph.inputs, self.model.graph.inputs, strict=True):
            shape = shapes.get(value.name or "", dims(declared))
            value.shape = None if shape is None else ir.Shape(shape)
        infer_graph(model.graph)
        return model

    @cached_property
    def _sized(self) -> ir.Model:
        return self.fresh_model()

    def fresh_model(self) -> ir.Model:
        model = typed_model(self.source)
        names: set[str | None] = {None, ""}
        for index, node in enumerate(all_nodes(model.graph)):
            if node.name in names:
                node.name, model.meta[_RENAMED] = f"{node.op_type}#{index}", True
            names.add(node.name)
        for node in filter(_is_random_op, all_nodes(model.graph)):
            # ONNX Runtime's global seed is mixed with the node's index, which any repair shifts.
            if attribute(node, "seed") is None:
                seed = zlib.crc32((node.outputs[0].name or "").encode()) % 2**20
                node.attributes["seed"] = ir.convenience.convert_attribute(
                    "seed", seed if _is_dropout(node) else 1.0 * seed
                )
        return model

    def write(self, model: ir.Model, *, is_fed: bool = True) -> Path:
        if is_fed:
            narrow_types.widen_interface(model)
        restore_declarations(model.graph)
        return files.write_temporary(model, self._new_path())

    @contextlib.contextmanager
    def temporary(self, model: ir.Model, *, is_fed: bool = True) -> Iterator[Path]:
        """Like `write`, for a search that would otherwise leave many copies of a large model."""
        path = self.write(model, is_fed=is_fed)
        try:
            yield path
        finally:
            for file in path.parent.glob(f"{path.name}*"):
                with contextlib.suppress(OSError):  # Windows keeps a file that a process has mapped
                    file.unlink()

    def segment(self, start: int, stop: int, fed: Collection[str] = (), skipped: Collection[str] = ()) -> ir.Model:
        """A model of the nodes from `start` to `stop` and their constants. Other values that they read are inputs.

        So are the values named in `fed`, which are outputs too, and the results of the operators that are `skipped`.
        """
        model = self.fresh_model()
        nodes = list(model.graph)
        inside = dict.fromkeys(node for node in nodes[start:stop] if node.op_type not in skipped)
        cut = {value: value.name for value in computed_at_run_time(nodes) if value.producer() not in inside}
        cut |= {value: f"{value.name}{CAPTURED}" for node in inside for value in node.outputs if value.name in fed}
        later = (value for node in nodes[start:] if node not in inside for value in reads(node))
        # Some runtimes refuse a constant as an output, which would put the blame on a Constant node.
        wanted = {*model.graph.outputs, *(value for value in later if stored_tensor(value) is None), *cut}
        extract(model, [value for node in inside for value in node.outputs if value in wanted], cut.get)
        return model

    def capture(self, runner: Runner, names: Sequence[str], feed: Feed) -> dict[str, Any]:
        """Run the model, and return these values of its main graph. Raises `RunFailure` if it does not run."""
        if not names:
            return {}
        model = self.fresh_model()
        values = {value.name: value for node in model.graph for value in node.outputs}
        extract(model, [values[name] for name in names])
        with self.temporary(model) as path:
            return dict(zip(names, outputs_of(runner.run(path, [feed])[0]) or (), strict=True))

    def _new_path(self) -> Path:
        return self._scratch / f"copy-{next(_copies)}.onnx"


def typed_model(source: files.Source) -> ir.Model:
    """Sorted, with its functions inlined and its types and shapes inferred."""
    model = source.load()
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
    return model


def computed_at_run_time(nodes: Iterable[ir.Node]) -> Iterator[ir.Value]:
    """The outputs of these sorted nodes that depend on an input or on random numbers."""
    constants: set[ir.Value] = set()
    for node in nodes:
        if all(value in constants or stored_tensor(value) for value in reads(node)) and not is_random(node):
            constants.update(node.outputs)
        else:
            yield from node.outputs


def is_random(node: ir.Node) -> bool:
    """Whether the node, or one in its subgraphs, draws random numbers."""
    return any(map(_is_random_op, all_nodes([node])))


def _is_dropout(node: ir.Node) -> bool:
    return op_name(node) == "Dropout"


def _is_random_op(node: ir.Node) -> bool:
    if _is_dropout(node):
        training = constant(node.inputs[2]) if len(node.inputs) > 2 and node.inputs[2] is not None else False
        return training is None or bool(np.any(training))
    return op_name(node) in _RANDOM
