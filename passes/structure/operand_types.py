"""Casts operands whose element types do not match, as left by float16 converters and old exporters."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import Builder, Editor, constant, label, op_name, stored_tensor, subgraphs
from onnxfix.graph.inference import declared, infer_node
from onnxfix.graph.vendor_schemas import newest_schema
from onnxfix.legality import Problem, validity
from onnxfix.passes.precision.type_ranges import FLOATS, HALVES, ORDINARY, holds
from onnxfix.passes.structure.compatible_types import promoted, rounds_to, same_kind
from onnxfix.passes.structure.output_types import branch_defects, output_defects
from onnxfix.rewrite import Context, Defect, repairs
from onnxfix.signatures import Schema, parameter_at

_T = ir.DataType
_SUBSTITUTE_TYPES = (_T.FLOAT, _T.INT32, _T.INT64, _T.DOUBLE, _T.BOOL)
_FINEST_EXACT_SCALE = 64  # a float16 scale that is a multiple of 1/64 is taken to be the one that was meant


class _Choice(NamedTuple):
    """The types to compute in and to return, for the operands that share one type constraint of the schema."""

    compute: ir.DataType
    result: ir.DataType
    loss: str | None = None


@repairs
def cast_mismatched_types(context: Context) -> Iterator[Defect]:
    """Cast the values to the types that fit.

    Operands of different precision are cast to the narrower type where the model shows that it was meant: by a stale
    Cast whose output is declared that way, or a constant that fits it. Otherwise the wider type is used. An input that
    must stay float32, such as Resize's scales, is widened again. The model's outputs keep their declared types.

    Mixing integers with floats is resolved as PyTorch would. That is a guess, and needs `--allow-lossy`.
    """
    yield from _defects(context.editor, context.model.graph, needs_inference=False)
    yield from output_defects(context.editor)


def _defects(editor: Editor, graph: ir.Graph, *, needs_inference: bool) -> Iterator[Defect]:
    """Walk the graph in order. A repair changes the types downstream, so all later nodes are inferred again."""
    for node in list(graph):
        if needs_inference:
            infer_node(node)
        bodies = subgraphs(node)
        inner = (defect for body in bodies for defect in _defects(editor, body, needs_inference=needs_inference))
        for defect in chain(inner, branch_defects(editor, node)) if bodies else _operand_defects(editor, node):
            needs_inference = True
            yield defect
        if needs_inference and bodies:
            infer_node(node)


def _operand_defects(editor: Editor, node: ir.Node) -> Iterator[Defect]:
    op, opset = op_name(node), node.version or 1
    reason = validity.violation(node, opset)
    schema = reason and (schemas.standard_schema(op, opset) or newest_schema(op, opset))
    if not schema or validity.malformation(node) or not (choices := _choices(node, schema)):
        return
    loss = next((choice.loss for choice in choices.values() if choice.loss), None)
    problem = Problem("mixed-types" if loss else "element-type", f"{op} {reason}", error="Type Error")
    yield Defect(problem, label(node), partial(_retype, editor, node, schema, choices), loss=loss)


def _choices(node: ir.Node, schema: Schema) -> dict[str, _Choice]:
    groups: dict[str, list[ir.Value]] = defaultdict(list)
    for position, value in enumerate(node.inputs):
        if value is not None and isinstance(value.type, ir.TensorType) and value.dtype in ORDINARY:
            groups[parameter_at(schema.inputs, position).type].append(value)
    choices = {}
    for key, operands in groups.items():
        names = schema.allowed(next(parameter for parameter in schema.inputs if parameter.type == key))
        allowed = [dtype for dtype in ORDINARY if dtype.name.lower() in names]
        results = [
            value for position, value in enumerate(node.outputs) if parameter_at(schema.outputs, position).type == key
        ]
        types = {value.dtype for value in operands if value.dtype}
        choice = _common_type(operands, types, _declared_type(results[0]) if results else None)
        if choice.compute not in allowed and (substitute := _substitute_type(node, operands, choice, allowed)):
            choices[key] = substitute
        elif len(types) > 1:
            choices[key] = choice
    return choices


def _declared_type(value: ir.Value) -> ir.DataType | None:
    declaration = declared(value)
    return declaration.type.dtype if declaration and isinstance(declaration.type, ir.TensorType) else None


def _common_type(operands: list[ir.Value], types: set[ir.DataType], wanted: ir.DataType | None) -> _Choice:
    wide = promoted(types)
    if len(types) == 1:
        return _Choice(wide, wide)
    non_constant = [value.dtype for value in operands if value.dtype and stored_tensor(value) is None]
    loss = None if same_kind(*types) else "it guesses that the operands are promoted as in PyTorch"
    prevailing = [value for value in operands if value.dtype and same_kind(value.dtype, wide)]
    for meant in [wanted] if wanted in types else non_constant:
        if meant and same_kind(meant, wide) and all(_was_meant_as(value, meant) for value in prevailing):
            return _Choice(meant, meant, loss)
    return _Choice(wide, wanted if wanted in types and wanted and same_kind(wanted, wide) else wide, loss)


def _was_meant_as(value: ir.Value, dtype: ir.DataType) -> bool:
    if value.dtype == dtype or (value.producer() and _declared_type(value) == dtype):
        return True
    tensor = stored_tensor(value)
    return tensor is not None and rounds_to(tensor, dtype)


def _substitute_type(
    node: ir.Node, operands: list[ir.Value], choice: _Choice, allowed: list[ir.DataType]
) -> _Choice | None:
    """The type to use if the operator does not accept the operands' own type."""
    own, offered = choice.compute, [dtype for dtype in _SUBSTITUTE_TYPES if dtype in allowed]
    later = range((node.version or 1) + 1, schemas.NEWEST_OPSET + 1)
    if own not in HALVES and any(_is_valid_at(node, opset) for opset in later):
        return None  # nothing is wrong but the opset, which the planner chooses
    if wider := next((dtype for dtype in offered if same_kind(dtype, own) and holds(dtype, own)), None):
        return _Choice(wider, choice.result, choice.loss or _rounded_scales(node, operands))
    if narrower := next((dtype for dtype in offered if same_kind(dtype, own)), None):
        is_exact = all(_was_meant_as(value, narrower) for value in operands)
        return _Choice(narrower, choice.result, choice.loss if is_exact else "it narrows an operand to what fits")
    if own in FLOATS and _T.INT64 in offered:
        offered = [_T.INT64]
    return _Choice(offered[0], offered[0], "it guesses that an operand was meant to be converted") if offered else None


