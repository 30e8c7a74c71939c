"""Unrolls an RNN, GRU or LSTM with a short, fixed sequence length into MatMuls and activations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dim, need_dim
from onnxfix.graph.terms import Term, operands
from onnxfix.rewrite import Unsupported, rewrites

_MOST_STEPS = 16  # each step launches up to two dozen kernels
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_PLAIN_ACTIVATIONS = ("Relu", "Sigmoid", "Softsign", "Tanh")

Activation = Callable[[Term], Term]


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. `step` takes the input's contribution to the gates and the previous state."""

    node: ir.Node
    width: int
    activations: list[Activation]
    recurrence: Term
    bias: Term | None
    peepholes: Term | None

    def step(self, given: Term, state: list[Term]) -> list[Term]:
        if self.node.op_type == "GRU":
            return [self._gru(given, state[0])]
        gates = given + self._hidden_product(state[0], 0, 4 if self.node.op_type == "LSTM" else 1)
        return self._lstm(gates, state[1]) if self.node.op_type == "LSTM" else [self._activate(0, gates)]

    def _gru(self, given: Term, hidden: Term) -> Term:
        gates = self._activate(0, self._gates(given, 0, 2) + self._hidden_product(hidden, 0, 2))
        update, reset = self._gates(gates, 0), self._gates(gates, 1)
        is_linear = attribute(self.node, "linear_before_reset")
        from_hidden = (
            reset * self._hidden_product(hidden, 2, 1) if is_linear else self._hidden_product(reset * hidden, 2, 1)
        )
        return (1 - update) * self._activate(1, self._gates(given, 2) + from_hidden) + update * hidden

    def _lstm(self, gates: Term, cell: Term) -> list[Term]:
        def gate(position: int, seen: Term) -> Term:
            own = self._gates(gates, position)
            return self._activate(0, own + self._gates(self.peepholes, position) * seen if self.peepholes else own)

        input_gate = gate(0, cell)
        forget_gate = 1 - input_gate if attribute(self.node, "input_forget") else gate(2, cell)
        cell = forget_gate * cell + input_gate * self._activate(1, self._gates(gates, 3))
        return [gate(1, cell) * self.activations[2](cell), cell]

    def _hidden_product(self, hidden: Term, first: int, count: int) -> Term:
        product = hidden.MatMul(self._gates(self.recurrence, first, count))
        return product + self._gates(self.bias, first, count) if self.bias else product

    def _gates(self, all_gates: Term, first: int, count: int = 1) -> Term:
        return all_gates.part(first * self.width, (first + count) * self.width)

    def _activate(self, position: int, x: Term) -> Term:
        bound = attribute(self.node, "clip")
        return self.activations[position](x if bound is None else x.Clip(-bound, bound))


@rewrites("RNN", "GRU", "LSTM", opset=22)
def unroll_recurrence(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Write out each step of a short recurrent layer with MatMul and its activations.

    It fires where no kernel takes the layer, as cuDNN's take no peepholes, `clip`, other activations, or GRU without
    `linear_before_reset`. The length must be fixed and at most 16, as in a model that streams.
    """
    if attribute(node, "layout") or (steps := dim(node.inputs[0], 0)) == 0:
        return
    if not isinstance(steps, int) or steps > _MOST_STEPS:
        raise Unsupported(f"only a fixed length up to {_MOST_STEPS} is unrolled: each step launches dozens of kernels")
    yield unrolled(op, node, steps)


def unrolled(op: Builder, node: ir.Node, steps: int) -> Outputs:
    x, weights, recurrence, bias, lengths, hidden, cell, peepholes = operands(op, node, 8)
    dtype, width = x.dtype, need_dim(recurrence.value, -1, "recurrence weights")
    x, lengths = x.widened(), lengths and lengths.Unsqueeze([1])
    zeros = x.like(0).Expand([x.size(1), width])
    direction, activations = attribute(node, "direction", "forward"), _activations(node)
    results = []
    for side, name in enumerate(["forward", "reverse"] if direction == "bidirectional" else [direction]):
        w, r, b, p, *initial = (
            both and both.widened().Gather(np.int64(side))
            for both in (weights, recurrence, bias, peepholes, hidden, cell)
        )
        given, gates = x.MatMul(w.Transpose()), w.size(0)
        given = given + b.part(0, gates) if b else given
        own = [next(activations) for _ in _DEFAULT_ACTIVATIONS[node.op_type]]
        layer = _Cell(node, width, own, r.Transpose(), b and b.part(gates, 2 * gates), p)
        state, outputs = [term or zeros for term in initial[: 1 + (node.op_type == "LSTM")]], {}
        for step in range(steps)[:: -1 if name == "reverse" else 1]:
            after = layer.step(given.Gather(np.int64(step)), state)
            outputs[step] = _masked_by_length(lengths, step, after[0], zeros).Unsqueeze([0, 1])
            state = [_masked_by_length(lengths, step, new, old) for new, old in zip(after, state, strict=True)]
        sequence = x.emit("Concat", *map(outputs.get, range(steps)), axis=0)
        results.append([sequence, *(_masked_by_length(lengths, 0, last, zeros).Unsqueeze([0]) for last in state)])
    joined = (op.Concat(*sides, axis=int(at == 0)) for at, sides in enumerate(zip(*results, strict=True)))
    return [op.cast(value, dtype) for value in joined]


def _masked_by_length(lengths: Term | None, step: int, running: Term, ended: Term) -> Term:
    return (lengths > step).Where(running, ended) if lengths else running


def _activations(node: ir.Node) -> Iterator[Activation]:
    """Yield the activations of each direction in turn. Each consumes the alphas and betas that it needs."""
    alphas, betas = (iter(attribute(node, f"activation_{name}", [])) for name in ("alpha", "beta"))
    names = attribute(node, "activations") or _DEFAULT_ACTIVATIONS[node.op_type] * 2
    for name in map(str.capitalize, names):
        if name in _PLAIN_ACTIVATIONS:
            yield partial(_activation, name)
        elif name == "Hardsigmoid" and node.op_type != "RNN":  # RNN's kernel has other defaults
            yield partial(_activation, "HardSigmoid", alpha=next(alphas, None), beta=next(betas, None))
        else:
            raise Unsupported(f"onnxfix cannot unroll its activation {name}")
    raise Unsupported("it names too few activations")


def _activation(op_type: str, x: Term, **parameters: float | None) -> Term:
    return x.emit(op_type, x, **parameters)
