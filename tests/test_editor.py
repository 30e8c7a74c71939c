"""What passes rely on when they look nodes and shapes up."""

import onnx_ir as ir
import pytest

from onnxfix.graph import Builder, Editor, dims
from onnxfix.graph.inference import infer_graph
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


@pytest.mark.parametrize(("call", "opset"), [("GreaterOrEqual(x, z)", 13), ("LessOrEqual(z, x)", 15)])
def test_a_comparison_has_a_shape_where_onnx_has_no_rule_for_it(call, opset):
    model = ir.from_proto(parse(f"g (float[n, 1] x, float[3] z) => (y) {{ y = {call} }}", opset))
    (node,) = model.graph
    node.version = opset
    infer_graph(model.graph)
    assert dims(node.outputs[0]) == ("n", 3)
