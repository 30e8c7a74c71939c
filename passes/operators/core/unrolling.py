"""Recurrent layers in one direction, and recurrences and control flow written out."""

from collections.abc import Iterator, Sequence
from typing import cast

import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Outputs,
    attribute,
    attributes,
    constant,
    need_constant,
    need_dim,
    need_rank,
    op_name,
    rank,
    stored_tensor,
    subgraphs,
)
from onnxfix.graph.folded import is_repeatable
from onnxfix.graph.inference import inference_error
from onnxfix.graph.terms import TO_THE_END, Term, check_axis, const, operands
from onnxfix.legality.kinds import LOOP_FORM, READ_BACK
from onnxfix.passes.operators.core import decomposes
from onnxfix.passes.operators.core.shapes import fixed_sizes, joined
from onnxfix.passes.operators.recurrent import each_direction
from onnxfix.passes.operators.recurrent_unrolling import unrolled
from onnxfix.rewrite import Unsupported, rewrites

_MOST_STEPS = 128
_MOST_NODES = 4096
_MOST_SPECULATED = 128  # nodes in a branch that runs although its result may be dropped
# With fixed shapes, these cannot fail, whatever their operands hold.
_HARMLESS = frozenset(
    """Abs Add And Cast Ceil Clip Concat Constant Cos Equal Erf Exp Flatten Floor Greater GreaterOrEqual Identity Less
    LessOrEqual Log MatMul Max Min Mul Neg Not Or Reciprocal Relu Sigmoid Sin Softmax Sqrt Sub Tanh Transpose Where
    Xor""".split()
)


