"""Passes for QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear, and for the bias of a quantized layer."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Outputs,
    attribute,
    dims,
    inputs,
    may_be_empty,
    need_dtype,
    need_rank,
    op_name,
    options,
)
from onnxfix.graph.terms import Term, count_to
from onnxfix.legality.conditions.operands import is_one_number
from onnxfix.legality.conditions.quantized_bias import bias_to_quantize, is_between_quantizers
from onnxfix.passes.quantized.scaling import (
    FLOAT,
    LEAVES_INTEGER_KERNELS,
    along,
    as_float,
    in_whole_bytes,
    is_zero,
    reshaped,
)
from onnxfix.rewrite import Unsupported, rewrites

_INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger", "com.microsoft::MatMulIntegerToFloat", "com.microsoft::QAttention")

# Takes a tensor, its scale and its zero point, all float32 and shaped to broadcast.
Formula = Callable[[ir.Value, ir.Value, ir.Value | None], ir.Value]


@rewrites("com.microsoft::QuantizeLinear", "com.microsoft::DequantizeLinear", opset=21)
def standard_quantizer(op: Builder, node: ir.Node) -> ir.Value:
    """Use ONNX's operator of the same name, which has since gained the 16-bit and 4-bit types.

    Quantization tools wrote ONNX Runtime's own operators for those types. It fires where the target has no kernel for
    them, or reads only standard ONNX.
    """
    return op.emit(node.op_type, node.inputs, vars(options(node, axis=None)))[0]


@rewrites("DequantizeLinear", opset=23)
def dequantize_by_arithmetic(op: Builder, node: ir.Node) -> ir.Value:
    """Write DequantizeLinear as `(x - zero_point) * scale`.

    This handles int32, int16 and blocked tensors. A 4-bit or 2-bit weight is stored in 8 bits. The bias of a quantized
    Conv or Gemm needs `--allow-lossy`: once it is a float, the CPU no longer runs the layer in integers.
    """
    x, scale, zero_point = inputs(node, 3)
    if any(_loses_integer_kernel(reader, node.outputs[0], x) for reader in node.outputs[0].consumers()):
        op.lossy(LEAVES_INTEGER_KERNELS)
    y = dequantized(op, x, scale, zero_point, attribute(node, "axis", 1), attribute(node, "block_size", 0))
    return op.cast(y, ir.DataType(attribute(node, "output_dtype") or need_dtype(scale, "scale")))


def _loses_integer_kernel(reader: ir.Node, value: ir.Value, codes: ir.Value) -> bool:
    """Whether `reader` is a quantized layer that has `value` as a weight or bias of more than 8 bits.

    The rewrite makes that operand a float constant, which ONNX Runtime then quantizes in its own way.
    """
    is_layer = op_name(reader) in ("Conv", "ConvTranspose", "Gemm") and value in reader.inputs[1:]
    return is_layer and need_dtype(codes).bitwidth > 8 and is_between_quantizers(reader)


def dequantized(
    op: Builder, x: ir.Value, scale: ir.Value, zero_point: ir.Value | None, axis: int, block_size: int
) -> ir.Value:
    """The result of DequantizeLinear in float32, computed with plain arithmetic."""

    def formula(codes: ir.Value, step: ir.Value, zero: ir.Value | None) -> ir.Value:
        return op.Mul(codes if zero is None else op.Sub(codes, zero), step)

    return _apply_with_parameters(op, formula, as_float(op, x), scale, zero_point, axis, block_size)


@rewrites("QuantizeLinear", opset=23)
def quantize_by_arithmetic(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Quantize in float32, or write QuantizeLinear as `clip(round(x / scale) + zero_point)` and a Cast.

    It fires where the target lacks the type or the blocks, and where its kernel is wrong, as when the CPU truncates
    float16 instead of rounding it.
    """
    x, scale, zero_point = inputs(node, 3)
    if _precision(x, scale, attribute(node, "precision", 0)) == FLOAT and (x.dtype, scale.dtype) != (FLOAT, FLOAT):
        yield op.like(node, [op.cast(x, FLOAT), op.cast(scale, FLOAT), zero_point], precision=None)[0]
    yield quantized(op, node)


def quantized(op: Builder, node: ir.Node) -> ir.Value:
    """The result of a QuantizeLinear node, computed with plain arithmetic."""
    x, scale, zero_point = inputs(node, 3)
    given = options(node, axis=1, block_size=0, output_dtype=0, precision=0, saturate=1)
    dtype = need_dtype(node.outputs[0], "output")
    precision = _precision(x, scale, given.precision)

    def rounded(value: ir.Value) -> ir.Value:
        return op.cast(op.cast(value, precision), FLOAT)

    def formula(wide: ir.Value, step: ir.Value, zero: ir.Value | None) -> ir.Value:
        steps = rounded(op.Div(rounded(wide), rounded(step)))
        steps = op.Round(steps) if dtype.is_integer() else steps
        return steps if zero is None else op.Add(steps, zero)

    y = _apply_with_parameters(op, formula, op.cast(x, FLOAT), scale, zero_point, given.axis, given.block_size)
    if dtype.is_integer():
        op.caveat("a NaN can become another integer than before")
        return op.Cast(op.Clip(y, dtype.min, dtype.max), to=dtype)
    return op.Cast(y, to=dtype, saturate=given.saturate)


