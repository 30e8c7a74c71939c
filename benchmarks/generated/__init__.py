"""Small valid graphs, each from a seed, with inputs and the outputs that onnx.reference gives for them."""

import random

from benchmarks.generated import arithmetic, layers, movement
from benchmarks.generated.case import Case
from benchmarks.generated.sketch import Rejected, Sketch

__all__ = ["RECIPES", "Case", "generate"]

RECIPES = arithmetic.RECIPES | layers.RECIPES | movement.RECIPES
OPSETS = [*range(7, 27), *range(11, 24)]
# Optimizers look for these next to each other, so they come up more often.
COMMON = "Add BatchNormalization Cast Clip Conv Div Gather Gemm MatMul Mul Pad Relu Reshape Slice Transpose".split()
_OPERATORS = [*RECIPES, *COMMON * 4]


def generate(seed: int) -> Case:
    rng = random.Random(seed)
    sketch, length = Sketch(rng, rng.choice(OPSETS)), rng.randint(2, 6)
    while len(sketch.nodes) < length:
        op = rng.choice(_OPERATORS)
        try:
            sketch.grow(op, RECIPES[op])
        except Rejected:
            continue
    return sketch.finish()
