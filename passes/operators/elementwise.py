"""IsNaN, IsInf and Sign as comparisons, and Mean as a sum."""

import math

import onnx_ir as ir

from onnxfix.graph import Builder, need_dtype, options
from onnxfix.graph.terms import Term, operands
from onnxfix.rewrite import rewrites


def _comparable(op: Builder, node: ir.Node) -> Term:
    x: Term = operands(op, node, 1)[0]
    return x if x.value.dtype in (None, ir.DataType.FLOAT16) else x.widened()


@rewrites("IsNaN", opset=20)
def is_nan_by_comparison(op: Builder, node: ir.Node) -> ir.Value:
    """Write IsNaN as `x != x`.

    It fires where the target has no IsNaN for the type, as on CUDA in old releases. Only NaN differs from itself.
    """
    x = _comparable(op, node)
    return x.Equal(x).Not().value


@rewrites("IsInf", opset=20)
def is_inf_by_comparison(op: Builder, node: ir.Node) -> ir.Value:
    """Write IsInf as a comparison with infinity.

    It fires where the target has no IsInf for the type, as on CUDA in old releases, which leave the node to the CPU.
    """
    x = _comparable(op, node)
    given = options(node, detect_negative=1, detect_positive=1)
    if given.detect_negative and given.detect_positive:
        return x.Abs().Equal(math.inf).value
    return x.Equal(math.inf if given.detect_positive else -math.inf if given.detect_negative else math.nan).value


@rewrites("Sign", opset=18)
def sign_by_comparison(op: Builder, node: ir.Node) -> ir.Value:
    """Write Sign as two comparisons with zero.

    It fires where the target has no Sign for the type or the opset. A zero and a NaN pass through as they are.
    """
    (x,) = operands(op, node, 1)
    wide: Term = x.widened()  # rounding a large integer keeps its sign
    return (wide > 0).Where(1, (wide < 0).Where(-1, wide)).to(x.dtype).value


@rewrites("Mean", opset=18)
def mean_by_sum(op: Builder, node: ir.Node) -> ir.Value:
    """Write Mean as a Sum and a Div.

    CUDA has a kernel for Sum but none for Mean, which would run on the CPU. float16 is summed in float32.
    """
    first, *others = (term.widened() for term in operands(op, node, len(node.inputs)))
    mean: Term = first.Sum(*others) / len(node.inputs)
    return mean.to(need_dtype(node.inputs[0])).value
