"""Passes for local functions that import another opset than the model, or that are overloaded."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import all_nodes, label
from onnxfix.graph.inlining import FUNCTION_OPSET
from onnxfix.graph.vendor_schemas import newest_schema
from onnxfix.legality import Problem, validity
from onnxfix.passes.structure.header import FIRST_IR_WITH_OVERLOADS, too_new
from onnxfix.rewrite import Context, Defect, repairs


@repairs
def function_opsets(context: Context) -> Iterator[Defect]:
    """Read each local function at the opset that it imports, and convert it to the model's.

    ONNX Runtime ignores a function's own opset, and so rejects nodes that are spelled for it. A model that does load
    is left with the meaning that ONNX Runtime gives it.
    """
    nodes = [node for node in all_nodes(context.model.graph) if FUNCTION_OPSET in node.meta]

    def read_as_written() -> None:
        for node in nodes:
            node.version = node.meta[FUNCTION_OPSET]

    if rejected := next((node for node in nodes if not _is_valid(node, context.editor.opset)), None):
        message = "a local function is written for another opset than the model"
        yield Defect(
            Problem("wrong-opset", message, error="This is an invalid model"), label(rejected), read_as_written
        )


def _is_valid(node: ir.Node, opset: int) -> bool:
    schema = schemas.standard_schema(node.op_type, opset) or newest_schema(node.op_type, opset)
    return schema is not None and not validity.malformation(node)


@repairs
def rename_overloads(context: Context) -> Iterator[Defect]:
    """Give each overload of a local function a name of its own.

    Overloads came with IR version 10. An older release treats all the overloads of a name as one function.
    """
    model = context.model
    too_old = too_new(FIRST_IR_WITH_OVERLOADS, context.target).releases
    if overloaded := [function for function in model.functions.values() if function.overload]:
        problem = Problem("ir-version", "local functions are overloaded", releases=too_old)
        yield Defect(problem, overloaded[0].name, partial(_rename, model, overloaded))


def _rename(model: ir.Model, overloaded: list[ir.Function]) -> None:
    names = {}
    for function in overloaded:
        old = function.identifier()
        name = f"{function.name}_{function.overload}"
        while (function.domain, name, "") in model.functions:
            name += "_"
        del model.functions[old]
        function.name, function.overload, names[old] = name, "", name
        model.functions[function.identifier()] = function
    for node in all_nodes(node for body in (model.graph, *model.functions.values()) for node in body):
        if name := names.get(node.op_identifier(), ""):
            node.op_type, node.overload = name, ""
