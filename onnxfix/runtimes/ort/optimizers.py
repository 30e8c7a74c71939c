"""Finds the session option that avoids an optimizer bug, for a model that works only with optimizations off."""

from collections.abc import Callable

# The optimizers that have broken valid models. ONNX Runtime ignores a name that it does not know.
_SUSPECTS = (
    "AttentionFusion BiasGeluFusion BiasSoftmaxFusion CastElimination CommonSubexpressionElimination ConstantFolding "
    "ConstantSharing ConvActivationFusion ConvAddActivationFusion ConvAddFusion ConvBNFusion ConvMulFusion "
    "DivMulFusion DoubleQDQPairsRemover EliminateSlice EmbedLayerNormFusion ExpandElimination FastGeluFusion "
    "FuseReluClip GatherSliceToSplitFusion GatherToSliceFusion GatherToSplitFusion GeluFusion GeluFusionL1 "
    "GeluFusionL2 GemmActivationFusion GemmSumFusion GemmTransposeFusion LayerNormFusion LayerNormFusionL1 "
    "LayerNormFusionL2 MatMulAddFusion MatMulScaleFusion MatMul_BatchNormalization_Fusion MatmulTransposeFusion "
    "NchwcTransformer NhwcTransformer NoopElimination NotWhereFusion Pad_Fusion QDQPropagationTransformer "
    "QDQSelectorActionTransformer QuickGeluFusion ReshapeFusion SimplifiedLayerNormFusion SkipLayerNormFusion "
    "TransposeOptimizer "
).split()
_LEVELS = {"extended": "ORT_ENABLE_EXTENDED", "basic": "ORT_ENABLE_BASIC"}


def way_around(works: Callable[[str, list[str]], bool]) -> str:
    """The narrowest setting under which `works(level, disabled optimizers)`."""
    suspects = _SUSPECTS
    if works("all", suspects):
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            suspects = next((half for half in halves if works("all", half)), [])
        if suspects:
            return f'create the session with disabled_optimizers=["{suspects[0]}"]'
    level = next((constant for level, constant in _LEVELS.items() if works(level, [])), "ORT_DISABLE_ALL")
    return f"set SessionOptions.graph_optimization_level = GraphOptimizationLevel.{level}"
