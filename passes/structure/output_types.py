"""Finds graph and subgraph outputs of the wrong element type, for the pass in `operand_types.py`."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, attribute, label, op_name, subgraphs, type_name
from onnxfix.graph.inference import Declaration, declare, declared
from onnxfix.graph.nodes import ORIGIN, Origin
from onnxfix.legality import Problem
from onnxfix.passes.precision.type_ranges import FLOATS, INTEGERS, ORDINARY, display_name, holds
from onnxfix.passes.structure.compatible_types import promoted, same_kind
from onnxfix.rewrite import Defect

_MISMATCH = "Type Error: Type of output arg of node does not match expected type"
_INFERENCE = "[TypeInferenceError]"


def output_defects(editor: Editor) -> Iterator[Defect]:
    """Cast each model output to its declared type.

    If that is of another kind (float, integer or bool), redeclare it.
    """
    graph = editor.model.graph
    for value in dict.fromkeys(graph.outputs):
        declaration, actual = declared(value), _element_type(value)
        if not (actual and declaration and isinstance(declaration.type, ir.TensorType) and value.producer()):
            continue
        if (stated := declaration.type.dtype) == actual or stated not in ORDINARY:
            continue
        message = f"an output is declared {display_name(stated)}, but is {display_name(actual)}"
        problem = Problem("element-type", message, error=_MISMATCH)
        if same_kind(stated, actual):
            loss = None if stated in FLOATS or holds(stated, actual) else "large integers would wrap"
            yield Defect(problem, value.name or "", partial(_cast_output, editor, value, stated), loss=loss)
        else:
            mend = partial(declare, value, declaration._replace(type=value.type))
            loss = "it guesses that the declaration is wrong, which changes the model's interface"
            yield Defect(problem, value.name or "", mend, loss=loss, description="Declared the type that it has.")


def branch_defects(editor: Editor, node: ir.Node) -> Iterator[Defect]:
    """If branches must return the same types, and a Loop or Scan body must keep the types of its carried values."""
    bodies = subgraphs(node)
    if reason := _arity_error(node, bodies):
        yield Defect(Problem("damaged", f"{node.op_type} does not fit its subgraph", error=_INFERENCE), label(node),
                     reason=reason)  # fmt: skip
        return
    count = _element_type(node.inputs[0]) if op_name(node) == "Loop" and node.inputs else None
    if count in INTEGERS and count != ir.DataType.INT64:
        problem = Problem("element-type", f"Loop counts in {display_name(count)}, not int64", error="Type Error")
        yield Defect(problem, label(node), partial(_widen_count, editor, node))
    for body, position, needed in _needed_types(node, bodies):
        if (actual := _element_type(body.outputs[position])) and actual != needed:
            message = f"a subgraph of {node.op_type} returns {display_name(actual)} for {display_name(needed)}"
            is_exact = same_kind(actual, needed) and (needed in FLOATS or holds(needed, actual))
            loss = None if is_exact else "it guesses that the result was meant to be converted"
            mend = partial(_cast_result, editor, body, position, needed)
            yield Defect(Problem("element-type", message, error=_INFERENCE), label(node), mend, loss=loss)


def _widen_count(editor: Editor, loop: ir.Node) -> None:
    op = Builder(editor.opset)
    count = op.Cast(loop.inputs[0], to=ir.DataType.INT64)
    editor.insert(op.take(), before=loop)
    editor.set_input(loop, 0, count)


def _element_type(value: ir.Value | None) -> ir.DataType | None:
    is_ordinary = value is not None and isinstance(value.type, ir.TensorType) and value.dtype in ORDINARY
    return value.dtype if value is not None and is_ordinary else None


def _arity_error(node: ir.Node, bodies: list[ir.Graph]) -> str | None:
    given, taken = len(node.inputs), len(node.outputs)
    expected = {"If": (0, taken), "Loop": (max(given, 2), taken + 1)}
    if (node.version or 0) > 8:
        expected["Scan"] = given, taken
    for body in bodies if op_name(node) in expected else ():
        if (counts := (len(body.inputs), len(body.outputs))) != expected[node.op_type]:
            needed = expected[node.op_type]
            return f"it has {counts[0]} inputs and {counts[1]} outputs, where {needed[0]} and {needed[1]} are needed"
    return None


def _needed_types(node: ir.Node, bodies: list[ir.Graph]) -> Iterator[tuple[ir.Graph, int, ir.DataType]]:
    if op_name(node) == "If":
        for position, results in enumerate(zip(*(body.outputs for body in bodies), strict=True)):
            if len(types := set(filter(None, map(_element_type, results)))) > 1:
                yield from ((body, position, promoted(types)) for body in bodies)
        return
    carried: list[tuple[int, ir.Value | None]] = []
    if op_name(node) == "Loop":
        carried = list(enumerate(node.inputs[2:], start=1))
    elif op_name(node) == "Scan" and (node.version or 0) > 8:
        carried = list(enumerate(node.inputs[: len(node.inputs) - attribute(node, "num_scan_inputs", 0)]))
    for position, initial in carried:
        if position < len(bodies[0].outputs) and (dtype := _element_type(initial)):
            yield bodies[0], position, dtype


def _cast_result(editor: Editor, graph: ir.Graph, position: int, dtype: ir.DataType) -> ir.Value:
    source = graph.outputs[position]
    result = ir.Value(name=editor.fresh_name(f"{source.name}_cast"), type=ir.TensorType(dtype), shape=source.shape)
    cast = ir.Node("", "Cast", [source], [ir.AttrInt64("to", dtype)], outputs=[result], version=editor.opset)
    cast.name, cast.meta[ORIGIN] = editor.fresh_name(f"{source.name}/Cast"), Origin(source.name or "", editor.author)
    graph.append(cast)
    graph.outputs[position] = result
    declaration = declared(source)
    declare(result, Declaration(result.type, declaration.shape if declaration else None))
    return result


def _cast_output(editor: Editor, value: ir.Value, dtype: ir.DataType) -> None:
    """The Cast takes over the output's name. Nodes that read the output go on reading the value before it."""
    graph = editor.model.graph
    first, *repeats = (position for position, output in enumerate(graph.outputs) if output is value)
    result = _cast_result(editor, graph, first, dtype)
    for position in repeats:
        graph.outputs[position] = result
    name = value.name
    value.name = editor.fresh_name(f"{name}_{type_name(value)}")
    result.name, result.doc_string = name, value.doc_string
    result.metadata_props.update(value.metadata_props)
    declare(value, None)
