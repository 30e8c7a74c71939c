"""Checks that a node is well formed. Shape rules, opset steps, passes and quirks may assume that it passes these."""

from functools import cache
from typing import Any

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph.nodes import attribute, op_name
from onnxfix.graph.values import constant, dim, rank, type_name
from onnxfix.graph.vendor_schemas import any_schema
from onnxfix.signatures import Schema, Signature

_TYPE_NAMES = {kind: kind.name for kind in ir.AttributeType}
_DATA_TYPES = frozenset(ir.DataType)
_COUNTS = frozenset(
    """K N bits blocksize dilations group groups hidden_size kernel_shape kv_num_heads num_groups num_heads q_num_heads
    size strides""".split()
)
_ELEMENT_TYPES = frozenset("dtype output_datatype output_dtype precision softmax_precision stash_type to".split())
_PER_SPATIAL_AXIS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 1, "pads": 2}
_ALWAYS_IN_BLOCKS = ("MatMulBnb4", "MatMulNBits")
_CHECKED = _COUNTS | _ELEMENT_TYPES | {*_PER_SPATIAL_AXIS, "block_size", "num_outputs"}
_COUNT_AFTER_LAST_AXIS = ("Flatten", "OneHot")
_MAY_IGNORE_AXIS = ("QuantizeLinear", "DequantizeLinear")

# The rank of each leading input, in any domain: `3+` is at least 3, `3|5` is either, `=` is the first input's.
_RANKS = {
    op_type: ranks.split()
    for op_types, ranks in {
        "Conv ConvInteger ConvTranspose FusedConv NhwcConv NhwcFusedConv": "3+ =",
        "AveragePool LpPool MaxPool NhwcMaxPool QLinearAveragePool QLinearGlobalAveragePool": "3+",
        "QLinearConv": "3+ 0+ 0+ =",
        "DeformConv": "3+ = = 1 =",
        "GridSample": "3+ =",
        "RoiAlign": "4 2 1",
        "MaxRoiPool": "4 2",
        "ScatterElements": "1+ = =",
        "GatherElements TensorScatter": "1+ =",
        "CumProd CumSum BiasSplitGelu SwiGLU MatMulBnb4 MatMulNBits GatherBlockQuantized": "1+",
        "GatherND ScatterND DynamicQuantizeMatMul MatMulIntegerToFloat": "1+ 1+",
        "FusedGemm": "2 2",
        "QGemm": "2 0+ 0+ 2",
        "DynamicQuantizeLSTM": "3 3 3",
        "Attention": "3|4 3|4 3|4 0+ 4 4",
        "GroupQueryAttention": "3",
        "MultiHeadAttention": "3|5 3|4|5 3|4",
        "com.microsoft::Attention QAttention": "3 2",
        "EmbedLayerNormalization QEmbedLayerNormalization": "2 2 2 2",
        "RotaryEmbedding": "3|4 2|3 2|3",
        "com.microsoft::RotaryEmbedding": "3|4 0+ 2 2",
        "GroupNorm SkipGroupNorm": "4",
        "GatedRelativePositionBias": "2|3 1 4",
        "RelativePositionBias": "2",
    }.items()
    for op_type in op_types.split()
}


def signature_of(node: ir.Node, opset: int) -> Signature:
    inputs = tuple(["" if value is None else type_name(value) for value in node.inputs])
    outputs = tuple(["" if value.name == "" else type_name(value) for value in node.outputs])
    return Signature(op_name(node), (node.version or 1) if node.domain else opset, inputs, outputs, _attributes(node))


def malformation(node: ir.Node) -> str | None:
    """How a node breaks its schema, other than by its types: it lacks an input, say."""
    inputs = tuple(["" if value is None else None for value in node.inputs])
    outputs = tuple(["" if value.name == "" else None for value in node.outputs])
    return _malformation_of(op_name(node), node.version or 1, inputs, outputs, _attributes(node))


def _attributes(node: ir.Node) -> tuple[tuple[str, str], ...]:
    given = node.attributes.data
    return tuple([(name, _TYPE_NAMES[found.type]) for name, found in given.items()]) if given else ()


def damage(node: ir.Node) -> str | None:
    """Why a node is invalid for any element types and on any runtime, or None."""
    return malformation(node) or bad_attribute(node) or bad_rank(node)


