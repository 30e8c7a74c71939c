"""Checks each rewrite on its own, on tensors captured from the original, so that no error can travel or grow."""

from dataclasses import dataclass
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
from onnxfix.verification.subject import Subject

NOISE_FACTOR = 4
_CAPTURED = "captured:"


@dataclass(frozen=True)
class Culprit:
    tensor: str
    detail: str
    feed: Feed


class Pieces:
    """The result's changed nodes, cut loose at every tensor that both models have."""

    def __init__(self, original: Subject, result: Subject) -> None:
        self._original, self._result = original, result
        before, after = original.model.graph, result.model.graph
        shared = {value.name for node in after for value in node.outputs}
        self._cuts = {
            value.name: value.type
            for node in before
            for value in node.outputs
            if value.name and value.name in shared and stored_tensor(value) is None
            if isinstance(value.type, ir.TensorType) and is_numpy_type(value.type.dtype)
        }
        affected = changes.downstream(after, changes.changed_nodes(after, before), lambda v: v.name in self._cuts)
        self.tensors = [value.name or "" for value in affected if value.name in self._cuts and is_used(value)]
        self.covers_outputs = all(value.name in self._cuts for value in affected if value.is_graph_output())

    def first_culprit(
        self, reference: Runner, runner: Runner, feed: Feed, tolerance: Tolerance, provider: str, level: str
    ) -> Culprit | None:
        """The first tensor that differs beyond the tolerance and beyond its own sensitivity to rounding."""
        if not self.tensors:
            return None
        theirs, ours = self._cut(self._original), self._cut(self._result)
        wanted = {value.name or "" for model in (theirs, ours) for value in model.graph.inputs}
        names = sorted(name.removeprefix(_CAPTURED) for name in wanted if name.startswith(_CAPTURED))
        captured = self._original.capture(reference, names, [feed])[0]
        if len(captured) < len(names):
            raise RunFailure("the original does not run with its tensors exposed")
        local_feed = feed | {_CAPTURED + name: captured[name] for name in names}
        rng = np.random.default_rng(0)
        shaken = {name: jitter(array, rng) for name, array in local_feed.items()}
        expected, noisy = reference.run(self._original.write(theirs), [local_feed, shaken], level="none")
        (actual,) = runner.run(self._result.write(ours), [local_feed], provider, level=level)
        expected, actual = outputs_of(expected), outputs_of(actual)
        for index, name in enumerate(self.tensors):
            if not tolerance.accepts(actual[index], expected[index]):
                found = difference(actual[index], expected[index], tolerance.steps)
                noise = difference(noisy[index], expected[index]).error if isinstance(noisy, list) else 0.0
                if tolerance.is_users or not found.error <= NOISE_FACTOR * min(noise, tolerance.share * 100):
                    return Culprit(name, found.detail, local_feed)
        return None

    def save_repro(self, culprit: Culprit, folder: Path) -> None:
        """Write `original.onnx`, `repaired.onnx` and `inputs.npz`, which `onnxfix verify` takes as they are."""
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
                    stand_ins.setdefault(value, ir.Value(name=f"{_CAPTURED}{value.name}", type=self._cuts[value.name]))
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


def _only(tensor: str, pieces: ir.Model) -> onnx.ModelProto:
    import onnx_graphsurgeon as gs

    restore_declarations(pieces.graph)
    whole = in_memory(pieces)
    graph = gs.import_onnx(whole)
    graph.outputs = [output for output in graph.outputs if output.name == tensor]
    proto: onnx.ModelProto = gs.export_onnx(graph.cleanup(remove_unused_graph_inputs=True), do_type_check=False)
    proto.ir_version = max(whole.ir_version, 4)  # graphsurgeon does not list initializers as inputs
    return proto
