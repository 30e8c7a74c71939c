"""Constant folding for the values and If branches that depend only on known sizes."""

from collections.abc import Collection

import onnx_ir as ir

from onnxfix.graph.builder import Builder
from onnxfix.graph.editor import Editor
from onnxfix.graph.inference import infer_graph
from onnxfix.graph.nodes import ASK_FOR_SIZES, all_nodes, attribute, consumers, op_name
from onnxfix.graph.values import Array, small_constant


def fold_sizes(editor: Editor, frozen: Collection[str] = ()) -> None:
    """Fold what follows from sizes, and from the `frozen` weights. The graph's inferred types stay up to date."""
    while branches := [(n, taken) for n in all_nodes(editor.model.graph) if (taken := taken_branch(n)) is not None]:
        for node, branch in reversed(branches):  # the inner ones first
            inline_branch(editor, node, branch)
        infer_graph(editor.model.graph)
    known: dict[ir.Node | None, Array] = {}
    for node in all_nodes(editor.model.graph):
        is_size = node.op_type in ASK_FOR_SIZES or any(
            v and (v.producer() in known or v.name in frozen) for v in node.inputs
        )
        if is_size and len(node.outputs) == 1 and (elements := small_constant(node.outputs[0])) is not None:
            known[node] = elements
    needed = [
        node
        for node in filter(None, known)
        if node.outputs[0].is_graph_output() or any(reader not in known for reader in consumers(node.outputs[0]))
    ]
    for node in needed:
        op = Builder(editor.opset)
        editor.replace(node, op.draft(node, op.const(known[node])))
    editor.tidy()


def taken_branch(node: ir.Node) -> ir.Graph | None:
    condition = small_constant(node.inputs[0]) if op_name(node) == "If" and node.inputs else None
    if condition is None or condition.size != 1:
        return None
    branch = attribute(node, "then_branch" if condition.item() else "else_branch")
    return branch if isinstance(branch, ir.Graph) and len(branch.outputs) == len(node.outputs) else None


def inline_branch(editor: Editor, node: ir.Node, branch: ir.Graph) -> None:
    """Replace an If by one of its branches."""
    nodes, outputs = list(branch), list(branch.outputs)
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    op = Builder(editor.opset)
    op.adopt(nodes)
    editor.replace(node, op.draft(node, outputs))
