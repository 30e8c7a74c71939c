"""Computes what follows from constants and fixed sizes, for a probed runtime that may not do so itself."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnxfix.errors import Unsupported
from onnxfix.graph import (
    Builder,
    all_nodes,
    constant,
    is_used,
    label,
    op_name,
    origin,
    provenance,
    stored_tensor,
    type_name,
)
from onnxfix.graph.folded import evaluate, is_repeatable
from onnxfix.graph.size_folding import inline_branch, taken_branch
from onnxfix.graph.values import element_count, small_constant
from onnxfix.legality import Effect, Problem, validity
from onnxfix.legality.knowledge import Feature
from onnxfix.rewrite import Context, Defect, repairs

_MOST_GROWTH = 1 << 16  # bytes that a node's results may add to the file, if the runtime can run the node
_MOST_BYTES = 1 << 30
_MISCOMPUTED = ("BatchNormalization", "GRU", "LSTM", "MaxPool", "RNN", "Resize")  # by ONNX's evaluator, in some forms


@repairs
def fold_constants(context: Context) -> Iterator[Defect]:
    """Store the results of the nodes that read only constants and fixed sizes, and keep only the branch that is taken.

    It fires for a probed runtime that folds no constants, refuses such a node, or has failed on the whole model, and on
    the nodes that other passes have written for one. A result that is much larger than its operands is stored only if
    the runtime needs that.
    """
    nodes = list(all_nodes(context.model.graph)) if context.target.knowledge else []
    for node in nodes:
        is_known = node.graph is not None and (taken_branch(node) is not None or _is_foldable(node))
        if is_known and (problem := _problem(context, node)):
            yield Defect(problem, label(node), partial(_fold, context, node))
    if nodes:
        context.editor.tidy()
        provenance.forget(nodes)


def _is_foldable(node: ir.Node) -> bool:
    if op_name(node) == "Constant" or not any(map(is_used, node.outputs)) or validity.obstacle_to_passes(node):
        return False
    if op_name(node) == "Identity" and node.outputs[0].is_graph_output():  # it gives the output its name
        return False
    if all(small_constant(value) is not None for value in node.outputs):
        return True
    is_plain = all(isinstance(value.type, ir.TensorType) and type_name(value) != "string" for value in node.outputs)
    is_stored = all(value is None or stored_tensor(value) is not None for value in node.inputs)
    return is_stored and is_plain and is_repeatable(node) and node.op_type not in _MISCOMPUTED


def _problem(context: Context, node: ir.Node) -> Problem | None:
    growth = sum(map(_bytes, node.outputs)) - sum(_bytes(value) for value in node.inputs if value is not None)
    is_cheap = growth <= _MOST_GROWTH or op_name(node) == "If"
    for knowledge in context.target.knowledge:
        if is_cheap and (knowledge.is_live or origin(node)):
            return replace(knowledge.lack("may not fold constants itself"), effect=Effect.HINT)
        if not knowledge.has(Feature.CONSTANT_FOLDING):
            return knowledge.lack("does not fold constants")
        if problem := knowledge.problem(node, context.editor.opset):
            return problem
    return None


def _bytes(value: ir.Value) -> float:
    """0 if the size is unknown, as it is for the small result of a NonZero or a Range."""
    is_known = isinstance(value.type, ir.TensorType) and type_name(value) != "string" and element_count(value) < 2**63
    return element_count(value) * value.dtype.itemsize if is_known and value.dtype else 0


def _fold(context: Context, node: ir.Node) -> None:
    if (branch := taken_branch(node)) is not None:
        inline_branch(context.editor, node, branch)
        return
    if sum(map(_bytes, node.outputs)) > _MOST_BYTES:
        raise Unsupported("its result would take more than 1 GiB")
    results = [small_constant(value) for value in node.outputs]
    if any(result is None for result in results):
        results = list(evaluate(node, list(map(constant, node.inputs))) or ())
    if not results:
        raise Unsupported("ONNX's evaluator cannot compute it")
    op = Builder(context.editor.opset)
    stored = [op.const(result, value.dtype) for value, result in zip(node.outputs, results, strict=False)]
    identities = op.draft(node, stored)
    context.editor.replace(node, identities)
    for identity in identities.nodes:
        if identity.inputs[0] is not None:
            context.editor.bypass(identity, identity.inputs[0])
