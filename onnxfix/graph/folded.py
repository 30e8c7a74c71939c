"""The graph as ONNX Runtime's fusions see it: constants are folded, and nodes that do nothing are gone.

In doubt, a value counts as folded and a node as removed, since missing a fault is worse than a needless repair.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix.graph.nodes import SMALL, attribute, op_name, subgraphs
from onnxfix.graph.terms import TO_THE_END
from onnxfix.graph.values import Array, constant, dims, element_count, rank, small_constant, stored_tensor

_NEVER_FOLDED = frozenset(
    "DequantizeLinear Bernoulli Dropout Multinomial "
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_COMMUTATIVE = ("Add", "Mul")
_MOST_FOLDED_NODES = 32  # for one operand; most operands are not constant, so the search must end early
_EVALUATED = "onnxfix.evaluated"


def is_repeatable(node: ir.Node) -> bool:
    """Whether the node is deterministic, so that the optimizer may fold it or merge it with an equal node."""
    return not (node.domain or node.op_type in _NEVER_FOLDED or subgraphs(node))


def is_constant(value: ir.Value | None) -> bool:
    """Whether a value is a constant after constant folding, which includes fixed sizes. This reads no weight."""
    return value is not None and _computation(value) is not None


def folded_constant(value: ir.Value | None) -> Array | None:
    """The elements of a constant. None also for one that is computed from large tensors, or cannot be evaluated."""
    if value is None or (known := constant(value)) is not None:
        return None if value is None else known
    if _EVALUATED not in value.meta and (nodes := _computation(value)):
        value.meta[_EVALUATED] = _evaluated(value, nodes)
    evaluated: Array | None = value.meta.get(_EVALUATED)
    return evaluated


def is_scalar_constant(value: ir.Value | None) -> bool:
    return value is not None and element_count(value) == 1 and is_constant(value)


def is_number(value: ir.Value | None, number: float) -> bool:
    """Whether a value is a constant with one element, which equals `number`."""
    known = folded_constant(value) if value is not None and element_count(value) == 1 else None
    return known is not None and bool(known.item() == number)


def upstream(value: ir.Value | None, step: Callable[[ir.Node], ir.Value | None]) -> Iterator[ir.Value]:
    """Walk up the graph from a value. `step` chooses which input of each producer to follow, or returns None."""
    seen = set()  # an invalid model may have a cycle
    while value is not None and value not in seen:
        yield value
        seen.add(value)
        node = value.producer()
        value = step(node) if node and value is node.outputs[0] else None


def source(value: ir.Value | None) -> ir.Value | None:
    """The value that takes this one's place once the optimizer has removed the no-op nodes before it."""
    return [None, *upstream(value, idle_input)][-1]


def producer(value: ir.Value | None) -> ir.Node | None:
    found = source(value)
    return found.producer() if found else None


def idle_input(node: ir.Node) -> ir.Value | None:
    """If the optimizer removes the node as a no-op, the input that it passes through."""
    op, x = op_name(node), next(iter(node.inputs), None)
    if x is None or op in ("Identity", "Dropout"):
        return x
    if op in _NEUTRAL:
        found = (data for data, number in _operand_pairs(node) if is_number(number, _NEUTRAL[op]))
        return next((data for data in found if rank(data) == rank(node.outputs[0])), None)
    if op == "Cast":
        return x if isinstance(x.type, ir.TensorType) and x.dtype == attribute(node, "to") else None
    if op == "Expand":
        return x if dims(x) is not None and dims(x) == dims(node.outputs[0]) and is_constant(node.inputs[-1]) else None
    return x if op == "Slice" and _takes_everything(node) else None


def absorbed_input(node: ir.Node) -> ir.Value | None:
    """The data input of a node that is merged into a neighbour, or that a fusion looks through.

    A Conv absorbs a constant factor or offset for each channel. A Transpose is fused into a MatMul across a Cast or a
    scalar factor.
    """
    if data := _scaled_by_channel(node):
        conv = _origin(data, _scaled_by_channel)
        if conv and op_name(conv) == "Conv" and all(is_constant(weight) for weight in conv.inputs[1:] if weight):
            return data
    if (data := _scaled_or_cast(node)) and (first := _origin(data, _scaled_or_cast)) and op_name(first) == "Transpose":
        return data if _leads_to_matmul(node) else None
    return None


