"""Passes for a runtime whose tensors have at least two axes, and whose constants are layers, as in OpenCV 4."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, dims, label, op_name, stored_tensor
from onnxfix.graph.values import element_count
from onnxfix.legality import Effect, Problem, Trait, check, releases_with
from onnxfix.legality.conditions.axes import BROADCASTING
from onnxfix.legality.kinds import UNSUPPORTED
from onnxfix.rewrite import Context, Defect, repairs

_SHARED = Problem(
    UNSUPPORTED,
    "a constant that has become a layer is read again",
    releases=releases_with(Trait.CONSTANTS_BECOME_LAYERS),
    error="already into net",
)
_MAKE_LAYERS = frozenset(["Concat", "Gather", *BROADCASTING]) - {"PRelu"}
_NEED_THEIR_OWN = "Concat Gemm LayerNormalization MatMul Pad Reshape Slice Split Squeeze Tile Unsqueeze".split()


@repairs
def restate_shapes(context: Context) -> Iterator[Defect]:
    """Reshape the node's result to the shape that it should have.

    It fires where a probe has shown the right elements with other axes of size 1, which would mislead the next node.
    OpenCV 4 holds a vector as a column, so a Gather by one gains an axis.
    """
    for node in list(all_nodes(context.model.graph)) if any(one.is_live for one in context.target.knowledge) else ():
        for problem in check.problems(node, node.version or 1, context.target):
            if problem.kind == UNSUPPORTED and problem.effect == Effect.HINT and element_count(node.outputs[0]) < 2**63:
                yield Defect(problem, label(node), partial(_reshape_result, context.editor, node))


def _reshape_result(editor: Editor, node: ir.Node) -> None:
    op, shape = Builder(editor.opset), [size for size in dims(node.outputs[0]) or () if isinstance(size, int)]
    editor.replace(node, op.draft(node, op.Reshape(op.like(node)[0], shape)))


@repairs
def copy_shared_constants(context: Context) -> Iterator[Defect]:
    """Give the node its own copy of a constant that an earlier node has combined with data.

    OpenCV 4 makes a layer of such a constant. It then takes it for data in each later node that reads it, and refuses
    a second layer of the same name.
    """
    layers: set[ir.Value] = set()
    for node in list(context.model.graph) if context.target.minds(_SHARED) else ():
        stored = {at: value for at, value in enumerate(node.inputs) if value and stored_tensor(value) is not None}
        for position, value in stored.items() if len(stored) < len(node.inputs) else ():
            if value in layers and op_name(node) in _NEED_THEIR_OWN:
                yield Defect(_SHARED, label(node), partial(_copy_operand, context.editor, node, position))
            if op_name(node) in _MAKE_LAYERS:
                layers.add(value)


def _copy_operand(editor: Editor, node: ir.Node, position: int) -> None:
    op, tensor = Builder(editor.opset), stored_tensor(node.inputs[position])
    assert tensor is not None
    copy = op.Constant(value=tensor.numpy())  # equal initializers would be merged again
    editor.insert(op.take(), before=node)
    editor.set_input(node, position, copy)
