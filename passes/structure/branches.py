"""Rewrites If and Loop for runtimes that compile control flow ahead of time, such as TensorRT."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Editor, attribute, inputs, label, op_name, rank
from onnxfix.graph.inference import infer_graph
from onnxfix.graph.size_folding import inline_branch
from onnxfix.graph.values import Array, small_constant
from onnxfix.legality import check
from onnxfix.legality.conditions.control_flow import runs_to_the_end
from onnxfix.legality.kinds import UNEVEN_BRANCHES, UNSTATED_CONDITION
from onnxfix.rewrite import Context, Defect, repairs

_THEN, _ELSE = "then_branch", "else_branch"
_VALUE_PRESERVING = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@repairs
def always_squeeze(context: Context) -> Iterator[Defect]:
    """Replace an If that squeezes an axis only if its size is 1 by that Squeeze.

    PyTorch exports `x.squeeze(axis)` as such an If when the axis is dynamic, and TensorRT needs both branches to return
    the same rank. The repaired model fails if that size is not 1, so this needs `--allow-lossy`. An If on any other
    condition stays.
    """
    for node, problem in check.of_kind(UNEVEN_BRANCHES, context.model, context.target):
        if _is_optional_squeeze(node):
            yield Defect(
                problem, label(node), partial(_squeeze, context.editor, node), loss="it takes a dynamic size for 1"
            )


def _is_optional_squeeze(node: ir.Node) -> bool:
    def computed_by(name: str) -> list[str]:
        return [op_name(inner) for inner in attribute(node, name) if op_name(inner) != "Constant"]

    if computed_by(_THEN) != ["Squeeze"] or computed_by(_ELSE) != ["Identity"]:
        return False
    squeeze, identity = (attribute(node, name).outputs[0].producer() for name in (_THEN, _ELSE))
    if not (squeeze and identity and squeeze.inputs and squeeze.inputs[:1] == identity.inputs):
        return False
    x, given = inputs(squeeze, 2)
    axes = attribute(squeeze, "axes") if given is None else small_constant(given)
    if axes is None or np.size(axes) != 1 or not (count := rank(x)):
        return False
    return _tested_axis(node.inputs[0], x, count) == int(np.ravel(axes)[0]) % count


def _tested_axis(condition: ir.Value | None, x: ir.Value, count: int) -> int | None:
    """The axis for which `condition` computes `x.shape[axis] == 1`, or None if it computes something else."""
    equal = _source(condition)
    for size, one in itertools.permutations(equal.inputs, 2) if equal and op_name(equal) == "Equal" else ():
        if (known := small_constant(one)) is not None and known.ravel().tolist() == [1]:
            axes = _axes_of_sizes(size, x, count)
            return int(axes.item()) if axes is not None and axes.size == 1 else None
    return None


def _axes_of_sizes(sizes: ir.Value | None, x: ir.Value, count: int) -> Array | None:
    """The axes of `x` whose sizes `sizes` holds, if it is computed from `Shape(x)` by Gather and Slice."""
    if (node := _source(sizes)) is None:
        return None
    if op_name(node) == "Shape":
        asked = np.arange(count)[attribute(node, "start", 0) : attribute(node, "end")]
        return asked if node.inputs[0] is x else None
    if op_name(node) not in ("Gather", "Slice") or (axes := _axes_of_sizes(node.inputs[0], x, count)) is None:
        return None
    given = [known.ravel() for value in node.inputs[1:] if (known := small_constant(value)) is not None]
    if len(given) != sum(value is not None for value in node.inputs[1:]) or not given:
        return None
    if op_name(node) == "Gather":
        return axes.take(given[0], mode="wrap") if axes.size else None
    is_plain = len(node.inputs) < 5 or node.inputs[4] is None or given[-1].tolist() == [1]
    return axes[given[0][0] : given[1][0]] if is_plain else None


def _source(value: ir.Value | None) -> ir.Node | None:
    """The node that computes `value`, looking through nodes that do not change the elements."""
    while (node := value.producer() if value else None) and op_name(node) in _VALUE_PRESERVING:
        if op_name(node) == "Cast" and node.inputs[0] and node.inputs[0].dtype != attribute(node, "to"):
            break
        value = node.inputs[0]
    return node


def _squeeze(editor: Editor, node: ir.Node) -> None:
    inline_branch(editor, node, attribute(node, _THEN))
    infer_graph(editor.model.graph)  # the next If may depend on the rank that is now known


@repairs
def state_loop_condition(context: Context) -> Iterator[Defect]:
    """Give a Loop that only counts a first condition of true.

    If the Loop's condition input is omitted, TensorRT leaves the body's condition input undefined.
    """
    for node, problem in check.of_kind(UNSTATED_CONDITION, context.model, context.target):
        if runs_to_the_end(attribute(node, "body")):
            always = Builder(context.editor.opset).const(np.True_)
            yield Defect(problem, label(node), partial(context.editor.set_input, node, 1, always))
