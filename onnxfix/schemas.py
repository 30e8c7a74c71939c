"""The operator schemas of the ONNX standard."""

from functools import cache
from typing import Any

import onnx

from onnxfix.signatures import Parameter, Schema, short_type

NEWEST_OPSET = onnx.defs.onnx_opset_version()
NEWEST_IR = onnx.IR_VERSION
_LARGEST_VERSION = 2**31 - 1

OpSchema = Any  # onnx.defs.OpSchema, whose type stubs lack half of it


@cache
def onnx_schema(op: str, opset: int) -> OpSchema | None:
    """The schema that a standard operator has at an opset, even if it is deprecated."""
    domain, _, op_type = op.rpartition("::")
    try:
        return onnx.defs.get_schema(op_type, max(0, min(opset, _LARGEST_VERSION)), domain)
    except onnx.defs.SchemaError:
        return None


@cache
def since(op: str, opset: int) -> int | None:
    schema = onnx_schema(op, opset)
    return schema.since_version if schema else None


def ir_of(opset: int) -> int:
    """The IR version that came with an opset."""
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


@cache
def versions(op: str) -> tuple[int, ...]:
    """Every opset at which a standard operator changed, oldest first."""
    return tuple(sorted({version for opset in range(1, NEWEST_OPSET + 1) if (version := since(op, opset))}))


@cache
def default(op: str, opset: int, name: str) -> object:
    """An attribute's default, as `attribute` would return it; None if it has none."""
    schema = onnx_schema(op, opset)
    found = schema.attributes.get(name) if schema else None
    if found is None or not found.default_value.name:
        return None
    value = onnx.helper.get_attribute_value(found.default_value)
    return value.decode() if isinstance(value, bytes) else value


@cache
def standard_schema(op: str, opset: int) -> Schema | None:
    """A standard operator in the form of the release tables; None if there is none, or it is deprecated."""
    schema = onnx_schema(op, opset)
    if schema is None or schema.deprecated:
        return None
    option = onnx.defs.OpSchema.FormalParameterOption

    def parameters(formals: list[Any]) -> tuple[Parameter, ...]:
        return tuple(
            Parameter(f.name, f.type_str, f.option == option.Optional, f.option == option.Variadic) for f in formals
        )

    constraints = {
        constraint.type_param_str: frozenset(map(short_type, constraint.allowed_type_strs))
        for constraint in schema.type_constraints
    }
    by_name = {name: Parameter(name, a.type.name, not a.required, False) for name, a in schema.attributes.items()}
    return Schema(schema.since_version, parameters(schema.inputs), parameters(schema.outputs), by_name, constraints)
