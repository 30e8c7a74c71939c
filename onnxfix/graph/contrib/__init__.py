"""Types and shapes of ONNX Runtime's own operators, which onnx's inference does not know.

Element types follow from ONNX Runtime's schemas; shapes need a rule.
"""

from collections.abc import Sequence

import onnx_ir as ir

from onnxfix.graph.contrib import fused, quantized
from onnxfix.graph.contrib.rules import Dims
from onnxfix.graph.node_checks import damage
from onnxfix.graph.nodes import op_name
from onnxfix.graph.values import type_name
from onnxfix.graph.vendor_schemas import newest_schema
from onnxfix.signatures import parameter_at

_SHAPE_RULES = fused.SHAPE_RULES | quantized.SHAPE_RULES


def output_types(node: ir.Node) -> list[ir.DataType | None]:
    if rule := quantized.TYPE_RULES.get(op_name(node)):
        return rule(node)
    schema = newest_schema(op_name(node), node.version or 1)
    if schema is None or not schema.outputs:
        return []
    bound = {parameter.type: name for parameter, name in schema.bind([type_name(v) for v in node.inputs], [])}
    untied = type_name(node.inputs[0]) if node.inputs and op_name(node) in fused.TYPED_LIKE_INPUT else None
    types = []
    for position in range(len(node.outputs)):
        parameter = parameter_at(schema.outputs, position)
        allowed = schema.allowed(parameter)
        name = bound.get(parameter.type) or (next(iter(allowed)) if len(allowed) == 1 else untied or "")
        types.append(ir.DataType.__members__.get(name.upper()))
    return types


def output_dims(node: ir.Node) -> Sequence[Dims]:
    rule = _SHAPE_RULES.get(op_name(node))
    return rule(node) if rule and not damage(node) else []
