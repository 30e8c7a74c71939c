"""Local functions that an older or stricter runtime reads differently."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import all_nodes, label, schemas
from onnxfix.graph.inlining import FUNCTION_OPSET
from onnxfix.rewrite import Context, Defect, Stage, repairs
from onnxfix.targets import ORT, STANDARD, Problem, legality, table

_OVERLOADS_SINCE = 10


@repairs(Stage.TYPES, order=-1)
def function_opsets(context: Context) -> Iterator[Defect]:
    """Bring the local functions to the model's opset.

    ONNX Runtime ignores a function's own opset. If it can load the model that way, that reading is kept, so that the
    answers stay the same. If it cannot, each function means what its own opset says.
    """
    nodes = [node for node in all_nodes(context.model.graph) if FUNCTION_OPSET in node.meta]
    message = "a local function is written for another opset than the model"

    def read_as_written() -> None:
        for node in nodes:
            node.version = node.meta[FUNCTION_OPSET]

    if unreadable := next((node for node in nodes if not _is_valid(node, context.editor.opset)), None):
        yield Defect(Problem("opset", message, error="This is an invalid model"), label(unreadable), read_as_written)
    elif nodes:
        # Every function that remains is stamped with the model's opset at the end.
        yield Defect(Problem("opset", message, runtimes=frozenset([STANDARD])), label(nodes[0]), mend=lambda: None)


def _is_valid(node: ir.Node, opset: int) -> bool:
    return schemas.standard_schema(node.op_type, opset) is not None and not legality.violation(node, opset)


@repairs(Stage.HEADER, order=-1)
def rename_overloads(context: Context) -> Iterator[Defect]:
    """Give each overload of a local function a name of its own.

    Overloads came with IR version 10. A release from before it takes them all for one function.
    """
    model = context.model
    unaware = frozenset(runtime for runtime in ORT if table(runtime.release).newest_ir < _OVERLOADS_SINCE)
    if overloaded := [function for function in model.functions.values() if function.overload]:
        problem = Problem("ir-version", "local functions are overloaded", runtimes=unaware)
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
