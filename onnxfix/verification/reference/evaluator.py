"""ONNX's reference implementation, for a model that no runtime computes rightly, and as a second opinion."""

import sys
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import all_nodes, attribute, op_name, wants
from onnxfix.graph.nodes import all_values
from onnxfix.legality import RUNTIMES, STANDARD
from onnxfix.runtimes import Runner
from onnxfix.runtimes.child import Child
from onnxfix.runtimes.pool import Pool
from onnxfix.runtimes.runner import Feed, Run, with_failures
from onnxfix.verification.model_under_test import ModelUnderTest

NAME = "ONNX's reference implementation"
_MOST_NODES, _MOST_BYTES, _MOST_SECONDS = 300, 32 << 20, 30  # it is written in Python


class Evaluator(Runner):
    def __init__(self, pool: Pool) -> None:
        super().__init__(RUNTIMES[STANDARD.runtime], onnx.__version__)
        script = Path(__file__).with_name("evaluator_worker.py")
        self._child = pool.once(NAME, lambda: Child(NAME, Path(sys.executable), script, {}, _MOST_SECONDS, None))
        self._child.may_stay_warm = True
        self._timeout = min(_MOST_SECONDS, pool.options.timeout)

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
