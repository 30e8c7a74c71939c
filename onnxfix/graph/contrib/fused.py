"""Shapes of the floating-point operators."""

from onnxfix.graph.contrib.rules import for_ops, like_input, same_rank

SHAPE_RULES = {
    **for_ops(like_input, "MemcpyToHost MemcpyFromHost LayerNormalization SimplifiedLayerNormalization", domain=""),
    **for_ops(like_input, "Gelu FastGelu BiasGelu QuickGelu SkipLayerNormalization"),
    **for_ops(same_rank, "FusedConv GridSample"),
    **for_ops(same_rank, "ReorderInput ReorderOutput Conv Upsample", domain="com.microsoft.nchwc"),
    **for_ops(same_rank, "MaxPool AveragePool GlobalMaxPool GlobalAveragePool", domain="com.microsoft.nchwc"),
}
