"""What can be said about a result without running it."""

import onnx

from onnxfix.graph import is_used, type_name
from onnxfix.graph.editor import FIRST_IR_WITH_PLAIN_INITIALIZERS
from onnxfix.targets import STANDARD, Effect, Problem
from onnxfix.verification.narrow_types import is_narrow
from onnxfix.verification.subject import Subject


def interface_change(original: Subject, result: Subject) -> str | None:
    before, after = original.model.graph, result.model.graph
    if [value.name for value in before.outputs] != [value.name for value in after.outputs]:
        return f"the outputs were {[v.name for v in before.outputs]}, and are {[v.name for v in after.outputs]}"
    kept = {value.name for value in after.inputs}
    may_be_phantoms = original.model.ir_version < FIRST_IR_WITH_PLAIN_INITIALIZERS
    for value in before.inputs:
        if not (value.name in kept or value.is_initializer() or (may_be_phantoms and not is_used(value))):
            return f"the input {value.name} is gone"
    types = {value.name: type_name(value) for value in before.inputs}
    for value in after.inputs:
        if not value.is_initializer() and types.get(value.name, "absent") not in (None, type_name(value)):
            return f"the input {value.name} was {types.get(value.name, 'absent')}, and is {type_name(value)}"
    for was, now in zip(before.outputs, after.outputs, strict=True):
        if (is_narrow(was.type) or is_narrow(now.type)) and None not in (was.type, now.type) and was.type != now.type:
            return f"the output {now.name} was {type_name(was)}, and is {type_name(now)}"
    return None


def checker_objection(result: Subject) -> Problem | None:
    try:
        # The checker refuses data files that are links, which says nothing about the model.
        is_linked = any(data.is_linked for data in result.source.data_files.values())
        onnx.checker.check_model(result.copy if is_linked else result.file, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        said = " ".join(str(error).split())
        return Problem("invalid-node", "onnx.checker rejects the model", Effect.FAILS, frozenset([STANDARD]), said)
    return None
