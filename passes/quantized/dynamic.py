"""Passes for ONNX Runtime's fused operators in dynamically quantized models.

Such a model stores integer weights, and quantizes its activations at run time.
"""

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, attributes, inputs, need_dtype, need_rank
from onnxfix.passes.quantized.scaling import FLOAT, LEAVES_INTEGER_KERNELS, centred
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("com.microsoft::DynamicQuantizeMatMul", "com.microsoft::MatMulIntegerToFloat", opset=13)
def unfuse_integer_matmul(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as the MatMulInteger, Cast and Mul that ONNX Runtime fused, and fuses again.

    Only the CPU provider has these fusions. Their parts are standard operators, which other runtimes read and which can
    be rewritten further for CUDA.
    """
    if node.op_type == "DynamicQuantizeMatMul":
        x, b, b_scale, b_zero, bias = inputs(node, 5)
        a, a_scale, a_zero = op.emit("DynamicQuantizeLinear", [x], outputs=3)
    else:
        a, b, a_scale, b_scale, a_zero, b_zero, bias = inputs(node, 7)
    # Sums of integer products overflow float16.
    scale = op.Mul(op.cast(a_scale, FLOAT), op.cast(b_scale, FLOAT))
    y = op.Mul(op.Cast(op.MatMulInteger(a, b, a_zero, b_zero), to=FLOAT), scale)
    y = op.cast(y, need_dtype(b_scale, "scale"))
    return y if bias is None else op.Add(y, bias)


@rewrites("com.microsoft::DynamicQuantizeLSTM", opset=14)
def dequantize_lstm(op: Builder, node: ir.Node) -> Outputs:
    """Use a float LSTM. The file keeps its 8-bit weights; ONNX Runtime expands them when it loads the model.

    Only the CPU provider has the quantized LSTM. The float one does not round its input and hidden state, so this needs
    `--allow-lossy`.
    """
    x, w, r, *others, w_scale, w_zero, r_scale, r_zero = inputs(node, 12)
    op.lossy("it no longer quantizes the LSTM's input and hidden state")

    def for_each_gate(parameter: ir.Value) -> ir.Value:
        return op.Unsqueeze(parameter, [1, 2] if need_rank(parameter, "scale") == 1 else [1])

    def weights(codes: ir.Value, scale: ir.Value, zero_point: ir.Value) -> ir.Value:
        return op.Transpose(op.Mul(centred(op, codes, for_each_gate(zero_point)), for_each_gate(scale)), perm=[0, 2, 1])

    operands = [x, weights(w, w_scale, w_zero), weights(r, r_scale, r_zero), *others]
    return op.emit("LSTM", operands, attributes(node), outputs=len(node.outputs))


@rewrites("com.microsoft::QAttention", opset=13)
def dequantize_attention(op: Builder, node: ir.Node) -> Outputs:
    """Use the float Attention on the dequantized input and weights.

    It fires where the target has no QAttention for these types. Float and integer kernels round differently, so
    this needs `--allow-lossy`.
    """
    x, weight, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = inputs(node, 9)
    if attribute(node, "do_rotary") or attribute(node, "past_present_share_buffer"):
        raise Unsupported("its kernels ignore do_rotary and past_present_share_buffer, which Attention does not")
    op.lossy(LEAVES_INTEGER_KERNELS)
    x, weight = (
        op.cast(op.Mul(centred(op, codes, zero_point), op.cast(scale, FLOAT)), need_dtype(bias, "bias"))
        for codes, scale, zero_point in ((x, x_scale, x_zero), (weight, weight_scale, weight_zero))
    )
    operands = [x, weight, bias, mask, past]
    return op.emit("com.microsoft::Attention", operands, attributes(node), outputs=len(node.outputs))


@rewrites("com.microsoft::QEmbedLayerNormalization", opset=13)
def dequantize_embeddings(op: Builder, node: ir.Node) -> Outputs:
    """Use the float EmbedLayerNormalization. The file keeps its 8-bit tables; ONNX Runtime expands them at load.

    Only the CPU provider has the quantized operator, while CUDA has the float one, which can also be undone further.
    """
    ids, segment_ids, *rest = inputs(node, 18)
    codes, mask, scales, zero_points = rest[:5], rest[5], rest[6:11], rest[11:]
    tables = [
        table and op.Mul(centred(op, table, zero_point), scale)
        for table, scale, zero_point in zip(codes, scales, zero_points, strict=True)
    ]
    operands = [ids, segment_ids, *tables, mask]
    return op.emit("com.microsoft::EmbedLayerNormalization", operands, attributes(node), outputs=2)
