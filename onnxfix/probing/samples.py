"""The tensors that a model's values hold for one feed, computed in the reference runtime as they are needed."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import all_nodes, constant, dims, stored_tensor
from onnxfix.graph.provenance import outer_inputs, upstream
from onnxfix.graph.values import small_constant
from onnxfix.probing import protos
from onnxfix.runtimes import RunFailure, Runner, outputs_of
from onnxfix.runtimes.runner import Feed
from onnxfix.verification.narrow_types import is_narrow, is_numpy_type

_MOST_WEIGHT_BYTES = 256 << 20  # in one run
_INVENTED_SIZE = 3
_OLDEST_OPSET = 7
_keys = itertools.count()


class Samples:
    """Works for the values of drafts too, so the nodes that a rewrite would emit are tried on real tensors."""

    def __init__(self, feed: Feed, references: Sequence[Runner], scratch: Path) -> None:
        """The `references` are asked in turn, until one can run the nodes."""
        self._feed, self._references, self._scratch = feed, references, scratch
        self._key = f"onnxfix.sample.{next(_keys)}"

    def set(self, value: ir.Value, tensor: Any) -> None:
        value.meta[self._key] = tensor

    def computed(self, values: Sequence[ir.Value]) -> list[Any]:
        """The tensors, with None for each that no reference can compute."""
        for nodes in _runs(list(upstream(values, self._is_settled))):
            self._compute(nodes, values)
        return list(map(self._known, values))

    def operand(self, value: ir.Value) -> Any:
        """The tensor, or else a random one. None if not even its type and rank are known."""
        known = self._known(value)
        return _invented(value) if known is None else known

    def second_opinion(self, model: onnx.ModelProto, feed: Feed) -> list[Any] | None:
        """The outputs in the last reference."""
        return self._outputs(model, feed, self._references[-1:])

    def _outputs(self, model: onnx.ModelProto, feed: Feed, references: Sequence[Runner]) -> list[Any] | None:
        with protos.written(model, self._scratch) as path:
            for reference in references:
                with contextlib.suppress(RunFailure):
                    return outputs_of(reference.run(path, [feed])[0])
        return None

    def _known(self, value: ir.Value) -> Any:
        if (stored := constant(value)) is not None:
            return stored
        if value.producer() is None and value.name and value.name in self._feed and not is_narrow(value.type):
            return self._feed[value.name]
        return value.meta.data.get(self._key) if value.const_value is None else value.const_value.numpy()

    def _is_settled(self, value: ir.Value) -> bool:
        return self._key in value.meta.data or stored_tensor(value) is not None or small_constant(value) is not None

    def _compute(self, nodes: list[ir.Node], wanted: Sequence[ir.Value]) -> None:
        """Keep the tensors that other nodes read. If the nodes do not run together, try each half."""
        inside = set(nodes)
        kept = [
            value
            for node in nodes
            for value in node.outputs
            if value.name != "" and not is_narrow(value.type) and not self._is_settled(value)
            if value in wanted or not inside.issuperset(value.consumers())
        ]
        tensors = self._run(kept) if kept else []
        if tensors is None and len(nodes) > 1:
            self._compute(nodes[: len(nodes) // 2], wanted)
            self._compute(nodes[len(nodes) // 2 :], wanted)
            return
        for value, tensor in itertools.zip_longest(kept, tensors or ()):
            self.set(value, tensor)

    def _run(self, outputs: list[ir.Value]) -> list[Any] | None:
        nodes = list(upstream(outputs, self._is_settled))
        made = {value for node in nodes for value in node.outputs}
        operands = {value: self.operand(value) for node in nodes for value in outer_inputs(node) if value not in made}
        if any(tensor is None for tensor in operands.values()):
            return None
        stored = {value: tensor for value, tensor in operands.items() if stored_tensor(value) is not None}
        fed = {value: tensor for value, tensor in operands.items() if value not in stored}
        # The lowest opset that gives each node its meaning is the likeliest to be known to the reference.
        standard = (node for node in all_nodes(nodes) if not node.domain)
        opset = max([_OLDEST_OPSET, *(schemas.since(node.op_type, node.version or 1) or 1 for node in standard)])
        try:
            model, feed = protos.model_of(
                nodes, opset, max(schemas.ir_of(opset), 7), stored, fed, dict.fromkeys(outputs)
            )
        except (ir.serde.SerdeError, ValueError):  # the subgraph of a draft has no names yet
            return None
        return self._outputs(model, feed, self._references)


def _runs(nodes: list[ir.Node]) -> Iterator[list[ir.Node]]:
    """Split sorted nodes where the opset that they are written for changes, and where their weights grow too large."""
    sizes = (sum(tensor.nbytes for tensor in map(stored_tensor, node.inputs) if tensor is not None) for node in nodes)
    places = {node: total // _MOST_WEIGHT_BYTES for node, total in zip(nodes, itertools.accumulate(sizes), strict=True)}
    return (list(run) for _, run in itertools.groupby(nodes, lambda node: (node.version, places[node])))


def _invented(value: ir.Value) -> Any:
    """Zeros are valid as indices, and floats between 0 and 1 for most functions."""
    if not (isinstance(value.type, ir.TensorType) and is_numpy_type(value.type.dtype)) or dims(value) is None:
        return None
    shape = [size if isinstance(size, int) else _INVENTED_SIZE for size in dims(value) or ()]
    return np.asarray(np.random.default_rng(0).uniform(0.1, 0.9, shape)).astype(value.type.dtype.numpy())
