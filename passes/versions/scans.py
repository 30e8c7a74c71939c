"""Declares the ranks of a Scan body's outputs, which shape inference can lose after an opset conversion."""

import onnx_ir as ir

from onnxfix.graph import rank, subgraphs
from onnxfix.graph.inference import Declaration, declare, declared
from onnxfix.rewrite import Context, tidies


@tidies
def declare_scan_ranks(context: Context) -> None:
    """Declare the rank of each output of a Scan's body.

    ONNX Runtime cannot run a Scan without these ranks, and cannot infer them for some of the nodes that older opsets
    need.
    """
    bodies = (body for node in context.editor.nodes("Scan") for body in subgraphs(node))
    for value in (value for body in bodies for value in body.outputs):
        stated, count = declared(value), rank(value)
        if count is not None and (stated is None or stated.shape is None):
            declare(value, Declaration(value.type, ir.Shape([None] * count)))