def bad_attribute(node: ir.Node) -> str | None:
    """Describe an attribute that is invalid for any input. The node must already fit its schema."""
    if _CHECKED.isdisjoint(node.attributes.data) or not _schema_of(node):
        return None
    for name, found in node.attributes.items():
        numbers = {ir.AttributeType.INT: (found.value,), ir.AttributeType.INTS: found.value}.get(found.type) or ()
        least = 0 if node.op_type.endswith("RotaryEmbedding") else 1  # there, 0 heads means to infer them
        is_count = name in _COUNTS or (name == "block_size" and node.op_type in _ALWAYS_IN_BLOCKS)
        if is_count and min(numbers, default=least) < least:
            return f"has {min(numbers)} as its {name}"
        if name == "num_outputs" and node.op_type == "Split" and found.value != len(node.outputs):
            return f"has {found.value} as its num_outputs, not {len(node.outputs)}"
        if name in _ELEMENT_TYPES and numbers and (numbers[0] not in _DATA_TYPES or (name, *numbers) == ("to", 0)):
            return f"has the unknown element type {numbers[0]}"
    return "has window attributes of different lengths" if len(_spatial_counts(node)) > 1 else None


def bad_rank(node: ir.Node) -> str | None:
    """Describe an input whose rank the operator or its attributes rule out. The node must already fit its schema."""
    if not _has_rank_rules(op_name(node), node.version or 1) or not (schema := _schema_of(node)):
        return None
    demanded, first = _RANKS.get(op_name(node)) or _RANKS.get(node.op_type) or [], _rank(node, 0)
    for position, wanted in enumerate(demanded):
        if (given := _rank(node, position)) is not None and not _allows(wanted, given, first):
            return f"has an input {schema.inputs[position].name} of rank {given}"
    if first is not None and demanded and demanded[0] == "3+" and _spatial_counts(node) - {first - 2}:
        return f"has window attributes that do not fit an input of rank {first}"
    if node.op_type == "ScatterND" and isinstance(depth := dim(node.inputs[1], -1), int) and depth > (first or depth):
        return f"has indices into {depth} axes of an input of rank {first}"
    return _bad_axis(node, schema)


@cache
def _has_rank_rules(op: str, opset: int) -> bool:
    schema = _nearest_schema(op, opset)
    names = {*schema.attributes, *(formal.name for formal in schema.inputs)} if schema else set()
    return op in _RANKS or op.rpartition("::")[2] in _RANKS or not names.isdisjoint(["axis", "axes"])


def _bad_axis(node: ir.Node, schema: Schema) -> str | None:
    given = [
        constant(value) for formal, value in zip(schema.inputs, node.inputs, strict=False) if formal.name == "axis"
    ]
    axes = [axis for known in given if known is not None for axis in known.flat]
    if "axis" in schema.attributes and node.op_type not in _MAY_IGNORE_AXIS:
        axes.append(attribute(node, "axis", schemas.default(op_name(node), node.version or 1, "axis")))
    if node.op_type in ("CenterCropPad", "Resize"):
        axes += attribute(node, "axes", [])
    for position in range(2, len(node.inputs), 3) if node.op_type == "QLinearConcat" else [0]:
        if (count := _rank(node, position)) is not None:
            room = count + (node.op_type in _COUNT_AFTER_LAST_AXIS)
            if beyond := [axis for axis in axes if axis is not None and not -room <= axis < room]:
                return f"has no axis {beyond[0]} in an input of rank {count}"
    return None


def _allows(wanted: str, given: int, first: int | None) -> bool:
    if wanted == "=":
        return first in (None, given)
    return given >= int(wanted[0]) if wanted.endswith("+") else str(given) in wanted.split("|")


def _rank(node: ir.Node, position: int) -> int | None:
    value = node.inputs[position] if position < len(node.inputs) else None
    return rank(value) if value is not None and isinstance(value.type, ir.TensorType) else None


def _spatial_counts(node: ir.Node) -> set[float]:
    return {len(listed) / each for name, each in _PER_SPATIAL_AXIS.items() if (listed := attribute(node, name))}


def _schema_of(node: ir.Node) -> Schema | None:
    return _nearest_schema(op_name(node), node.version or 1)


@cache
def _nearest_schema(op: str, opset: int) -> Schema | None:
    """The operator's schema at this opset or, if it has none there, at the nearest opset that has one."""
    nearest = sorted(schemas.versions(op), key=lambda version: (version > opset, abs(version - opset)))
    own = [opset, max(opset, 1)]
    found = (any_schema(op, version) for version in (*own, *nearest))
    return next(filter(None, found), None)


@cache
def _malformation_of(*fields: Any) -> str | None:
    signature = Signature(*fields)
    schema = _nearest_schema(signature.op, signature.opset)
    return schema.violation(signature) if schema else None
