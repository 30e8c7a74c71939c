"""Opset steps that need no conversion.

These versions only reword the specification, or add attributes and inputs whose defaults keep the old meaning.
"""

from onnxfix.rewrite import Step

STEPS = [
    Step("BatchNormalization Cast", 9),
    Step("AveragePool", 10),
    Step("AveragePool Constant Conv ConvTranspose DepthToSpace Loop LpPool MaxPool MaxUnpool NonMaxSuppression", 11),
    Step("MaxPool ReduceMax ReduceMin", 12),
    Step("Abs ArgMax ArgMin Cast Ceil Clip DepthToSpace Floor Gather GatherElements GatherND Gemm Loop LRN", 13),
    Step("MeanVarianceNormalization Mod NegativeLogLikelihoodLoss Pad Pow Slice SoftmaxCrossEntropyLoss", 13),
    Step("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd", 13),
    Step("ReduceSumSquare", 13),
    Step("Add Div GRU LSTM Mul RNN Sub", 14),
    Step("BatchNormalization", 15),
    Step("Loop ScatterElements ScatterND", 16),
    Step("DequantizeLinear", 19),
    Step("ReduceMax ReduceMin", 20),
    Step("DequantizeLinear Transpose", 21),
    Step("Dropout EyeLike LSTM", 22),
    Step("Squeeze Unsqueeze", 23),
    Step("QuantizeLinear", 24),
    Step("Attention QuantizeLinear Transpose", 25),
    Step("Range", 27),
    Step("QuantizeLinear SpaceToDepth", 28),
    Step("CausalConvWithState", 29),
]
