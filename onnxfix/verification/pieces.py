"""Checks each rewrite on its own, on tensors captured from the original, so that no error can travel or grow."""

import contextlib
import pickle
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix.files.writing import in_memory
from onnxfix.graph import is_used, stored_tensor
from onnxfix.graph.chains import reachable
from onnxfix.graph.inference import restore_declarations
from onnxfix.runtime import RunFailure, outputs_of
from onnxfix.runtime.rigs import Rig
from onnxfix.verification import changes, reproducers
from onnxfix.verification.compare import difference, jitter
from onnxfix.verification.inputs import Feed
from onnxfix.verification.narrow_types import is_numpy_type
from onnxfix.verification.reference import Reference
from onnxfix.verification.subject import Subject, keep_only
from onnxfix.verification.tolerance import Tolerance, leeway_of

NOISE_FACTOR = 4
_MOST_EXCUSED = 100  # times the tolerance, however sensitive a tensor is
# These round to 8 bits inside, where no input can reproduce it, so a float twin has no tolerance to meet.
_QUANTIZING_INSIDE = ("DynamicQuantizeLSTM", "QAttention")

Allowance = Callable[[list[ir.Node], list[ir.Node]], Tolerance]  # for these nodes of the original and the result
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
        self._values = [{value.name: value for node in graph for value in node.outputs} for graph in (before, after)]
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

    def first_culprit(self, feed: int, rig: Rig, level: str, allowed: Allowance) -> Culprit | None:
        """The first tensor that differs beyond its own nodes' tolerance and beyond its sensitivity to rounding."""
        if not self.tensors:
            return None
        local_feed, expected, noise = self._expectation(feed)
        actual = outputs_of(rig.attempt(self._paths[1], [local_feed], level)[0]) or []
        suspect = None
        for name, got, want, sensitivity in zip(self.tensors, actual, expected, noise, strict=True):
            before, after = (_piece(values[name], self._cuts) for values in self._values)
            tolerance, leeway = allowed(before, after), leeway_of(self._values[0][name])
            if not tolerance.accepts(got, want, leeway):
                found = difference(got, want, leeway)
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
        oracle, feed, path = self._reference.oracle, self._reference.feeds[index], self._paths[0]
        assert oracle
        captured = self._original.capture(oracle, sorted(self._stand_ins), [feed])[0]
        if len(captured) < len(self._stand_ins):
            raise RunFailure("the original does not run with its tensors exposed")
        local_feed = feed | {stand_in: captured[name] for name, stand_in in self._stand_ins.items()}
        rng = np.random.default_rng(0)
        # Apart, since the tensors of one run can take gigabytes.
        (noisy,) = oracle(path, [{name: jitter(array, rng) for name, array in local_feed.items()}])
        expected = outputs_of(oracle(path, [local_feed])[0])
        moved = noisy if isinstance(noisy, list) else expected
        return local_feed, expected, [difference(a, b).error for a, b in zip(moved, expected, strict=True)]

    def reproducer(self, culprit: Culprit) -> dict[str, bytes]:
        """The files for `onnxfix verify`."""
        protos = {
            name: _only(culprit.tensor, self._cut(subject))
            for name, subject in (("original", self._original), ("repaired", self._result))
        }
        inputs = {info.name: info for proto in protos.values() for info in proto.graph.input}
        for proto in protos.values():
            del proto.graph.input[:]
            proto.graph.input.extend(inputs.values())
        feed = {name: culprit.feed[name] for name in inputs if name in culprit.feed}
        return reproducers.files({name: proto.SerializeToString() for name, proto in protos.items()}, feed)

    def _cut(self, subject: Subject) -> ir.Model:
        model = subject.fresh_model()
        values = {value.name: value for node in model.graph for value in node.outputs}
        outputs = [values[name] for name in self.tensors]
        nodes = list(dict.fromkeys(node for value in outputs for node in _piece(value, self._cuts)))
        cuts = dict.fromkeys(value for node in nodes for value in changes.reads(node) if value.name in self._cuts)
        for value in (*outputs, *cuts):
            value.type = value.type or self._cuts[value.name or ""]
            self._stand_ins.update({value.name or "": f"{value.name} (captured)"} if value in cuts else {})
        keep_only(model, nodes, outputs, {value: self._stand_ins[value.name or ""] for value in cuts})
        return model


def _piece(value: ir.Value, cuts: Container[str | None]) -> list[ir.Node]:
    """The nodes that compute a value from the tensors that both models have."""

    def sources(node: ir.Node) -> list[ir.Node]:
        return [source for read in changes.reads(node) if read.name not in cuts and (source := read.producer())]

    last = value.producer()
    return [last, *reachable(last, sources, lambda node: True)] if last else []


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
