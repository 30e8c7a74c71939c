"""An If of which only one branch can be meant."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, attribute, constant, label, op_name
from onnxfix.graph.inference import infer_graph
from onnxfix.rewrite import Context, Defect, repairs
from onnxfix.targets import legality
from onnxfix.targets.providers.tensorrt.quirks.control_flow import UNEVEN_BRANCHES

_THEN, _ELSE = "then_branch", "else_branch"


@repairs
def take_one_branch(context: Context) -> Iterator[Defect]:
    """Replace an If whose branches differ in rank by the branch that is taken.

    PyTorch exports `x.squeeze(axis)` as such an If when the axis is dynamic. If the shapes do not settle its condition,
    `--allow-lossy` takes the branch that squeezes, and the model then refuses any other size than 1 there.
    """
    for node, problem in legality.of_kind(UNEVEN_BRANCHES, context.model, context.target):
        if (condition := constant(node.inputs[0])) is not None:
            yield Defect(
                problem, label(node), partial(_take, context.editor, node, _THEN if condition.all() else _ELSE)
            )
        elif _is_optional_squeeze(node):
            loss = "it takes a dynamic size to be 1; --freeze-shape can settle that size instead"
            yield Defect(problem, label(node), partial(_take, context.editor, node, _THEN), loss=loss)


def _is_optional_squeeze(node: ir.Node) -> bool:
    def computed_by(name: str) -> list[str]:
        return [op_name(inner) for inner in attribute(node, name) if op_name(inner) != "Constant"]

    return computed_by(_THEN) == ["Squeeze"] and computed_by(_ELSE) == ["Identity"]


def _take(editor: Editor, node: ir.Node, name: str) -> None:
    branch, op = attribute(node, name), Builder(editor.opset)
    nodes, results = list(branch), list(branch.outputs)
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    op.adopt(nodes)
    editor.replace(node, op.draft(node, results))
    infer_graph(editor.model.graph)  # the next If may depend on the rank that is now known
