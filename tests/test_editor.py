"""What passes rely on when they look nodes up."""

import onnx_ir as ir

from onnxfix.graph import Builder, Editor
from tests.helpers import parse

BRANCHES = """g (bool c, float[2] x) => (float[2] y) {
    y = If <then_branch = a () => (float[2] t) { t = Neg(x) }, else_branch = b () => (float[2] e) { e = Abs(x) }> (c)
}"""


def test_a_lookup_follows_the_edits_and_their_undoing_in_every_scope():
    editor = Editor(ir.from_proto(parse(BRANCHES)))
    (negation,) = editor.nodes("Neg")
    assert editor.nodes("Sub") == []

    undo, op, (x,) = editor.checkpoint(), Builder(editor.opset), negation.inputs
    editor.replace(negation, op.draft(negation, op.Sub(op.Sub(x, x), x)))
    assert [node.op_type for node in editor.nodes("Neg", "Sub")] == ["Sub", "Sub"]

    undo()
    assert editor.nodes("Neg") == [negation]
