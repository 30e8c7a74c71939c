"""Arithmetic on sizes that a device would take, only for the host to read its result back."""

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import Builder, Draft, Editor, Outputs, op_name, stored_tensor
from onnxfix.graph.nodes import detach
from onnxfix.graph.terms import Term, operands
from onnxfix.legality.data_flow import is_data
from onnxfix.legality.folding import is_known_at_load
from onnxfix.legality.placement import Layout
from onnxfix.passes.precision.casts import STAYS
from onnxfix.passes.precision.type_ranges import INTEGERS
from onnxfix.rewrite import Unsupported, relocates
from onnxfix.signatures import parameter_at

_T = ir.DataType


@relocates
def keep_sizes_on_host(editor: Editor, layout: Layout) -> None:
    """Do this arithmetic on sizes in int64 or float64, so that it stays on the CPU, where its result is needed.

    WebGPU takes every node that it has a kernel for, even one that scales a size for a Resize, whose result the CPU
    then has to wait for. It has no kernels for these types. Each float is rounded as before.
    """
    moved: set[ir.Node] = set()
    for copy in layout.forbidden_read_backs():
        if not is_data(copy.value):
            drafts = _drafts(copy.value, layout, editor.opset, moved)
            moved.update(drafts)
            for node, draft in drafts.items():
                editor.replace(node, draft)


def _drafts(value: ir.Value, layout: Layout, opset: int, moved: set[ir.Node]) -> dict[ir.Node, Draft]:
    """One for each node on the device that the value comes from. None at all, if one of them has to stay there."""
    drafts: dict[ir.Node, Draft] = {}
    op = Builder(opset)
    pending: list[ir.Value | None] = [value]
    try:
        while pending:
            current = pending.pop()
            node = current.producer() if current else None
            if node is None or node in moved or node in drafts or is_known_at_load(current):
                continue
            if op_name(node) != "Shape" and layout.has_kernel(node):
                drafts[node] = op.draft(node, _for_host(op, node, layout))
                if any(map(layout.has_kernel, drafts[node].nodes)):
                    raise Unsupported(f"{op_name(node)} takes no type that would keep it on the CPU")
                pending += node.inputs
    except Unsupported:
        detach([*op.take(), *(node for draft in drafts.values() for node in draft.nodes)])
        return {}
    return drafts


def _for_host(op: Builder, node: ir.Node, layout: Layout) -> Outputs:
    given = operands(op, node, len(node.inputs))
    match op_name(node):
        case "Cast":
            return _cast(given[0], Term(op, node.outputs[0]).dtype, layout).value
        case "Not":
            return op.Xor(given[0], True)
        case "And":
            return op.Xor(op.Or(*given), op.Xor(*given))
    if (schema := schemas.standard_schema(op_name(node), op.opset)) is None:
        raise Unsupported(f"{op_name(node)} is not a standard operator")
    for position, term in enumerate(given):
        if term is not None:
            wide = _T.DOUBLE if term.dtype.is_floating_point() else _T.INT64
            if wide.name.lower() in schema.allowed(parameter_at(schema.inputs, position)):
                given[position] = _cast(term, wide, layout)
    results = zip(node.outputs, op.like(node, given), strict=True)
    return [op.cast(new, old.dtype) if old.dtype else new for old, new in results]


def _cast(x: Term, dtype: ir.DataType, layout: Layout) -> Term:
    """By way of float64, which holds every type that the device can cast from."""
    if not layout.can_cast(x.dtype) or x.dtype == dtype or stored_tensor(x.value) is not None:
        return x.to(dtype)
    wide = x.to(_T.DOUBLE)
    if first := wide.value.producer():
        first.meta[STAYS] = True
    return (wide.to(_T.INT64) if x.dtype in INTEGERS and dtype in INTEGERS else wide).to(dtype)
