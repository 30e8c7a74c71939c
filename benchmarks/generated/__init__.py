"""Small valid graphs, each from a seed, with inputs and the outputs that onnx.reference gives for them."""

import random

from benchmarks.generated import arithmetic, layers, movement
from benchmarks.generated.case import Case
from benchmarks.generated.sketch import Rejected, Sketch

__all__ = ["RECIPES", "Case", "generate"]

RECIPES = arithmetic.RECIPES | layers.RECIPES | movement.RECIPES
OPSETS = [*range(7, 27), *range(11, 24)]
# Optimizers look for these next to each other, so every other graph keeps to a few operators of one family.
FAMILIES = [
    "Conv ConvTranspose Pad BatchNormalization Add Mul Relu Clip HardSigmoid MaxPool AveragePool Resize Concat",
    "MatMul Gemm Transpose Add Sum Mul Div Cast Relu Softmax Reshape BatchNormalization LayerNormalization",
    "Transpose Transpose Squeeze Unsqueeze ReduceMax ReduceSum ArgMax Softmax Pad Slice Split Tile Concat Add",
    "Reshape Reshape Flatten Expand Gather Gather Slice Slice Concat Shape Squeeze Unsqueeze Identity Split Tile",
    "Cast Cast Add Sub Mul Div Pow Relu Clip Max Min Not Where Equal Sigmoid Reciprocal Dropout Identity",
    "QuantizeLinear QuantizeLinear QuantizeLinear Relu Clip MaxPool Transpose Reshape Gather Slice Concat Where Pad",
]


def generate(seed: int) -> Case:
    rng = random.Random(seed)
    sketch, length = Sketch(rng, rng.choice(OPSETS)), rng.randint(2, 6)
    few = rng.sample(rng.choice(FAMILIES).split(), 5) if sketch.chance(0.5) else None
    while len(sketch.nodes) < length:
        op = rng.choice(few if few and sketch.chance(0.95) else list(RECIPES))
        try:
            sketch.grow(op, RECIPES[op])
        except Rejected:
            continue
    return sketch.finish()
