"""What ONNX Runtime needs to know about a Scan."""

import onnx_ir as ir

from onnxfix.graph import rank, subgraphs
from onnxfix.graph.inference import Declaration, declare, declared
from onnxfix.rewrite import Context, tidies


@tidies
def declare_scan_ranks(context: Context) -> None:
    """Declare the rank of each output of a Scan's body.

    ONNX Runtime cannot run a Scan without them, and its inference loses track in some of the forms of older opsets.
    """
    bodies = (body for node in context.editor.nodes("Scan") for body in subgraphs(node))
    for value in (value for body in bodies for value in body.outputs):
        stated, count = declared(value), rank(value)
        if count is not None and (stated is None or stated.shape is None):
            declare(value, Declaration(value.type, ir.Shape([None] * count)))
