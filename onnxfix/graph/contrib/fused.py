"""Shape rules for ONNX Runtime's floating-point contrib operators."""

import onnx_ir as ir

from onnxfix.graph.arithmetic import broadcast
from onnxfix.graph.contrib.rules import Dims, convolved, for_ops, input_dims, like_input, same_rank
from onnxfix.graph.nodes import attribute
from onnxfix.graph.values import Dim, contents, dims


def _matmul(node: ir.Node) -> list[Dims]:
    def operand(position: int, name: str) -> tuple[Dim, ...] | None:
        shape = dims(node.inputs[position])
        if shape is None or len(shape) < 2:
            return shape
        if attribute(node, f"transBatch{name}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        return (*shape[:-2], shape[-1], shape[-2]) if attribute(node, f"trans{name}") else shape

    a, b = operand(0, "A"), operand(1, "B")
    if a is None or b is None:
        return []
    return [(*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))]


def _conv(node: ir.Node) -> list[Dims]:
    weight = dims(node.inputs[1]) or (None,) * len(input_dims(node, 0))
    x = input_dims(node, 0, len(weight))
    if not node.op_type.startswith("Nhwc"):
        return [(x[0], weight[0], *convolved(node, x[2:], weight[2:]))]
    kernel = weight[1:-1] if node.op_type == "NhwcConv" else weight[2:]
    return [(x[0], *convolved(node, x[1:-1], kernel), weight[0])]


def _grid_sample(node: ir.Node) -> list[Dims]:
    return [(*input_dims(node, 0, 4)[:2], *input_dims(node, 1, 4)[1:3])]


def _gated(node: ir.Node) -> list[Dims]:
    """The output is half as wide as the input, unless a SwiGLU gets its two halves as separate inputs."""
    shape = dims(node.inputs[0])
    if shape is None or (node.op_type == "SwiGLU" and any(node.inputs[1:])):
        return [shape]
    return [(*shape[:-1], _scaled(shape[-1], 1, 2))]


def _skip_layer_norm(node: ir.Node) -> list[Dims]:
    shape = dims(node.inputs[0])
    statistics = None if shape is None else (*shape[:-1], 1)
    return [shape, statistics, statistics, shape]


def _embed_layer_norm(node: ir.Node) -> list[Dims]:
    ids = input_dims(node, 0, 2)
    embedded = (*ids, input_dims(node, 2, 2)[1])
    return [embedded, ids[:1], embedded]


def _group_norm(node: ir.Node) -> list[Dims]:
    return [input_dims(node, 0, 4)] * 2


def _attention(node: ir.Node) -> list[Dims]:
    batch, sequence, _ = input_dims(node, 0, 3)
    sizes, heads = attribute(node, "qkv_hidden_sizes"), attribute(node, "num_heads")
    hidden = sizes[2] if sizes else _scaled(input_dims(node, 1, 2)[1], 1, 3)
    return [(batch, sequence, hidden), (2, batch, heads, None, _scaled(hidden, 1, heads))]


def _multi_head_attention(node: ir.Node) -> list[Dims]:
    heads, (batch, sequence, *query) = attribute(node, "num_heads"), input_dims(node, 0, 3)
    key_size = _scaled(query[0], 1, heads) if len(query) == 1 else query[-1]
    value_size = key_size
    if any(node.inputs[2:3]):
        value = input_dims(node, 2, 3)
        value_size = _scaled(value[2], 1, heads) if len(value) == 3 else value[-1]
    caches = [(batch, heads, None, size) for size in (key_size, value_size)]
    return [(batch, sequence, _scaled(value_size, heads, 1)), *caches, (batch, heads, sequence, None)]


def _group_query_attention(node: ir.Node) -> list[Dims]:
    heads, shared = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    batch, sequence, hidden = input_dims(node, 0, 3)
    size = _scaled(hidden, 1, heads if any(node.inputs[1:2]) else heads + 2 * shared)
    cache = (batch, shared, None, None if attribute(node, "kv_cache_bit_width") == 4 else size)
    return [(batch, sequence, _scaled(size, heads, 1)), cache, cache, (batch, heads, sequence, None)]