def _is_valid_at(node: ir.Node, opset: int) -> bool:
    return (
        not node.domain and bool(schemas.standard_schema(node.op_type, opset)) and not validity.violation(node, opset)
    )


def _rounded_scales(node: ir.Node, operands: list[ir.Value]) -> str | None:
    if node.op_type in ("Resize", "Upsample"):
        known = (scales for value in operands if (scales := constant(value)) is not None and value.dtype in HALVES)
        if any(np.any(scales.astype(np.float64) * _FINEST_EXACT_SCALE % 1) for scales in known):
            return "the scales were rounded to half precision, which can change the output's size"
    return None


def _retype(editor: Editor, node: ir.Node, schema: Schema, choices: dict[str, _Choice]) -> None:
    op = Builder(editor.opset if node.domain else node.version or editor.opset)
    operands = []
    for position, value in enumerate(node.inputs):
        if value is not None and (choice := choices.get(parameter_at(schema.inputs, position).type)):
            meant = _integer_before_cast(value) if op_name(node) == "Range" else None
            value = op.cast(meant or _before_stale_cast(value, choice.compute), choice.compute)
        operands.append(value)
    results = []
    for position, value in enumerate(op.like(node, operands)):
        choice = choices.get(parameter_at(schema.outputs, position).type)
        results.append(op.cast(value, choice.result) if choice and value.name != "" else value)
    editor.replace(node, op.draft(node, results))


def _integer_before_cast(value: ir.Value) -> ir.Value | None:
    """The integer input, if `value` is a Cast to half precision. float16 cannot count exactly beyond 2048."""
    cast = value.producer()
    count = cast.inputs[0] if cast and op_name(cast) == "Cast" and cast.inputs and value.dtype in HALVES else None
    return count if count is not None and count.dtype in (_T.INT32, _T.INT64) else None


def _before_stale_cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """The input of a Cast that should have been to `dtype`; else the value itself."""
    cast = value.producer()
    if cast and op_name(cast) == "Cast" and cast.inputs and value.dtype != dtype == _declared_type(value):
        return cast.inputs[0] or value
    return value
