"""Writes the body of a Loop."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxfix.graph.builder import Builder
from onnxfix.graph.inference import Declaration, declare
from onnxfix.graph.terms import Term


class Body:
    """Formulas on `condition` and `states` go into the body. A term from outside may be any operand but the first."""

    def __init__(self, opset: int, first_states: Sequence[Term]) -> None:
        self.op = Builder(opset)
        self._counter, self.condition = (self._scalar(dtype) for dtype in (ir.DataType.INT64, ir.DataType.BOOL))
        self.states = [Term(self.op, ir.Value(type=one.value.type, shape=one.value.shape)) for one in first_states]

    def reading(self, outer: Term) -> Term:
        return Term(self.op, outer.value)

    def graph(self, name: str, results: Sequence[Term]) -> ir.Graph:
        """`results` are the next condition, the next states, and what the Loop stacks."""
        inputs = [term.value for term in (self._counter, self.condition, *self.states)]
        return ir.Graph(inputs, [term.value for term in results], nodes=self.op.take(), name=name)

    def _scalar(self, dtype: ir.DataType) -> Term:
        value = ir.Value(type=ir.TensorType(dtype), shape=ir.Shape([]))
        declare(value, Declaration(value.type, value.shape))
        return Term(self.op, value)
