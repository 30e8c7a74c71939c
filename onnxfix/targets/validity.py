"""Whether a node fits its operator's schema, whatever is to run it."""

from functools import cache

import onnx_ir as ir

from onnxfix.graph import op_name, schemas, type_name
from onnxfix.tables import RELEASES, Signature, newest_schema, table


def signature_of(node: ir.Node, opset: int) -> Signature:
    inputs = tuple("" if value is None else type_name(value) for value in node.inputs)
    outputs = tuple("" if value.name == "" else type_name(value) for value in node.outputs)
    attributes = tuple((name, found.type.name) for name, found in node.attributes.items())
    return Signature(op_name(node), (node.version or 1) if node.domain else opset, inputs, outputs, attributes)


def violation(node: ir.Node, opset: int) -> str | None:
    """How a node breaks its operator's schema at this opset, if it does."""
    return _violation_of(signature_of(node, opset))


def malformation(node: ir.Node) -> str | None:
    """A violation other than of types: a missing input, say. Passes and quirks never see such a node."""
    signature = signature_of(node, node.version or 1)
    inputs, outputs = (tuple(name and None for name in types) for types in (signature.inputs, signature.outputs))
    return _violation_of(signature._replace(inputs=inputs, outputs=outputs))


def is_custom(node: ir.Node) -> bool:
    """Whether neither ONNX nor any release defines the operator."""
    return not schemas.versions(op_name(node)) and not any(table(known).knows(op_name(node)) for known in RELEASES)


@cache
def _violation_of(signature: Signature) -> str | None:
    schema = schemas.standard_schema(signature.op, signature.opset) or newest_schema(signature.op, signature.opset)
    return schema.violation(signature) if schema else None