def _position_bias(node: ir.Node) -> list[Dims]:
    lengths = [None if (known := contents(value)) is None else known.ravel().tolist()[0] for value in node.inputs[1:3]]
    return [(1, input_dims(node, 0, 2)[1], *lengths)]


def _gated_position_bias(node: ir.Node) -> list[Dims]:
    query = input_dims(node, 0)
    return [(query[0] if len(query) == 3 else None, *input_dims(node, 2, 4)[1:])]


def _stateful(node: ir.Node) -> list[Dims]:
    (output,) = same_rank(node)
    state = (None,) * 4 if node.op_type == "LinearAttention" else output
    return [output, None if attribute(node, "state_window") else state]


def _unblocked(node: ir.Node) -> list[Dims]:
    channels = attribute(node, "channels")
    return [(None, None, None, channels) if attribute(node, "channels_last") else (None, channels, None, None)]


def _rank_changed(node: ir.Node) -> list[Dims]:
    data = dims(node.inputs[0])
    if node.op_type == "ExpandDims":
        return [None if data is None else (None,) * (len(data) + 1)]
    indices = dims(node.inputs[1])
    return [(*indices[:-1], *data[indices[-1] :])] if data and indices and isinstance(indices[-1], int) else []


def _scaled(size: Dim, numerator: int, denominator: int) -> Dim:
    return size * numerator // denominator if isinstance(size, int) and denominator else None


SHAPE_RULES = {
    **for_ops(like_input, "MemcpyToHost MemcpyFromHost LayerNormalization SimplifiedLayerNormalization", domain=""),
    **for_ops(like_input, "Affine ImageScaler ParametricSoftplus Scale ScaledTanh", domain=""),
    **for_ops(same_rank, "Crop DynamicSlice", domain=""),
    **for_ops(like_input, "GatedAdd GatedRMSNorm MRotaryEmbedding ScaledSiLU"),
    **for_ops(_stateful, "LinearAttention CausalConvWithState"),
    **for_ops(like_input, "Gelu FastGelu BiasGelu QuickGelu BiasAdd BiasSoftmax RotaryEmbedding Trilu"),
    **for_ops(same_rank, "Pad ConvTransposeWithDynamicPads"),
    **for_ops(lambda node: [(None,)] * 3, "Range Unique"),
    **for_ops(_rank_changed, "ExpandDims GatherND"),
    **for_ops(_matmul, "FusedMatMul FusedMatMulActivation TransposeMatMul FusedGemm GemmFastGelu"),
    **for_ops(_conv, "FusedConv NhwcConv NhwcFusedConv"),
    **for_ops(_grid_sample, "GridSample"),
    **for_ops(_gated, "BiasSplitGelu SwiGLU"),
    **for_ops(_skip_layer_norm, "SkipLayerNormalization SkipSimplifiedLayerNormalization"),
    **for_ops(_embed_layer_norm, "EmbedLayerNormalization"),
    **for_ops(_group_norm, "GroupNorm SkipGroupNorm"),
    **for_ops(_attention, "Attention"),
    **for_ops(_multi_head_attention, "MultiHeadAttention"),
    **for_ops(_group_query_attention, "GroupQueryAttention"),
    **for_ops(_position_bias, "RelativePositionBias"),
    **for_ops(_gated_position_bias, "GatedRelativePositionBias"),
    **for_ops(same_rank, "ReorderInput Conv Upsample", domain="com.microsoft.nchwc"),
    **for_ops(_unblocked, "ReorderOutput", domain="com.microsoft.nchwc"),
    **for_ops(same_rank, "MaxPool AveragePool GlobalMaxPool GlobalAveragePool", domain="com.microsoft.nchwc"),
}

# An output whose type the schema ties to no input that is present has the type of the first input.
TYPED_LIKE_INPUT = frozenset(
    f"com.microsoft::{name}" for name in "GridSample GroupQueryAttention LinearAttention MultiHeadAttention".split()
)
