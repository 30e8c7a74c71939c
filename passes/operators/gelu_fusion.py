"""Fuses a spelled-out Gelu, for a runtime that has Gelu and no Erf."""

import math
from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, consumers, label, op_name, origin
from onnxfix.graph.nodes import detach
from onnxfix.graph.values import small_constant
from onnxfix.legality import check
from onnxfix.legality.kinds import UNSUPPORTED
from onnxfix.rewrite import Context, Defect, repairs

_FIRST_OPSET = 20
_PRECISION = {2: 1e-3, 4: 1e-6, 8: 1e-12}  # of a constant, by its size in bytes


@repairs
def fuse_gelu(context: Context) -> Iterator[Defect]:
    """Write `0.5 * x * (1 + Erf(x / sqrt(2)))` as Gelu.

    It fires on a probed runtime that does not take the Erf, and takes Gelu, as Qualcomm's NPU does. One kernel is much
    faster there than Erf's own decomposition.
    """
    target, opset = context.target, max(context.editor.opset, _FIRST_OPSET)
    if not target.knowledge or ((stamp := check.opset_problem("", opset, target)) and target.minds(stamp)):
        return
    for erf in context.editor.nodes("Erf"):
        x = None if origin(erf) else _scaled_operand(erf)
        if x is None or (last := _last_product(erf, x)) is None:
            continue
        problems = [one for one in check.problems(erf, context.editor.opset, target) if one.kind == UNSUPPORTED]
        if problems and _takes_gelu(context, x, opset):
            yield Defect(problems[0], label(erf), partial(_fuse, context.editor, last, x, opset))


def _takes_gelu(context: Context, x: ir.Value, opset: int) -> bool:
    op = Builder(opset)
    op.Gelu(x)
    (gelu,) = op.take()
    problems = check.problems(gelu, opset, context.target)
    detach([gelu])
    return not any(problem.effect and context.target.minds(problem) for problem in problems)


def _fuse(editor: Editor, last: ir.Node, x: ir.Value, opset: int) -> None:
    op = Builder(opset)
    editor.replace(last, op.draft(last, op.Gelu(x)))
    editor.tidy()


def _beside(node: ir.Node | None, op: str, number: float) -> ir.Value | None:
    """The other operand, if the node is this operator with this number."""
    if node is None or op_name(node) != op or len(node.inputs) != 2:
        return None
    for value, other in [node.inputs, *[node.inputs[::-1]] * (op != "Div")]:
        known = small_constant(other)
        precision = _PRECISION.get(known.itemsize) if known is not None and known.ndim == 0 else None
        if known is not None and precision and math.isclose(known.item(), number, rel_tol=precision):
            return value
    return None


def _scaled_operand(erf: ir.Node) -> ir.Value | None:
    source = erf.inputs[0].producer() if erf.inputs and erf.inputs[0] else None
    return _beside(source, "Div", math.sqrt(2)) or _beside(source, "Mul", math.sqrt(0.5))


def _only_reader(node: ir.Node | None) -> ir.Node | None:
    readers = consumers(node.outputs[0]) if node and not node.outputs[0].is_graph_output() else []
    return readers[0] if len(readers) == 1 else None


def _last_product(erf: ir.Node, x: ir.Value) -> ir.Node | None:
    """The end of the pattern. Exporters multiply by x and by 0.5 in any order."""
    total = _only_reader(erf)
    first = _only_reader(total) if _beside(total, "Add", 1) else None
    if total is None or first is None or op_name(first) != "Mul":
        return None
    second, others = _only_reader(first), [value for value in first.inputs if value and value.producer() is not total]
    if others == [x]:
        return second if _beside(second, "Mul", 0.5) else None
    if _beside(first, "Mul", 0.5):
        return second if second and op_name(second) == "Mul" and x in second.inputs else None
    return first if others and _beside(others[0].producer(), "Mul", 0.5) is x else None
