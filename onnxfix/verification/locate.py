"""Checks each rewrite on its own, on tensors captured from the original, so that no error can travel or grow."""

import contextlib
import itertools
import os
import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix.errors import OnnxfixError
from onnxfix.files.writing import in_memory
from onnxfix.graph import is_used, stored_tensor
from onnxfix.graph.inference import declare, restore_declarations
from onnxfix.graph.nodes import release
from onnxfix.runtime import RunFailure, Runner, outputs_of
from onnxfix.verification import changes
from onnxfix.verification.compare import Tolerance, difference, jitter
from onnxfix.verification.inputs import Feed, is_numpy_type
from onnxfix.verification.reference import Reference
from onnxfix.verification.subject import Subject

NOISE_FACTOR = 4
_REPRO_FILES = ("original.onnx", "repaired.onnx", "inputs.npz")
_MOST_EXCUSED = 100  # times the tolerance, however sensitive a tensor is
# These round to 8 bits inside, where no input can reproduce it, so a float twin has no tolerance to meet.
_QUANTIZING_INSIDE = ("DynamicQuantizeLSTM", "QAttention")

_Expectation = tuple[Feed, list[Any], list[float]]


@dataclass(frozen=True)
class Culprit:
    tensor: str
    detail: str
    feed: Feed
    is_dequantized: bool = False  # it may differ only by the original's own rounding; no other tensor differs


