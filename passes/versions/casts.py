"""Opset steps for casts, quantization, constants and optional values."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dims, inputs, need_dtype, stored_tensor
from onnxfix.passes.versions.shared_steps import without
from onnxfix.rewrite import Step, Unsupported

# The float8 types whose saturating cast gave NaN for an infinity before opset 24.
_LARGEST = {ir.DataType.FLOAT8E4M3FNUZ: 240.0, ir.DataType.FLOAT8E5M2FNUZ: 57344.0}


def _without_saturate(op: Builder, node: ir.Node) -> Outputs | None:
    """`saturate` affects only float8, which the older version does not accept."""
    return without(op, node, "saturate")


def _saturation_of_infinity(node: ir.Node) -> float | None:
    """The value that infinity saturates to from opset 24 on, if this cast gave NaN for it before. Otherwise None."""
    dtype = ir.DataType(attribute(node, "to")) if node.op_type == "Cast" else need_dtype(node.inputs[1], "model type")
    saturates = dtype in _LARGEST and attribute(node, "saturate", 1) and need_dtype(node.inputs[0]).is_floating_point()
    return _LARGEST[dtype] if saturates else None


def _clip_infinity(op: Builder, node: ir.Node) -> Outputs | None:
    if (largest := _saturation_of_infinity(node)) is None:
        return without(op, node, "round_mode")  # round_mode affects only float8e8m0
    x, *rest = inputs(node, len(node.inputs))
    wide = x if x.dtype == ir.DataType.DOUBLE else op.cast(x, ir.DataType.FLOAT)
    return op.like(node, [op.Clip(wide, -largest, largest), *rest], round_mode=None)


def _refuse_saturated_infinity(op: Builder, node: ir.Node) -> None:
    if _saturation_of_infinity(node):
        raise Unsupported("from opset 24 on, a cast of infinity to this float8 type no longer gives NaN")


def _per_tensor(op: Builder, node: ir.Node) -> Outputs | None:
    x, scale, zero_point = inputs(node, 3)
    if dims(scale) not in ((), (1,)):
        raise Unsupported(f"{node.op_type} has only one scale for the whole tensor before opset 13")
    scalars = [value if value is None or dims(value) == () else op.Squeeze(value) for value in (scale, zero_point)]
    return op.like(node, [x, *scalars], axis=None)


def _type_by_zero_point(op: Builder, node: ir.Node) -> Outputs | None:
    x, scale, zero_point = inputs(node, 3)
    dtype = ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8)
    if zero_point is not None or dtype == ir.DataType.UINT8:
        return without(op, node, "output_dtype")
    shape = dims(scale)
    if shape is not None and all(isinstance(size, int) for size in shape):
        zero_point = op.const(np.zeros([int(size or 0) for size in shape]), dtype)
    else:
        zero_point = op.Expand(op.const(0, dtype), op.Shape(scale))
    return op.like(node, [x, scale, zero_point], output_dtype=None)


def _quantize_in_one_type(op: Builder, node: ir.Node) -> Outputs | None:
    x, scale, zero_point = inputs(node, 3)
    precision = ir.DataType(attribute(node, "precision") or need_dtype(scale, "scale"))
    if x.dtype == scale.dtype == precision:
        return without(op, node, "precision")
    return op.like(node, [op.cast(x, precision), op.cast(scale, precision), zero_point], precision=None)


def _type_by_scale(op: Builder, node: ir.Node) -> Outputs | None:
    x, scale, zero_point = inputs(node, 3)
    if not (dtype := attribute(node, "output_dtype")):
        return None
    if need_dtype(scale, "scale") != dtype:  # float16 would lose a small scale
        scale = op.cast(scale, ir.DataType.FLOAT)
    return op.cast(op.like(node, [x, scale, zero_point], output_dtype=None)[0], ir.DataType(dtype))


def _constant_as_tensor(op: Builder, node: ir.Node) -> Outputs | None:
    if node.attributes.keys() & {"value", "sparse_value"}:
        return None
    tensor = stored_tensor(node.outputs[0])
    if tensor is None:
        (found,) = node.attributes.values()
        tensor = ir.StringTensor(np.char.encode(np.array(found.value, str)))
    return op.Constant(value=tensor)


def _optional_of_plain_value(op: Builder, node: ir.Node) -> Outputs | None:
    (value,) = inputs(node, 1)
    if value is not None and not isinstance(value.type, ir.TensorType | ir.SequenceType):
        return None
    return op.const(value is not None) if node.op_type == "OptionalHasElement" else node.inputs


STEPS = [
    Step("Constant", 12, down=_constant_as_tensor),
    Step("DequantizeLinear QuantizeLinear", 13, down=_per_tensor),
    Step("OptionalGetElement OptionalHasElement", 18, down=_optional_of_plain_value),
    Step("Cast CastLike QuantizeLinear", 19, down=_without_saturate),
    Step("QuantizeLinear", 21, down=_type_by_zero_point),
    Step("DequantizeLinear", 23, down=_type_by_scale),
    Step("QuantizeLinear", 23, down=_quantize_in_one_type),
    Step("Cast CastLike", 24, down=_clip_infinity, up=_refuse_saturated_infinity),
]