def _precision(x: ir.Value, scale: ir.Value, asked: int) -> ir.DataType:
    """The type in which `x / scale` is computed. ONNX Runtime uses float32 if the two have the same type."""
    if not asked and need_dtype(x) == need_dtype(scale, "scale") != ir.DataType.INT32:
        return FLOAT
    precision = ir.DataType(asked) if asked else need_dtype(scale, "scale")
    if precision not in (FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        raise Unsupported(f"it divides in {precision.name.lower()}")
    return precision


def _apply_with_parameters(
    op: Builder, formula: Formula, x: ir.Value, scale: ir.Value, zero_point: ir.Value | None, axis: int, block_size: int
) -> ir.Value:
    """Apply `formula` to `x`, after shaping the per-tensor, per-channel or per-block parameters to broadcast."""
    step = op.cast(scale, FLOAT)
    zero = None if zero_point is None or is_zero(zero_point) else op.cast(in_whole_bytes(op, zero_point), FLOAT)
    if not block_size or is_one_number(scale):
        return formula(x, along(op, step, axis, x), zero and along(op, zero, axis, x))
    axis %= need_rank(x)
    size, *following = (dims(x) or ())[axis:]
    if isinstance(size, int) and size % block_size == 0 and all(isinstance(n, int) and n for n in (size, *following)):
        kept = [0] * axis
        blocks = op.Reshape(x, np.array([*kept, size // block_size, block_size, *following], np.int64))
        y = formula(blocks, op.Unsqueeze(step, [axis + 1]), zero and op.Unsqueeze(zero, [axis + 1]))
        return op.Reshape(y, np.array([*kept, size, *following], np.int64))
    block = count_to(op, Term(op, x).size(axis)) // block_size
    return formula(x, op.Gather(step, block, axis=axis), zero and op.Gather(zero, block, axis=axis))


@rewrites("DynamicQuantizeLinear", opset=13)
def decompose_dynamic_quantize(op: Builder, node: ir.Node) -> Outputs:
    """Find the range with ReduceMin and ReduceMax, then use QuantizeLinear.

    In front of an integer product this needs `--allow-lossy`, since the CPU can no longer fuse the two.
    """
    (x,) = inputs(node, 1)
    if any(op_name(reader) in _INTEGER_PRODUCTS for reader in node.outputs[0].consumers()):
        op.lossy(LEAVES_INTEGER_KERNELS)
    op.caveat("a NaN in its input can give another scale than before")
    if may_be_empty(x):
        # The range includes 0, and so is never empty. OpenVINO 2024 fails on this Concat if it has one axis.
        with_zero = op.Concat(op.Reshape(x, [1, -1]), np.zeros((1, 1), np.float32), axis=1)
        lowest, highest = op.ReduceMin(with_zero, keepdims=0), op.ReduceMax(with_zero, keepdims=0)
    else:
        lowest, highest = op.Min(op.ReduceMin(x, keepdims=0), 0.0), op.Max(op.ReduceMax(x, keepdims=0), 0.0)
    span = op.Sub(highest, lowest)
    scale = op.Where(op.Greater(span, 0.0), op.Div(span, 255.0), 1.0)
    zero_point = op.QuantizeLinear(op.Neg(lowest), scale)
    return op.QuantizeLinear(x, scale, zero_point), scale, zero_point


@rewrites("Conv", "ConvTranspose", "Gemm", "Add", opset=14)
def detach_quantized_bias(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Add the bias of a quantized layer in a form that ONNX Runtime does not quantize.

    From 1.21, ONNX Runtime quantizes the 1-D float bias of a layer between DequantizeLinear and QuantizeLinear to int32
    when it loads the model, and CUDA cannot dequantize int32. A separate Add or a 2-D bias is left alone.
    """
    if (bias := bias_to_quantize(node)) is None:
        return
    op.lossy(LEAVES_INTEGER_KERNELS)
    if node.op_type in ("Gemm", "Add"):
        row = reshaped(op, bias, [1, -1])
        yield op.like(node, [row if value is bias else value for value in node.inputs])[0]
    else:
        x, weight, _ = inputs(node, 3)
        yield op.Add(op.like(node, [x, weight])[0], along(op, bias, 1, weight))
