"""Describes a node by short traits, such as `mode=linear` and `pads<0`. A profile's rules are written in these.

Profiles are stored data, so a trait keeps its spelling and its meaning. New ones may be added.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import attribute, dims, op_name, rank, type_name, wants
from onnxfix.graph.provenance import Provenance, provenance
from onnxfix.graph.values import small_constant
from onnxfix.graph.vendor_schemas import newest_schema
from onnxfix.signatures import Schema, parameter_at

_AXES = ("axis", "axes", "batch_axis", "time_axis")
_ENUMERATED = ("to", "dtype", "output_dtype", "output_datatype", "stash_type", "p", "softmax_precision")
_ELEMENTWISE = ("A", "B", "X", "Y", "slope", "condition", "data_0")
_ORDINARY_RANKS = range(2, 5)


def operator_of(node: ir.Node, opset: int) -> str:
    """The operator with its version: `Resize-19`."""
    version = node.version if node.domain else schemas.since(node.op_type, opset)
    return f"{op_name(node)}-{version or 1}"


def types_of(node: ir.Node, opset: int) -> set[tuple[str, str]]:
    """Each type constraint of the operator, with the type that the node binds it to."""
    schema = _schema(node, opset)
    inputs, outputs = (list(map(type_name, values)) for values in (node.inputs, node.outputs))
    bound = schema.bind(inputs, outputs) if schema else ()
    return {(parameter.type, name) for parameter, name in bound if schema and parameter.type in schema.constraints}


def traits_of(node: ir.Node, opset: int) -> frozenset[str]:
    if (schema := _schema(node, opset)) is None:
        return frozenset()
    found = [f"{constraint}={name}" for constraint, name in types_of(node, opset)]
    operands: list[tuple[str, ir.Value]] = []
    for position in range(max(len(node.inputs), len(schema.inputs)) if schema.inputs else 0):
        name = parameter_at(schema.inputs, position).name
        if value := node.inputs[position] if position < len(node.inputs) else None:
            operands.append((name, value))
            found += _of_operand(name, value, node, is_optional=parameter_at(schema.inputs, position).optional)
        else:
            found.append(f"{name}:omitted")
    if schema.inputs and schema.inputs[-1].variadic:
        found.append(f"inputs={len(operands)}" if len(operands) < 3 else "inputs>2")
    shapes = [dims(value) for name, value in operands if name in _ELEMENTWISE and dims(value) not in ((), None)]
    found += ["broadcasts"] * (len(set(shapes)) > 1 and node.op_type != "MatMul")
    found += ["ranks-differ"] * (len({len(shape or ()) for shape in shapes}) > 1)
    used = [position for position in range(1, len(node.outputs)) if wants(node, position)] if schema.outputs else []
    found += [f"{parameter_at(schema.outputs, position).name}:used" for position in used]
    for name in schema.attributes:
        default = None if node.domain else schemas.default(node.op_type, opset, name)
        found += [f"{name}:omitted" if name not in node.attributes else f"{name}:given"]
        found += _of_setting(name, attribute(node, name, default), default, node)
    return frozenset(found)


def is_stored(value: ir.Value) -> bool:
    """Whether a probe stores this operand: a constant, or a value that follows from sizes."""
    return value.const_value is not None or provenance(value) < Provenance.DATA


def _schema(node: ir.Node, opset: int) -> Schema | None:
    return schemas.standard_schema(op_name(node), opset) or newest_schema(op_name(node), node.version or 1)


def _of_operand(name: str, value: ir.Value, node: ir.Node, *, is_optional: bool) -> Iterator[str]:
    yield f"{name}:constant" if is_stored(value) else f"{name}:computed"
    yield from [f"{name}:given"] * is_optional
    if (count := rank(value)) is not None:
        yield f"{name}:rank={count}" if count <= _ORDINARY_RANKS[-1] else f"{name}:rank>{_ORDINARY_RANKS[-1]}"
    yield from [f"{name}:empty"] * (0 in (dims(value) or ()))
    known = small_constant(value)
    if known is not None and value is not node.inputs[0] and (known.dtype.kind == "i" or name == "scales"):
        yield from _of_numbers(name, known.ravel(), node)


def _of_setting(name: str, value: Any, default: object, node: ir.Node) -> Iterator[str]:
    if isinstance(value, str) and name != "equation":
        yield f"{name}={'_'.join(value.split())}"
    elif isinstance(value, float):
        yield from [f"{name}:changed"] * (value != default)
    elif isinstance(value, int) and name not in _AXES and (value in (0, 1) or name in _ENUMERATED):
        yield f"{name}={value}"
    elif isinstance(value, int) or (isinstance(value, list) and all(isinstance(item, int) for item in value)):
        yield from _of_numbers(name, np.ravel(value), node)
    elif isinstance(value, list):
        yield from (f"{name}={item}" for item in value if isinstance(item, str) and name == "activations")


def _of_numbers(name: str, numbers: Any, node: ir.Node) -> Iterator[str]:
    yield from [f"{name}<0"] * bool((numbers < 0).any())
    if name in _AXES and (count := rank(node.inputs[0]) if node.inputs else None):
        places = {"last" if axis == count - 1 else "first" if axis == 0 else "inner" for axis in numbers % count}
        yield from (f"{name}={place}" for place in places)
        yield from [f"{name}:several"] * (numbers.size > 1)
    elif name == "pads":
        yield from ["pads>0"] * bool((numbers > 0).any())
        yield from ["pads:uneven"] * (list(numbers[: numbers.size // 2]) != list(numbers[numbers.size // 2 :]))
    elif name == "scales":
        yield from ["scales<1"] * bool((numbers < 1).any())
        yield from ["scales:fractional"] * bool((numbers % 1).any())
    elif name == "split":
        yield from ["split:uneven"] * (len(set(numbers)) > 1)
    elif name not in ("starts", "ends", "indices", "shape", "sizes", "perm", "B", "Y"):
        yield from [f"{name}>1"] * bool((numbers > 1).any())
