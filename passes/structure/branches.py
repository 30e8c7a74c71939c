"""Control flow in the forms that a builder of engines takes."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Editor, attribute, label, op_name
from onnxfix.graph.folding import inline_branch
from onnxfix.graph.inference import infer_graph
from onnxfix.rewrite import Context, Defect, repairs
from onnxfix.targets import legality
from onnxfix.targets.providers.tensorrt.quirks.control_flow import UNEVEN_BRANCHES, UNSTATED_CONDITION, runs_to_the_end

_THEN, _ELSE = "then_branch", "else_branch"


@repairs
def always_squeeze(context: Context) -> Iterator[Defect]:
    """Replace an If that squeezes an axis only if its size is 1 by that Squeeze.

    PyTorch exports `x.squeeze(axis)` so when the axis is dynamic, and TensorRT needs one rank from both branches. The
    model then refuses any other size than 1 there, so this needs `--allow-lossy`.
    """
    for node, problem in legality.of_kind(UNEVEN_BRANCHES, context.model, context.target):
        if _is_optional_squeeze(node):
            yield Defect(
                problem, label(node), partial(_squeeze, context.editor, node), loss="it takes a dynamic size for 1"
            )


def _is_optional_squeeze(node: ir.Node) -> bool:
    def computed_by(name: str) -> list[str]:
        return [op_name(inner) for inner in attribute(node, name) if op_name(inner) != "Constant"]

    return computed_by(_THEN) == ["Squeeze"] and computed_by(_ELSE) == ["Identity"]


def _squeeze(editor: Editor, node: ir.Node) -> None:
    inline_branch(editor, node, attribute(node, _THEN))
    infer_graph(editor.model.graph)  # the next If may depend on the rank that is now known


@repairs
def state_loop_condition(context: Context) -> Iterator[Defect]:
    """Give a Loop that only counts a first condition of true.

    Without one, TensorRT does not define the condition that the body passes on.
    """
    for node, problem in legality.of_kind(UNSTATED_CONDITION, context.model, context.target):
        if runs_to_the_end(attribute(node, "body")):
            always = Builder(context.editor.opset).const(np.True_)
            yield Defect(problem, label(node), partial(context.editor.set_input, node, 1, always))
