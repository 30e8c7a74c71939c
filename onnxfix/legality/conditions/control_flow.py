"""Conditions on the body of a Loop."""

import onnx_ir as ir

from onnxfix.graph import constant, op_name


def runs_to_the_end(body: ir.Graph) -> bool:
    """Whether a Loop's body keeps a true condition true."""
    condition = body.outputs[0]
    while (source := condition.producer()) and op_name(source) == "Identity" and source.inputs[0]:
        condition = source.inputs[0]
    known = constant(condition)
    return condition is body.inputs[1] or (known is not None and bool(known.all()))
