"""Moving a model to an opset of the test's choosing, by opset steps alone."""

import onnx
import onnx_ir as ir

from onnxfix.graph import Editor, all_nodes
from onnxfix.graph.inference import infer_graph, restore_declarations, set_declarations_aside
from onnxfix.legality import Target
from onnxfix.options import RepairOptions
from onnxfix.passes import built_in
from onnxfix.rewrite import Context
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.planner import Planner


def _planner_for(proto):
    model = ir.from_proto(proto)
    for node in all_nodes(model.graph):
        node.version = model.opset_imports[node.domain]
    set_declarations_aside(model.graph)
    infer_graph(model.graph)
    context = Context(Editor(model), Target.parse("onnx"), RepairOptions())
    return model, Planner(context, Catalog((), {}, built_in().steps), [])


def obstacle(proto, opset):
    return _planner_for(proto)[1].obstacle(opset)


def moved(proto, opset):
    model, planner = _planner_for(proto)
    assert planner.obstacle(opset) is None, planner.obstacle(opset)
    plan = planner.plan(opset)
    editor = Editor(model)
    plan.commit(editor)
    editor.tidy()
    restore_declarations(model.graph)
    result = ir.to_proto(model)
    onnx.checker.check_model(result, full_check=True)
    return result
