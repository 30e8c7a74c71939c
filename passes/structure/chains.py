"""Finding the chains of nodes that ONNX Runtime's optimizer fuses, and keeping them apart."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, consumers, rank
from onnxfix.rewrite import Context

ELIMINATED = ("Identity", "Dropout")  # gone by the time that a fusion looks
FUSED_AGAIN = "1.25"  # before this release, the fusions did not know the operator versions of opset 21


def nodes_of(context: Context, op: str) -> list[ir.Node]:
    return [node for node in all_nodes(context.model.graph) if node.op_type == op and _is_plain(node)]


def _is_plain(node: ir.Node) -> bool:
    return not node.domain and bool(node.outputs) and bool(node.inputs) and node.inputs[0] is not None


def sole_reader(node: ir.Node) -> ir.Node | None:
    output = node.outputs[0]
    readers = consumers(output)
    return readers[0] if len(readers) == 1 and not output.is_graph_output() and _is_plain(readers[0]) else None


def chain(node: ir.Node, transparent: Sequence[str]) -> list[ir.Node]:
    """The nodes that alone read on from this one, up to the first that is not transparent; at least the node itself."""
    found = [node]
    while (reader := sole_reader(found[-1])) and reader.inputs[0] is found[-1].outputs[0]:
        found.append(reader)
        if reader.op_type not in transparent:
            break
    return found[1:] or found


def shield(editor: Editor, node: ir.Node, position: int = 0) -> None:
    """An Identity would be eliminated first. A Concat of one tensor stays, and has kernels for every type."""
    op, x = Builder(editor.opset), node.inputs[position]
    copy = op.Reshape(op.Concat(op.Reshape(x, [1]), axis=0), []) if rank(x) == 0 else op.Concat(x, axis=0)
    editor.insert(op.take(), before=node)
    editor.set_input(node, position, copy)
