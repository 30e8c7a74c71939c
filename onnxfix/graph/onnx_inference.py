"""Runs onnx's own type and shape inference on one node."""

from collections.abc import Hashable
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxfix.graph import contrib
from onnxfix.graph.nodes import attribute, attribute_key, op_name
from onnxfix.graph.values import Dim, dims, shaping_contents, type_name, value_key
from onnxfix.schemas import OpSchema, onnx_schema

_CACHE_LIMIT = 50_000
_MAY_EMPTY_AN_AXIS = frozenset(
    "CenterCropPad ConstantOfShape Expand OneHot Pad Reshape Resize Shape Slice Split Tile TopK".split()
)
# onnx has no shape rule for the earlier versions of these, whose shapes are the same.
_FIRST_WITH_A_RULE = {"Compress": 11, "GreaterOrEqual": 16, "LessOrEqual": 16, "MeanVarianceNormalization": 29}


class Annotation(NamedTuple):
    type: ir.TypeProtocol | None
    dims: tuple[Dim, ...] | None

    @classmethod
    def of(cls, value: ir.Value | None) -> "Annotation":
        return UNKNOWN if value is None else cls(value.type, dims(value))


UNKNOWN = Annotation(None, None)
_answers: dict[Hashable, tuple[list[Annotation], str | None]] = {}


def ask_onnx(schema: OpSchema, node: ir.Node) -> tuple[list[Annotation], str | None]:
    """The node's output types and shapes, and onnx's error if any. Cached, since networks repeat their layers."""
    present = tuple([value.name != "" for value in node.outputs])
    key = schema, attribute_key(node), tuple([value_key(value, node) for value in node.inputs]), present
    if (answer := _answers.get(key)) is None:
        if len(_answers) > _CACHE_LIMIT:
            _answers.clear()
        answer = _answers[key] = _infer(schema, node)
    return answer


def anonymous_proto(node: ir.Node) -> tuple[onnx.NodeProto, dict[str, onnx.TypeProto]]:
    """The node with its values named by position, and the types of its inputs."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if value is None else f"in{position}" for position, value in enumerate(node.inputs))
    proto.output.extend("" if value.name == "" else f"out{position}" for position, value in enumerate(node.outputs))
    for found in node.attributes.values():
        ir.serde.serialize_attribute_into(proto.attribute.add(), found)
    types = {}
    for name, value in zip(proto.input, node.inputs, strict=True):
        if value is not None:
            types[name] = onnx.TypeProto()
            if value.type is not None:
                ir.serde.serialize_type_into(types[name], value.type)
            if (shape := dims(value)) is not None and isinstance(value.type, ir.TensorType):
                ir.serde.serialize_shape_into(types[name], ir.Shape(shape))
    return proto, types


def _infer(schema: OpSchema, node: ir.Node) -> tuple[list[Annotation], str | None]:
    if schema.deprecated:  # onnx refuses to infer these; whether they are legal is for the target to say
        keeps_shape = node.op_type in ("GroupNormalization", "Scatter") and len(node.outputs) == 1 and node.inputs
        return [Annotation.of(node.inputs[0])] if keeps_shape else _types_only(node), None
    if any(value is not None and type_name(value) is None for value in node.inputs):
        return _types_only(node), None
    if node.op_type in _FIRST_WITH_A_RULE and not schema.has_type_and_shape_inference_function:
        schema = onnx_schema(node.op_type, _FIRST_WITH_A_RULE[node.op_type]) or schema
    proto, types = anonymous_proto(node)
    if node.op_type == "STFT" and len(dims(node.inputs[0]) or ()) == 2:  # PyTorch leaves out a real signal's last axis
        types["in0"].tensor_type.shape.dim.add(dim_value=1)
    for axes in proto.attribute if node.op_type == "Squeeze" else ():
        axes.ints.sort()  # before opset 11, onnx overlooks an axis that is out of order
    data = {
        name: onnx.numpy_helper.from_array(known)
        for name, value in zip(proto.input, node.inputs, strict=True)
        if (known := shaping_contents(value, node)) is not None and known.dtype != object
    }
    if node.op_type == "Pad" and "in3" in data:  # its axes may be int32, but onnx reads them as int64
        data["in3"] = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(data["in3"]).astype("int64"))
    imports = [onnx.helper.make_opsetid(schema.domain, schema.since_version)]
    try:
        answers = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return _types_only(node), str(error)
    annotations = []
    for name, fallback in zip(proto.output, _types_only(node), strict=True):
        try:
            value = ir.serde.deserialize_value_info_proto(onnx.ValueInfoProto(type=answers.get(name)), None)
        except ir.serde.SerdeError:  # onnx-ir has no map types
            value = None
        annotations.append(Annotation.of(value) if value is not None and value.type else fallback)
    return [_without_false_zeros(annotation, node) for annotation in annotations], None


def _without_false_zeros(annotation: Annotation, node: ir.Node) -> Annotation:
    """Make an inferred 0 unknown, since some of onnx's rules, such as Attention's, treat a dynamic size as 0."""
    sizes = {size for value in node.inputs for size in dims(value) or ()}
    is_static = all(isinstance(size, int) for size in sizes)
    if not annotation.dims or is_static or 0 in sizes or node.op_type in _MAY_EMPTY_AN_AXIS:
        return annotation
    return annotation._replace(dims=tuple(size or None for size in annotation.dims))


def _types_only(node: ir.Node) -> list[Annotation]:
    types = contrib.output_types(node) or [None] * len(node.outputs)
    if op_name(node) == "Cast" and isinstance(to := attribute(node, "to"), int) and to in list(ir.DataType):
        types = [ir.DataType(to)] * len(node.outputs)
    return [Annotation(tensor_of(dtype), None) for dtype in types]


def tensor_of(dtype: ir.DataType | None) -> ir.TensorType | None:
    return ir.TensorType(dtype) if dtype else None
