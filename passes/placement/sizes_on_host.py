"""Keeps arithmetic on sizes on the host, where the host would otherwise copy the result back from the device."""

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
    then has to wait for. WebGPU has no kernels for int64 or float64. Each float is rounded as before.
    """
    moved: set[ir.Node] = set()
    for copy in layout.forbidden_read_backs():
        if not is_data(copy.value):
            drafts = _host_drafts(copy.value, layout, editor.opset, moved)
            moved.update(drafts)
            for node, draft in drafts.items():
                editor.replace(node, draft)


def _host_drafts(value: ir.Value, layout: Layout, opset: int, moved: set[ir.Node]) -> dict[ir.Node, Draft]:
    """Draft a host version of each device node that `value` depends on. Return none if one of them cannot move."""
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
                drafts[node] = op.draft(node, _in_host_types(op, node, layout))
                if any(map(layout.has_kernel, drafts[node].nodes)):
                    raise Unsupported(f"{op_name(node)} takes no type that would keep it on the CPU")
                pending += node.inputs
    except Unsupported:
        detach([*op.take(), *(node for draft in drafts.values() for node in draft.nodes)])
        return {}
    return drafts


def _in_host_types(op: Builder, node: ir.Node, layout: Layout) -> Outputs:
    given = operands(op, node, len(node.inputs))
    match op_name(node):
        case "Cast":
            return _cast_on_host(given[0], Term(op, node.outputs[0]).dtype, layout).value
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
                given[position] = _cast_on_host(term, wide, layout)
    results = zip(node.outputs, op.like(node, given), strict=True)
    return [op.cast(new, old.dtype) if old.dtype else new for old, new in results]


def _cast_on_host(x: Term, dtype: ir.DataType, layout: Layout) -> Term:
    """Cast through float64, so that the device takes neither Cast. float64 holds every type that it can cast from."""
    if not layout.can_cast(x.dtype) or x.dtype == dtype or stored_tensor(x.value) is not None:
        return x.to(dtype)
    wide = x.to(_T.DOUBLE)
    if first := wide.value.producer():
        first.meta[STAYS] = True
    return (wide.to(_T.INT64) if x.dtype in INTEGERS and dtype in INTEGERS else wide).to(dtype)
