"""Decompositions into a small core of operators, for a runtime that was seen to refuse a node or to get it wrong.

They do not ask which forms of a node a runtime gets wrong. Each offers an equivalent in fewer, plainer operators, with
constants in place of shape arithmetic where the sizes are fixed.
"""

from collections.abc import Callable

from onnxfix.legality.kinds import OBSERVED
from onnxfix.rewrite import Pass, rewrites
from onnxfix.rewrite.pass_forms import Rewrite, goes_first

CORE = {
    "Arithmetic": "Add Sub Mul Div Pow Max Min Floor Sqrt Exp Log Sin Cos Tanh",
    "Logic": "Less Equal Not And Where Cast",
    "Sums and searches": "MatMul Conv ReduceSum ReduceMax TopK NonZero",
    "Moving elements": "Reshape Transpose Slice Concat Gather Expand Identity",
    "Sizes and constants": "Shape Range Constant",
}
CORE_OPERATORS = frozenset(" ".join(CORE.values()).split())


def decomposes(*ops: str, opset: int | None = None) -> Callable[[Rewrite], Pass]:
    """Like `rewrites`, for observed faults only.

    The pass is tried first. Most others keep the operator, and would end in the same decomposition with needless
    Transposes or Casts around it.
    """
    return lambda function: goes_first(rewrites(*ops, opset=opset, only_for=OBSERVED)(function))
