"""Rewrites for RNN, GRU and LSTM that keep a recurrent operator. `recurrent_unrolling` writes out the steps."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, attributes, dim, need_dim
from onnxfix.graph.limits import Limit
from onnxfix.graph.terms import Term, operands
from onnxfix.legality.conditions.recurrent import has_only_a_late_bias
from onnxfix.rewrite import Unsupported, rewrites

_BATCH_FIRST_INPUTS = (0, 5, 6)  # X, initial_h, initial_c
_SATURATED = 40  # its sigmoid is 1 in float32, and no exponential overflows
_ACTIVATION_SETTINGS = ("activations", "activation_alpha", "activation_beta")


@rewrites("RNN", "GRU", "LSTM", opset=22)
def sequence_first_recurrence(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Run a recurrent layer with `layout=0`, between Transposes, and with its `hidden_size` stated.

    No ONNX Runtime provider takes `layout=1` or infers the hidden size, although the standard allows both.
    """
    hidden_size = attribute(node, "hidden_size") or need_dim(node.inputs[2], -1, "recurrence weights")
    if not attribute(node, "layout"):
        if "hidden_size" not in node.attributes:
            yield op.like(node, hidden_size=hidden_size)
        return
    moved = [
        op.Transpose(value, perm=[1, 0, 2]) if value is not None and position in _BATCH_FIRST_INPUTS else value
        for position, value in enumerate(node.inputs)
    ]
    yield [
        None if value.name == "" else op.Transpose(value, perm=[1, 0, 2] if position else [2, 0, 1, 3])
        for position, value in enumerate(op.like(node, moved, layout=None, hidden_size=hidden_size))
    ]


@rewrites("RNN", "GRU", "LSTM", opset=22)
def pack_weights_at_run_time(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Pass the weights through a Concat with the bias, so that the kernel reads all of them in every run.

    CUDA's kernel packs constant weights once, when the session is created, and then ignores a bias that is known only
    at run time.
    """
    if has_only_a_late_bias(node):
        x, weights, recurrence, bias, *others = operands(op, node, len(node.inputs))
        joined = weights.Reshape([-1]).Concat(bias.Reshape([-1]), axis=0)
        late = joined.part(0, weights.size(0) * weights.size(1) * weights.size(2)).shaped(weights.sizes)
        yield op.like(node, [x, late, recurrence, bias, *others])


@rewrites("RNN", "GRU", "LSTM", opset=22)
def recur_in_pieces(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Run a long sequence in pieces that the target takes, each of which starts from the state of the one before.

    It fires where the length is fixed and beyond the target's limit. cuDNN refuses more than 65,535 steps.
    """
    steps = dim(node.inputs[0], 0)
    if attribute(node, "layout") or not isinstance(steps, int) or steps <= op.limit(Limit.STEPS):
        return
    x, weights, recurrence, bias, lengths, hidden, cell, peepholes = operands(op, node, 8)
    if lengths is not None:
        raise Unsupported("its sequences have lengths of their own")
    results = []
    for side, settings in enumerate(each_direction(node)):
        own = [term and term.part(side, side + 1, 0) for term in (weights, recurrence, bias, hidden, cell, peepholes)]
        results.append(_in_one_direction(node.op_type, x, steps, own, settings))
    sequences, *states = zip(*results, strict=True)
    yield [_joined(op, sequences, axis=1), *(_joined(op, state, axis=0) for state in states)]


def each_direction(node: ir.Node) -> Iterator[dict[str, Any]]:
    """The attributes of a layer of its own for each direction."""
    direction = attribute(node, "direction", "forward")
    directions = ["forward", "reverse"] if direction == "bidirectional" else [direction]
    for side, name in enumerate(directions):
        settings = attributes(node) | {"direction": name}
        for key in _ACTIVATION_SETTINGS:
            if listed := attribute(node, key):
                if key != "activations" and len(directions) > 1:
                    raise Unsupported("onnxfix cannot tell which direction its activations' parameters belong to")
                share = len(listed) // len(directions)
                settings[key] = listed[side * share : (side + 1) * share]
        yield settings


@rewrites("RNN", opset=22)
def rnn_by_gru(op: Builder, node: ir.Node) -> Outputs:
    """Write RNN as a GRU whose update gate is always shut, and whose reset gate is always open.

    WebGPU has a kernel for GRU but none for RNN. The weights take three times the memory once they are loaded.
    """
    x, weights, recurrence, bias, *others = operands(op, node, 6)
    if any(name in node.attributes for name in ("clip", "activation_alpha", "activation_beta")):
        raise Unsupported("its clip or its activations' parameters would apply to the gates too")
    sides, size = (
        need_dim(recurrence.value, 0, "recurrence weights"),
        need_dim(recurrence.value, 2, "recurrence weights"),
    )
    op.caveat("an infinity or a NaN can give another result than before")
    gates = np.tile(np.repeat([-_SATURATED, _SATURATED, 0, 0, 0, 0], size), (sides, 1))
    biases = x.like(gates)
    if bias is not None:
        biases = biases + bias.Reshape([sides, 2, size]).Pad([0, 0, 2 * size, 0, 0, 0]).Reshape([sides, -1])
    matrices = [matrix.Pad([0, 2 * size, 0, 0, 0, 0]) for matrix in (weights, recurrence)]
    activations = [name for own in attribute(node, "activations", ["Tanh"] * 2)[:sides] for name in ("Sigmoid", own)]
    settings = attributes(node) | {"activations": activations, "hidden_size": size}
    return op.emit("GRU", [x, *matrices, biases, *others], settings, outputs=2)


def _in_one_direction(op_type: str, x: Term, steps: int, own: list[Any], settings: dict[str, Any]) -> list[ir.Value]:
    parameters, state, peepholes = own[:3], own[3:5], own[5]
    order, pieces = -1 if settings["direction"] == "reverse" else 1, []
    most = x.op.limit(Limit.STEPS)
    for start in range(0, steps, most)[::order]:
        given = [x.part(start, start + most, 0), *parameters, None, *state, peepholes]
        piece, *state = x.op.emit(op_type, given, settings, outputs=3 if op_type == "LSTM" else 2)
        pieces.append(piece)
    return [x.op.Concat(*pieces[::order], axis=0), *state]


def _joined(op: Builder, values: tuple[ir.Value, ...], axis: int) -> ir.Value:
    return op.Concat(*values, axis=axis) if len(values) > 1 else values[0]
