"""Whether a node fits its operator's schema, regardless of the runtime."""

from functools import cache

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import dims, op_name, vendor_schemas
from onnxfix.graph.inference import inference_error, with_input_shapes
from onnxfix.graph.node_checks import damage, malformation, signature_of
from onnxfix.graph.vendor_schemas import any_schema
from onnxfix.signatures import Signature

__all__ = ["damage", "is_custom", "malformation", "obstacle_to_passes", "signature_of", "violation"]

EXPORT_AGAIN = "check the shapes that the model declares for its inputs, or correct this step and export it again"
_LARGEST_ATTRIBUTE, _LONGEST_AXIS = 2**24, 2**31 - 1
_UNBOUNDED_ATTRIBUTES = ("starts", "ends", "seed")


def violation(node: ir.Node, opset: int) -> str | None:
    """How a node breaks its operator's schema at this opset, if it does."""
    return _violation_of(signature_of(node, opset))


def obstacle_to_passes(node: ir.Node) -> str | None:
    """Why the node is too malformed for passes, if it is. A wrong type does not count, since passes repair that."""
    if (error := inference_error(node)) and not violation(node, node.version or 1):
        return damage(node) or f"breaks ONNX's rules: {with_input_shapes(error, node)}; {EXPORT_AGAIN}"
    return damage(node) or _excess(node)


def is_custom(node: ir.Node) -> bool:
    """Whether neither ONNX nor any release defines the operator."""
    return not schemas.versions(op_name(node)) and not vendor_schemas.is_known(op_name(node))


@cache
def _violation_of(signature: Signature) -> str | None:
    schema = any_schema(signature.op, signature.opset)
    return schema.violation(signature) if schema else None


def _excess(node: ir.Node) -> str | None:
    """Passes build tables from sizes, so an absurd size in a damaged model would exhaust the memory."""
    for name, found in node.attributes.items():
        if found.type in (ir.AttributeType.INT, ir.AttributeType.INTS) and name not in _UNBOUNDED_ATTRIBUTES:
            numbers = found.value if found.type == ir.AttributeType.INTS else [found.value]
            if any(abs(number) > _LARGEST_ATTRIBUTE for number in numbers):
                return f"has a {name} beyond {_LARGEST_ATTRIBUTE:,}, which is onnxfix's limit"
    sizes = (size for value in (*node.inputs, *node.outputs) for size in dims(value) or () if isinstance(size, int))
    if max(sizes, default=0) > _LONGEST_AXIS:
        return f"has an axis longer than {_LONGEST_AXIS:,}, which is onnxfix's limit"
    return None