class Pieces:
    """The result's changed nodes, cut loose at every tensor that both models have."""

    def __init__(self, reference: Reference, result: Subject) -> None:
        assert reference.subject
        self._reference, self._original, self._result = reference, reference.subject, result
        self._stand_ins: dict[str, str] = {}  # a tensor's name -> the input that replaces it in the pieces
        self._stored: dict[int, Path] = {}
        before, after = self._original.model.graph, result.model.graph
        shared = {value.name for node in after for value in node.outputs}
        self._cuts = {
            value.name: value.type
            for node in before
            for value in node.outputs
            if value.name and value.name in shared and stored_tensor(value) is None
            if isinstance(value.type, ir.TensorType) and is_numpy_type(value.type.dtype)
        }
        self._dequantized = _rounded_inside(before) - _rounded_inside(after)
        self._changed = changes.changed_nodes(after, before)
        affected = changes.downstream(after, self._changed, lambda v: v.name in self._cuts)
        self.tensors = [value.name or "" for value in affected if value.name in self._cuts and is_used(value)]
        self._cover_outputs = all(value.name in self._cuts for value in affected if value.is_graph_output())

    def account_for(self, outputs: set[int]) -> bool:
        """Whether these outputs can differ only by way of the pieces."""
        graph = self._result.model.graph
        reached = set(changes.downstream(graph, self._changed))
        return self._cover_outputs and all(graph.outputs[position] in reached for position in outputs)

    def first_culprit(
        self, feed: int, runner: Runner, provider: str, level: str, tolerance: Tolerance
    ) -> Culprit | None:
        """The first tensor that differs beyond the tolerance and beyond its own sensitivity to rounding."""
        if not self.tensors:
            return None
        local_feed, expected, noise = self._expectation(feed)
        actual = outputs_of(runner.run(self._paths[1], [local_feed], provider, level=level, exact_integers=True)[0])
        suspect = None
        for name, got, want, sensitivity in zip(self.tensors, actual, expected, noise, strict=True):
            if not tolerance.accepts(got, want):
                found = difference(got, want, tolerance.steps)
                excused = NOISE_FACTOR * min(sensitivity, _MOST_EXCUSED * tolerance.share)
                if tolerance.is_users or found.error > excused:
                    if name not in self._dequantized:
                        return Culprit(name, found.detail, local_feed)
                    suspect = suspect or Culprit(name, found.detail, local_feed, is_dequantized=True)
        return suspect

    @cached_property
    def _paths(self) -> list[Path]:
        return [subject.write(self._cut(subject)) for subject in (self._original, self._result)]

    def _expectation(self, feed: int) -> _Expectation:
        """Kept on disk between uses, since a large model's tensors take gigabytes for each feed."""
        if feed in self._stored:
            with self._stored[feed].open("rb") as source:
                stored: _Expectation = pickle.load(source)
            return stored
        made, path = self._run_original(feed), self._paths[0].with_suffix(f".{feed}.pickle")
        with contextlib.suppress(OSError), path.open("wb") as sink:  # on a full disk, it is made again
            pickle.dump(made, sink, pickle.HIGHEST_PROTOCOL)
            sink.flush()
            self._stored[feed] = path
        return made

    def _run_original(self, index: int) -> _Expectation:
        """The pieces' inputs for one of the reference's feeds, their outputs, and how rounding moves each."""
        runner, feed, path = self._reference.runner, self._reference.feeds[index], self._paths[0]
        assert runner
        captured = self._original.capture(runner, sorted(self._stand_ins), [feed])[0]
        if len(captured) < len(self._stand_ins):
            raise RunFailure("the original does not run with its tensors exposed")
        local_feed = feed | {stand_in: captured[name] for name, stand_in in self._stand_ins.items()}
        rng = np.random.default_rng(0)
        # Apart, since the tensors of one run can take gigabytes.
        (noisy,) = runner.run(path, [{name: jitter(array, rng) for name, array in local_feed.items()}], level="none")
        expected = outputs_of(runner.run(path, [local_feed], level="none")[0])
        moved = noisy if isinstance(noisy, list) else expected
        return local_feed, expected, [difference(a, b).error for a, b in zip(moved, expected, strict=True)]

    def save_repro(self, culprit: Culprit, parent: Path) -> Path:
        """Write the files for `onnxfix verify`: into a numbered subfolder, if their names are taken."""
        folders = itertools.chain([parent], (parent / str(number) for number in itertools.count(2)))
        folder = next(place for place in folders if not any(os.path.lexists(place / name) for name in _REPRO_FILES))
        protos = {
            name: _only(culprit.tensor, self._cut(subject))
            for name, subject in (("original", self._original), ("repaired", self._result))
        }
        inputs = {info.name: info for proto in protos.values() for info in proto.graph.input}
        arrays: dict[str, Any] = {f"in:{name}": culprit.feed[name] for name in inputs if name in culprit.feed}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, proto in protos.items():
                del proto.graph.input[:]
                proto.graph.input.extend(inputs.values())
                (folder / f"{name}.onnx").write_bytes(proto.SerializeToString())
            np.savez(folder / "inputs.npz", **arrays)
        except OSError as error:
            raise OnnxfixError(f"cannot write the reproducer to {folder}: {error.strerror}") from error
        return folder

    def _cut(self, subject: Subject) -> ir.Model:
        model = subject.fresh_model()
        graph = model.graph
        values = {value.name: value for node in graph for value in node.outputs}
        graph.outputs.clear()
        graph.outputs.extend(values[name] for name in self.tensors)
        needed, unneeded = set(graph.outputs), []
        stand_ins: dict[ir.Value, ir.Value] = {}
        for node in reversed(graph):
            if needed.isdisjoint(node.outputs):
                unneeded.append(node)
                continue
            for value in changes.reads(node):
                if value.name in self._cuts:
                    name = self._stand_ins.setdefault(value.name, f"{value.name} (captured)")
                    stand_ins.setdefault(value, ir.Value(name=name, type=self._cuts[value.name]))
                else:
                    needed.add(value)
        release(unneeded)
        graph.remove(unneeded)
        for value, stand_in in stand_ins.items():
            for reader, position in list(value.uses()):
                reader.replace_input_with(position, stand_in)
        kept = [value for value in graph.inputs if value in needed]
        graph.inputs.clear()
        graph.inputs.extend([*kept, *stand_ins.values()])
        for name in [name for name, value in graph.initializers.items() if value not in needed]:
            del graph.initializers[name]
        for value in graph.outputs:
            value.type = value.type or self._cuts[value.name or ""]
            declare(value, None)
        return model


def _rounded_inside(graph: ir.Graph) -> set[str | None]:
    return {value.name for node in graph if node.op_type in _QUANTIZING_INSIDE for value in node.outputs}


def _only(tensor: str, pieces: ir.Model) -> onnx.ModelProto:
    import onnx_graphsurgeon as gs

    restore_declarations(pieces.graph)
    whole = in_memory(pieces)
    graph = gs.import_onnx(whole)
    graph.outputs = [output for output in graph.outputs if output.name == tensor]
    proto: onnx.ModelProto = gs.export_onnx(graph.cleanup(remove_unused_graph_inputs=True), do_type_check=False)
    proto.ir_version = max(whole.ir_version, 4)  # graphsurgeon does not list initializers as inputs
    return proto
