"""Moving a model to an opset of the test's choosing."""

import onnx
import onnx_ir as ir

from onnxfix.graph import Editor, all_nodes
from onnxfix.graph.inference import infer_graph, restore_declarations, set_declarations_aside
from onnxfix.rewrite.catalog import built_in
from onnxfix.rewrite.planner import Planner
from onnxfix.targets import Target


def moved(proto, opset):
    """No target asks for a higher opset, or one below 11, so this drives the planner directly."""
    model = ir.from_proto(proto)
    for node in all_nodes(model.graph):
        node.version = model.opset_imports[node.domain]
    set_declarations_aside(model.graph)
    infer_graph(model.graph)
    plan = Planner(model, built_in(), Target.parse("onnx"), {}, allow_lossy=False).plan(opset)
    assert [outcome.stuck for outcome in plan.outcomes if outcome.stuck] == []
    editor = Editor(model)
    plan.commit(editor)
    editor.tidy()
    restore_declarations(model.graph)
    result = ir.to_proto(model)
    onnx.checker.check_model(result, full_check=True)
    return result