@decomposes("RNN", "GRU", "LSTM", opset=22)
def recur_forward(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Run each direction as a forward layer, with the sequence reversed around it.

    Some runtimes ignore `direction`.
    """
    if attribute(node, "layout"):
        return
    x, weights, recurrence, bias, lengths, *others = operands(op, node, len(node.inputs) + 2 * (len(node.inputs) < 5))

    def backwards(sequence: Term, batch_axis: int) -> Term:
        if lengths is None:
            return sequence.Slice([-1], [-TO_THE_END], [0], [-1])
        steps = sequence.Squeeze([1]) if batch_axis == 2 else sequence
        steps = steps.ReverseSequence(lengths.to(ir.DataType.INT64), batch_axis=1, time_axis=0)
        return steps.Unsqueeze([1]) if batch_axis == 2 else steps

    if attribute(node, "direction", "forward") != "forward":
        results = []
        for side, settings in enumerate(each_direction(node)):
            is_reverse = settings.pop("direction") == "reverse"
            own = [term and _one_side(term, side) for term in (weights, recurrence, bias, *others)]
            given = [backwards(x, 1) if is_reverse else x, *own[:3], lengths, *own[3:]]
            count = 3 if node.op_type == "LSTM" else 2
            y, *states = (Term(op, value) for value in op.emit(node.op_type, given, settings, outputs=count))
            results.append([backwards(y, 2) if is_reverse else y, *states])
        yield [joined(list(sides), int(at == 0)).value for at, sides in enumerate(zip(*results, strict=True))]


@decomposes("RNN", "GRU", "LSTM", opset=22)
def unroll_forward_layer(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Write out each step of a forward layer with MatMul and its activations.

    Some runtimes have no recurrent layers, or ignore peepholes. The length must be fixed, and at most 128.
    """
    is_plain = not attribute(node, "layout") and attribute(node, "direction", "forward") == "forward"
    if is_plain and 0 < (steps := need_dim(node.inputs[0], 0)) <= _MOST_STEPS:
        yield unrolled(op, node, steps)


def _one_side(both: Term, side: int) -> Term:
    """Runtimes need a layer's weights as constants."""
    known = constant(both.value)
    return both.part(side, side + 1, 0) if known is None else both.like(known[side : side + 1])


def _copied(op: Builder, body: ir.Graph, arguments: Sequence[ir.Value | None]) -> list[ir.Value]:
    """Emit a subgraph's nodes for these inputs, and return its outputs."""
    renamed: dict[ir.Value | None, ir.Value | None] = dict(zip(body.inputs, arguments, strict=True))
    for value in body.initializers.values():
        if value not in renamed and value.const_value is not None:
            renamed[value] = op.tensor(value.const_value)
    for node in body:
        given = [renamed.get(value, value) for value in node.inputs]
        if subgraphs(node):
            raise Unsupported("its subgraph has control flow of its own")
        if op_name(node) == "Constant" and (tensor := stored_tensor(node.outputs[0])) is not None:
            renamed[node.outputs[0]] = op.tensor(tensor)
        elif op_name(node) == "Identity":
            renamed[node.outputs[0]] = given[0]
        else:
            copies = op.emit(op_name(node), given, attributes(node), outputs=len(node.outputs), version=node.version)
            for old, new in zip(node.outputs, copies, strict=True):
                renamed[old], new.name = new, "" if old.name == "" else None
    return [renamed.get(value) or value for value in body.outputs]


def _check_length(steps: int, body: ir.Graph) -> None:
    if not 0 < steps <= _MOST_STEPS or steps * len(body) > _MOST_NODES:
        raise Unsupported(f"only 1 to {_MOST_STEPS} iterations, of {_MOST_NODES} nodes in all, are written out")


def _stacked(op: Builder, values: Sequence[ir.Value], axis: int) -> ir.Value:
    return joined([Term(op, value).Unsqueeze([axis]) for value in values], axis).value


@decomposes("Scan", opset=21)
def unroll_scan(op: Builder, node: ir.Node) -> Outputs:
    """Write out the body of a Scan once for each position.

    The length must be fixed, and at most 128.
    """
    body, count = attribute(node, "body"), attribute(node, "num_scan_inputs")
    states, scanned = list(node.inputs[:-count]), operands(op, node, len(node.inputs))[-count:]
    input_axes, input_directions, output_axes, output_directions = (
        attribute(node, f"scan_{name}") or [0] * (count + len(node.outputs))
        for name in ("input_axes", "input_directions", "output_axes", "output_directions")
    )
    _check_length(steps := need_dim(scanned[0].value, input_axes[0]), body)
    rows = []
    for step in range(steps):
        slices = [
            x.Gather(const(op, steps - 1 - step if is_reverse else step), axis=check_axis(axis, x.rank)).value
            for x, axis, is_reverse in zip(scanned, input_axes, input_directions, strict=False)
        ]
        results = _copied(op, body, [*states, *slices])
        states = [*results[: len(states)]]
        rows.append(results[len(states) :])
    columns = zip(zip(*rows, strict=True), output_axes, output_directions, strict=False)
    return [*states, *(_stacked(op, values[:: -1 if is_reverse else 1], axis) for values, axis, is_reverse in columns)]


@decomposes("Loop", opset=21)
def unroll_loop(op: Builder, node: ir.Node) -> Outputs:
    """Write out the body of a Loop once for each iteration.

    The trip count must be a constant of at most 128, and the condition must not depend on the data.
    """
    body, (trips, condition, *states) = attribute(node, "body"), node.inputs
    _check_length(steps := int(need_constant(trips, "trip count").item()), body)
    condition, rows = condition or op.const(True), list[list[ir.Value]]()
    while len(rows) < steps and need_constant(condition, "condition").item():
        condition, *results = _copied(op, body, [op.const(len(rows)), condition, *states])
        states = [*results[: len(states)]]
        rows.append(results[len(states) :])
    if len(rows) < steps and node.inputs[1] is None:
        raise Unsupported("runtimes disagree on whether its body can end a Loop that is given no condition")
    _check_length(len(rows), body)
    return [*states, *(_stacked(op, values, 0) for values in zip(*rows, strict=True))]


@rewrites("Loop", opset=21, only_for=LOOP_FORM)
def unroll_growing_loop(op: Builder, node: ir.Node) -> Outputs:
    """Write out the body of a Loop once for each iteration.

    TensorRT needs a Loop's state to keep its shape, and that of a decoder's cache grows. The trip count must be a
    constant of at most 128.
    """
    return cast(Outputs, unroll_loop.rewrite(op, node))


def _cannot_fail(node: ir.Node) -> bool:
    """With fixed shapes, only an integer that is read at run time, such as an index or a divisor, makes a node fail."""
    integers = (value for value in filter(None, node.inputs) if not (value.dtype and value.dtype.is_floating_point()))
    is_plain = not (node.domain or subgraphs(node) or inference_error(node)) and is_repeatable(node)
    return op_name(node) in _HARMLESS or (is_plain and all(constant(value) is not None for value in integers))


@decomposes("If", opset=21)
def flatten_branches(op: Builder, node: ir.Node) -> Outputs:
    """Keep the branch that a constant condition takes, or compute both and select with Where.

    Both are computed only if they are short, cannot fail, and give results of the same fixed shapes.
    """
    (condition,), branches = operands(op, node, 1), [attribute(node, f"{name}_branch") for name in ("then", "else")]
    if (known := constant(condition.value)) is not None:
        return _copied(op, branches[not known.item()], [])
    inner = [one for branch in branches for one in branch]
    values = [value for one in inner for value in one.outputs] + list(node.outputs)
    if len(inner) > 2 * _MOST_SPECULATED or not all(map(_cannot_fail, inner)):
        raise Unsupported("a branch is long, or could fail where it is not taken")
    if None in map(fixed_sizes, values):
        raise Unsupported("its branches do not give the same fixed shapes")
    pairs = list(zip(*(_copied(op, branch, []) for branch in branches), strict=True))
    if any(fixed_sizes(first) != fixed_sizes(second) for first, second in pairs):
        raise Unsupported("its branches do not give the same fixed shapes")
    # Old runtimes have no Reshape to a scalar, so the condition keeps its axes unless they would show in a result.
    axes = rank(condition.value)
    if axes is None or any(axes > need_rank(first) for first, _ in pairs):
        condition = condition.shaped([])
    return [condition.Where(*pair).value for pair in pairs]


@rewrites("If", opset=21, only_for=READ_BACK)
def select_on_the_device(op: Builder, node: ir.Node) -> Outputs:
    """Compute both branches, and select with Where.

    An If needs its condition on the CPU, so the GPU has to stop and hand it over. The branches must be short, unable to
    fail, and give results of the same fixed shapes.
    """
    return cast(Outputs, flatten_branches.rewrite(op, node))
