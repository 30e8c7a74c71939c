"""Instantiates function bodies, such as those that ONNX defines for its operators."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from onnxfix import schemas
from onnxfix.errors import DamagedFunction, Unsupported
from onnxfix.graph.builder import Builder
from onnxfix.graph.inference import set_declarations_aside
from onnxfix.graph.nodes import all_nodes, all_values, inputs, op_name, subgraphs
from onnxfix.graph.onnx_inference import anonymous_proto


def instantiate(
    function: ir.Function, arguments: Sequence[ir.Value | None], given: Mapping[str, ir.Attr]
) -> tuple[list[ir.Node], list[ir.Value | None]]:
    """A copy of the body that reads `arguments`, with attribute references resolved; and its outputs."""
    try:
        body = function.graph.clone()
    except (KeyError, RuntimeError, ValueError) as error:
        raise DamagedFunction(f"the function {function.name} reads a value that it does not define first") from error
    actual = {name: found for name, found in function.attributes.items() if found.value is not None} | dict(given)
    bound = {formal: arguments[i] if i < len(arguments) else None for i, formal in enumerate(body.inputs)}
    outputs = [bound.get(value, value) for value in body.outputs]
    for node in list(all_nodes(body)):
        for position, value in enumerate(node.inputs):
            if value is not None and value in bound:
                node.replace_input_with(position, bound[value])
        for name, reference in list(node.attributes.items()):
            if reference.is_ref():
                del node.attributes[name]
                if found := actual.get(reference.ref_attr_name or ""):
                    is_graph = found.type == ir.AttributeType.GRAPH
                    content = found.value.clone(allow_outer_scope_values=True) if is_graph else found.value
                    node.attributes[name] = ir.Attr(name, found.type, content)
    nodes = list(body)
    body.outputs.clear()
    body.remove(nodes)
    return nodes, outputs


def has_body(op: str, opset: int) -> bool:
    schema = schemas.onnx_schema(op, opset)
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


def expand(op: Builder, node: ir.Node) -> list[ir.Value | None]:
    """Emit the body that ONNX defines for a standard operator, as it stands."""
    nodes, outputs = standard_body(node)
    op.adopt(nodes)
    return outputs


def standard_body(node: ir.Node) -> tuple[list[ir.Node], list[ir.Value | None]]:
    """The nodes of a standard operator's function body, each marked with its opset, and the body's outputs."""
    schema = schemas.onnx_schema(op_name(node), node.version or 1)
    if schema is None or not has_body(op_name(node), schema.since_version):
        raise Unsupported("ONNX defines no function body for it")
    proto = _body_of(schema, node)
    # A body that is built for one node lists every formal output, but computes only those that the node has.
    formals, computed = list(proto.output), {name for inner in proto.node for name in inner.output}
    proto.ClearField("output")
    proto.output.extend(name for name in formals if name in computed)
    # A graph attribute may read values from around the node; the body gets them as further inputs.
    captured = _captured(node)
    if any(not value.name or value.name in (*proto.input, *computed) for value in captured):
        raise Unsupported("its subgraph reads a value whose name the function body uses too")
    arguments = [*inputs(node, len(proto.input)), *captured]
    proto.input.extend(value.name or "" for value in captured)
    defaults = {
        name: ir.serde.deserialize_attribute(formal.default_value)
        for name, formal in schema.attributes.items()
        if formal.default_value.name
    }
    try:
        function = ir.serde.deserialize_function(proto)
        nodes, results = instantiate(function, arguments, defaults | dict(node.attributes))
    except (ir.serde.SerdeError, DamagedFunction) as error:
        raise Unsupported("ONNX's function body is malformed for these attributes and inputs") from error
    for inner in all_nodes(nodes):
        inner.version = function.opset_imports.get(inner.domain, schema.since_version)
    for graph in (graph for inner in nodes for graph in subgraphs(inner)):
        set_declarations_aside(graph)  # ONNX Runtime needs the shapes that a Loop's body declares
    by_name = dict(zip(proto.output, results, strict=True))
    return nodes, [by_name.get(name) for name in formals]


def _captured(node: ir.Node) -> list[ir.Value]:
    own = {value for graph in subgraphs(node) for value in all_values(graph)}
    read = (value for graph in subgraphs(node) for inner in all_nodes(graph) for value in inner.inputs)
    return list(dict.fromkeys(value for value in read if value is not None and value not in own))


def _body_of(schema: schemas.OpSchema, node: ir.Node) -> onnx.FunctionProto:
    if schema.has_context_dependent_function:
        proto, types = anonymous_proto(node)
        input_types = [types.get(name, onnx.TypeProto()).SerializeToString() for name in proto.input]
        opset = min(schema.context_dependent_function_opset_versions)
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                opset, proto.SerializeToString(), input_types
            )
        except (onnx.shape_inference.InferenceError, onnx.defs.SchemaError, RuntimeError, ValueError):
            body = b""
    else:
        body = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise Unsupported("ONNX has no function body for these attributes and types")
    return function
