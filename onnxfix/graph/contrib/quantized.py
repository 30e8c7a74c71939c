"""Shape rules for ONNX Runtime's quantized contrib operators, and the element types that their schemas leave open."""

from collections.abc import Callable
from functools import reduce

import onnx_ir as ir

from onnxfix.graph.arithmetic import broadcast
from onnxfix.graph.contrib.rules import Dims, ShapeRule, for_ops, like_input
from onnxfix.graph.nodes import attribute
from onnxfix.graph.values import Dim, dims

TypeRule = Callable[[ir.Node], list[ir.DataType | None]]


def _broadcast_of(*positions: int) -> ShapeRule:
    def rule(node: ir.Node) -> list[Dims]:
        shapes = [shape for position in positions if (shape := dims(node.inputs[position])) is not None]
        return [reduce(broadcast, shapes) if len(shapes) == len(positions) else None]

    return rule


def _windowed(node: ir.Node) -> list[Dims]:
    """Convolutions and pools: the batch and the channels, but not the spatial sizes."""
    if (shape := dims(node.inputs[0])) is None:
        return []
    channels_last = node.op_type == "NhwcMaxPool" or attribute(node, "channels_last")
    channels = shape[-1 if channels_last else 1]
    if node.op_type == "QLinearConv":
        channels = (dims(node.inputs[3]) or (None,))[0]
    spatial: list[Dim] = [1 if node.op_type == "QLinearGlobalAveragePool" else None] * (len(shape) - 2)
    return [(shape[0], *spatial, channels) if channels_last else (shape[0], channels, *spatial)]


def _concat(node: ir.Node) -> list[Dims]:
    shapes = [shape for value in node.inputs[2::3] if (shape := dims(value)) is not None]
    if len(shapes) != len(node.inputs[2::3]):
        return []
    result, axis = list(shapes[0]), attribute(node, "axis")
    sizes = [size for shape in shapes if isinstance(size := shape[axis], int)]
    result[axis] = sum(sizes) if len(sizes) == len(shapes) else None
    return [tuple(result)]


def _gemm(node: ir.Node) -> list[Dims]:
    a, b = (dims(node.inputs[position]) or (None, None) for position in (0, 3))
    return [(a[1 if attribute(node, "transA") else 0], b[0 if attribute(node, "transB") else 1])]


def _matmul(node: ir.Node) -> list[Dims]:
    a, b = dims(node.inputs[0]), dims(node.inputs[1])
    if not a or not b:
        return []
    return [(*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))]


def _blocked_matmul(node: ir.Node) -> list[Dims]:
    shape = dims(node.inputs[0])
    return [(*shape[:-1], attribute(node, "N"))] if shape else []


def _blocked_gather(node: ir.Node) -> list[Dims]:
    table, indices = dims(node.inputs[0]), dims(node.inputs[1])
    if not table or indices is None:
        return []
    if node.inputs[0] and node.inputs[0].dtype == ir.DataType.UINT8 and isinstance(table[-1], int):
        table = (*table[:-1], table[-1] * 8 // attribute(node, "bits", 4))
    axis = attribute(node, "gather_axis", 0) % len(table)
    return [(*table[:axis], *indices, *table[axis + 1 :])]


def _lstm(node: ir.Node) -> list[Dims]:
    steps, batch, _ = dims(node.inputs[0]) or (None, None, None)
    state = (2 if attribute(node, "direction") == "bidirectional" else 1, batch, attribute(node, "hidden_size"))
    return [(steps, *state), state, state]


def _attention(node: ir.Node) -> list[Dims]:
    batch, steps, _ = dims(node.inputs[0]) or (None, None, None)
    _, width = dims(node.inputs[1]) or (None, None)
    hidden, heads = width // 3 if isinstance(width, int) else None, attribute(node, "num_heads")
    return [(batch, steps, hidden), (2, batch, heads, None, hidden and hidden // heads)]


def _embedding(node: ir.Node) -> list[Dims]:
    batch, steps = dims(node.inputs[0]) or (None, None)
    return [(batch, steps, (dims(node.inputs[2]) or (None,))[-1]), (batch,)]


def _type_of_input(position: int, otherwise: ir.DataType) -> TypeRule:
    def rule(node: ir.Node) -> list[ir.DataType | None]:
        value = node.inputs[position] if position < len(node.inputs) else None
        return [otherwise if value is None else value.dtype]

    return rule


SHAPE_RULES = {
    **for_ops(like_input, "QuantizeLinear DequantizeLinear QLinearSigmoid QLinearLeakyRelu QLinearSoftmax"),
    **for_ops(_broadcast_of(0, 3), "QLinearAdd QLinearMul"),
    **for_ops(_broadcast_of(0, 1, 4), "QLinearWhere"),
    **for_ops(_windowed, "QLinearConv QLinearAveragePool QLinearGlobalAveragePool NhwcMaxPool"),
    **for_ops(_concat, "QLinearConcat"),
    **for_ops(_gemm, "QGemm"),
    **for_ops(_matmul, "DynamicQuantizeMatMul MatMulIntegerToFloat"),
    **for_ops(_blocked_matmul, "MatMulNBits MatMulBnb4"),
    **for_ops(_blocked_gather, "GatherBlockQuantized"),
    **for_ops(_lstm, "DynamicQuantizeLSTM"),
    **for_ops(_attention, "QAttention"),
    **for_ops(_embedding, "QEmbedLayerNormalization"),
}
TYPE_RULES: dict[str, TypeRule] = {
    "com.microsoft::QGemm": _type_of_input(8, ir.DataType.FLOAT),
    "com.microsoft::QuantizeLinear": _type_of_input(2, ir.DataType.UINT8),
    "com.microsoft::GridSample": _type_of_input(0, ir.DataType.FLOAT),
}