def _origin(value: ir.Value, step: Callable[[ir.Node], ir.Value | None]) -> ir.Node | None:
    *_, first = upstream(value, lambda node: idle_input(node) or step(node))
    return first.producer()


def _operand_pairs(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """The possible (data, constant) orders of a binary node's operands: both, if the operator is commutative."""
    first, second = (*node.inputs, None, None)[:2]
    if first is None or second is None:
        return []
    return [(first, second), (second, first)] if node.op_type in _COMMUTATIVE else [(first, second)]


def _takes_everything(node: ir.Node) -> bool:
    if len(node.inputs) < 3:
        return not any(attribute(node, "starts", [1])) and set(attribute(node, "ends", [])) == {TO_THE_END}
    wanted = zip(node.inputs[1:], (0, TO_THE_END, None, 1), strict=False)
    given = ((folded_constant(value), number) for value, number in wanted if value and number is not None)
    return all(known is not None and (known == number).all() for known, number in given)


def _scaled_by_channel(node: ir.Node) -> ir.Value | None:
    """The data input of a node that applies one constant to each channel."""
    if op_name(node) not in ("Add", "Mul", "BatchNormalization"):
        return None
    _, *sizes = dims(next(iter(node.outputs), None)) or (None,)
    per_channel = (*sizes[:1], *[1] * len(sizes[1:]))
    fitting = [per_channel, (1, *per_channel), *[()] * (node.op_type == "Mul")]  # only a factor may be a scalar
    for data, weight in _operand_pairs(node):
        if (node.op_type == "BatchNormalization" or dims(weight) in fitting) and is_constant(weight):
            return data
    return None


def _scaled_or_cast(node: ir.Node) -> ir.Value | None:
    if op_name(node) in ("Mul", "Div"):
        return next((data for data, factor in _operand_pairs(node) if is_scalar_constant(factor)), None)
    return node.inputs[0] if op_name(node) == "Cast" and node.inputs else None


def _leads_to_matmul(node: ir.Node) -> bool:
    return any(
        op_name(reader) == "MatMul" or ((idle_input(reader) or _scaled_or_cast(reader)) and _leads_to_matmul(reader))
        for reader in node.outputs[0].consumers()
    )


def _is_given(value: ir.Value) -> bool:
    return stored_tensor(value) is not None or small_constant(value) is not None


def _computation(value: ir.Value) -> list[ir.Node] | None:
    """The nodes that compute a value from constants, in order. None if the value depends on an input."""
    order: list[ir.Node] = []
    seen: set[ir.Node] = set()

    def visit(current: ir.Value | None) -> bool:
        if current is None or _is_given(current) or (node := current.producer()) in seen:
            return True
        if node is None or len(seen) >= _MOST_FOLDED_NODES or not is_repeatable(node):
            return False
        seen.add(node)
        if not all(map(visit, node.inputs)):
            return False
        order.append(node)
        return True

    return order if visit(value) else None


def _evaluated(value: ir.Value, nodes: list[ir.Node]) -> Array | None:
    values = dict.fromkeys(each for node in nodes for each in (*node.inputs, *node.outputs) if each)
    if any(element_count(each) > SMALL for each in values):
        return None
    known = {each: constant(each) for each in values}
    for node in nodes:
        if (results := evaluate(node, [known[each] if each else None for each in node.inputs])) is None:
            break
        known.update(zip(node.outputs, results, strict=False))
    return known[value]


def evaluate(node: ir.Node, operands: Sequence[Array | None]) -> list[Array] | None:
    """A standard node's outputs by ONNX's reference implementation, or None if that fails."""
    from onnx.reference import ReferenceEvaluator

    feeds = {f"x{at}": operand for at, operand in enumerate(operands) if node.inputs[at]}
    names = [f"x{at}" if each else "" for at, each in enumerate(node.inputs)]
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):  # the evaluator may raise anything
        proto = onnx.helper.make_node(node.op_type, names, [f"y{at}" for at in range(len(node.outputs))])
        proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        return list(map(np.asarray, ReferenceEvaluator(proto, opsets={"": node.version or 1}).run(None, feeds)))
    return None
