"""Passes for the com.microsoft QLinear operators, QGemm and NhwcMaxPool.

ONNX Runtime makes most of them by fusing DequantizeLinear, a float operator and QuantizeLinear.
"""

from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph import Builder, attribute, attributes, inputs, need_dtype, need_rank, options, rank
from onnxfix.passes.quantized.scaling import FLOAT, dequantize, quantize
from onnxfix.rewrite import Unsupported, rewrites


def _contrib(op_types: str) -> list[str]:
    return [f"com.microsoft::{op_type}" for op_type in op_types.split()]


@rewrites(*_contrib("QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearWhere QLinearConcat"), opset=13)
def unfuse_quantized_elementwise(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as the float operator between DequantizeLinear and QuantizeLinear, which ONNX Runtime fuses again.

    Only the CPU provider has the QLinear operators, so a CUDA session falls back to it for each of them. Other runtimes
    do not know them.
    """
    name = node.op_type.removeprefix("QLinear")
    condition = []
    if name == "Concat":
        y_scale, y_zero, *triples = inputs(node, len(node.inputs))
    elif name == "Where":
        condition = inputs(node, 9)[:1]
        *triples, y_scale, y_zero = inputs(node, 9)[1:]
    else:
        *triples, y_scale, y_zero = inputs(node, 8 if name in ("Add", "Mul") else 5)
    if not triples or len(triples) % 3:
        raise Unsupported("not every input has a scale and a zero point")
    operands = [dequantize(op, *triples[start : start + 3]) for start in range(0, len(triples), 3)]
    y = op.emit(name, [*condition, *operands], attributes(node))[0]
    return quantize(op, y, y_scale, y_zero or op.const(0, need_dtype(triples[0])))


@rewrites(*_contrib("QLinearAveragePool QLinearGlobalAveragePool QLinearReduceMean QLinearSoftmax"), opset=13)
def unfuse_quantized_reduction(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as the float operator between DequantizeLinear and QuantizeLinear, with the channels first.

    No provider but the CPU has these operators, so a CUDA session falls back to it. Other runtimes do not know them.
    """
    x, x_scale, x_zero, y_scale, y_zero = inputs(node, 5)

    def compute(codes: ir.Value) -> ir.Value:
        y = _reduced(op, node, dequantize(op, codes, x_scale, x_zero))
        return quantize(op, y, y_scale, y_zero or op.const(0, need_dtype(x)))

    if not attribute(node, "channels_last"):
        return compute(x)
    kernel = attribute(node, "kernel_shape")
    return _with_channels_first(op, x, compute, len(kernel) + 2 if kernel else need_rank(x))


def _reduced(op: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    if node.op_type == "QLinearSoftmax":
        given = options(node, axis=-1, opset=13)
        if given.opset >= 13:
            return op.Softmax(x, axis=given.axis)
        return op.emit("Softmax", [x], {"axis": given.axis}, version=11)[0]
    if attribute(node, "ceil_mode") and attribute(node, "count_include_pad"):
        raise Unsupported("it counts what overhangs the padding, which AveragePool does only in some releases")
    return op.emit(node.op_type.removeprefix("QLinear"), [x], attributes(node, "channels_last"))[0]


@rewrites("com.microsoft::QLinearConv", "com.microsoft::NhwcMaxPool", opset=13)
def quantized_channels_first(op: Builder, node: ir.Node) -> ir.Value:
    """Use ONNX's own QLinearConv or MaxPool, between Transposes where the channels come last.

    A CPU session moves quantized convolutions to channels-last, and a model that it saves keeps them so. No other
    provider has those kernels.
    """
    x, *parameters = inputs(node, 9)
    name = node.op_type.removeprefix("Nhwc")

    def compute(codes: ir.Value) -> ir.Value:
        return op.emit(name, [codes, *parameters], attributes(node, "channels_last"))[0]

    if name == "MaxPool":
        return _with_channels_first(op, x, compute, len(attribute(node, "kernel_shape")) + 2)
    if not attribute(node, "channels_last"):
        return compute(x)
    return _with_channels_first(op, x, compute, rank(x) or need_rank(parameters[2], "weight"))


def _with_channels_first(op: Builder, x: ir.Value, compute: Callable[[ir.Value], ir.Value], axes: int) -> ir.Value:
    y = compute(op.Transpose(x, perm=[0, axes - 1, *range(1, axes - 1)]))
    return op.Transpose(y, perm=[0, *range(2, axes), 1])


@rewrites("com.microsoft::QGemm", opset=13)
def unfuse_quantized_gemm(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as MatMulInteger, then the bias and the scales.

    MatMulInteger keeps the sums exact, whereas a float Gemm would round them.
    """
    a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale, y_zero = inputs(node, 9)
    given = options(node, alpha=1.0, transA=0, transB=0)
    if (y_scale is None) != (y_zero is None):
        raise Unsupported("its output has only one of a scale and a zero point")
    a, b = (op.Transpose(x, perm=[1, 0]) if flip else x for x, flip in ((a, given.transA), (b, given.transB)))
    sums = op.MatMulInteger(a, b, a_zero, b_zero)
    sums = op.Cast(sums if bias is None else op.Add(sums, bias), to=FLOAT)
    scale = op.Mul(a_scale if given.alpha == 1 else op.Mul(a_scale, given.alpha), b_scale)
    if y_scale is None:
        return op.Mul(sums, scale)
    return quantize(op, op.Mul(sums, op.Div(scale, y_scale)), op.const(1, FLOAT), y_zero)
