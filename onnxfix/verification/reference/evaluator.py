"""ONNX's reference implementation, for a model that no runtime computes rightly, and as a second opinion."""

import contextlib
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import all_nodes, attribute, dims, op_name, wants
from onnxfix.graph.nodes import all_values
from onnxfix.graph.values import element_count
from onnxfix.legality import RUNTIMES, STANDARD
from onnxfix.runtimes import RunFailure, Runner
from onnxfix.runtimes.child import Child
from onnxfix.runtimes.pool import Pool
from onnxfix.runtimes.runner import Feed, Run, with_failures
from onnxfix.verification.model_under_test import ModelUnderTest

NAME = "ONNX's reference implementation"
_MOST_NODES, _MOST_BYTES, _MOST_SECONDS = 300, 32 << 20, 30  # it is written in Python
_MOST_UNFOLDED = 1 << 23


class Evaluator(Runner):
    def __init__(self, pool: Pool) -> None:
        super().__init__(RUNTIMES[STANDARD.runtime], onnx.__version__)
        script = Path(__file__).with_name("evaluator_worker.py")
        self._child = pool.once(NAME, lambda: Child(NAME, Path(sys.executable), script, {}, _MOST_SECONDS, None))
        self._child.may_stay_warm = True
        self._timeout = min(_MOST_SECONDS, pool.options.timeout)

    def start(self) -> None:
        with contextlib.suppress(RunFailure):  # a run reports it
            self._child.start()

    def run(self, model: Path, feeds: Sequence[Feed]) -> Sequence[Run]:
        self._child.timeout = self._timeout
        return with_failures(self._child.call("evaluate", model=str(model), feeds=list(map(dict, feeds))))

    @property
    def product(self) -> str:
        return NAME


def can_run(model: ModelUnderTest) -> bool:
    return is_standard(model) and is_small(model) and not model.is_random


def is_standard(model: ModelUnderTest) -> bool:
    return all(schemas.versions(op_name(node)) for node in all_nodes(model.model.graph))


def is_small(model: ModelUnderTest) -> bool:
    weights = sum(value.const_value.nbytes for value in all_values(model.model.graph) if value.const_value)
    return len(list(all_nodes(model.model.graph))) <= _MOST_NODES and weights <= _MOST_BYTES


def affordable(model: ModelUnderTest, feeds: list[Feed]) -> list[Feed]:
    """The feeds, from the first on, that the evaluator can run in a few seconds and a few hundred MiB."""
    elements = 0.0
    for count, feed in enumerate(feeds):
        sized = model.at_sizes({name: item.shape for name, item in feed.items() if isinstance(item, np.ndarray)})
        elements += sum(filter(math.isfinite, map(_unfolded_size, all_nodes(sized.graph))))
        if elements > _MOST_UNFOLDED:
            return feeds[:count]
    return feeds


def _unfolded_size(node: ir.Node) -> float:
    """The evaluator copies out every window of a convolution, and does so by way of several int64 indices."""
    weights = node.inputs[1] if node.op_type == "Conv" and len(node.inputs) > 1 and node.outputs else None
    if weights is None or not isinstance(maps := (dims(weights) or [None])[0], int) or not maps:
        return 0
    positions, window = element_count(node.outputs[0]) / maps, element_count(weights) / maps
    return float(positions * window * attribute(node, "group", 1))


def miscomputes(node: ir.Node) -> bool:
    """Whether the evaluator is known to depart from the standard on this node, or on one in its subgraphs."""
    return any(map(_is_known_fault, all_nodes([node])))


def _is_known_fault(node: ir.Node) -> bool:
    """The evaluator ignores sequence lengths, misplaces MaxPool's padding and indices, and rounds integer Resize."""
    if node.op_type == "BatchNormalization":  # before opset 14, it mixes the batch's own statistics in
        return (node.version or 1) < 14
    if node.op_type in ("GRU", "LSTM", "RNN"):
        return any(node.inputs[4:5])
    if node.op_type == "MaxPool":
        return wants(node, 1) or any(attribute(node, "pads", []))
    return node.op_type == "Resize" and bool(node.outputs[0].dtype and node.outputs[0].dtype.is_integer())
