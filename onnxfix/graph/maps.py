"""Map types, which onnx-ir lacks. In the IR, a type that holds a map is an opaque type named by its serialization."""

import onnx
import onnx_ir as ir

DOMAIN = "onnxfix.map"


def wrapped(kind: onnx.TypeProto) -> onnx.TypeProto:
    return onnx.TypeProto(opaque_type={"domain": DOMAIN, "name": kind.SerializeToString().hex()})


def unwrapped(name: str) -> onnx.TypeProto:
    return onnx.TypeProto.FromString(bytes.fromhex(name))


def with_elements(kind: ir.TypeProtocol | None, key: ir.DataType, value: ir.DataType) -> ir.TypeProtocol | None:
    """Change the key and value types of a sequence of maps. Any other type is returned unchanged."""
    if not isinstance(kind, ir.OpaqueType) or kind.domain != DOMAIN:
        return kind
    proto = unwrapped(kind.name or "")
    entry = proto.sequence_type.elem_type.map_type
    if not entry.key_type or (entry.key_type, entry.value_type.tensor_type.elem_type) == (key, value):
        return kind
    entry.key_type, entry.value_type.tensor_type.elem_type = key, value
    return ir.OpaqueType(DOMAIN, wrapped(proto).opaque_type.name)
