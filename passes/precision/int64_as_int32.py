"""A rewrite that computes in int32 instead of int64, where that provably gives the same result."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import Builder, Outputs, op_name
from onnxfix.graph.nodes import ASK_FOR_SIZES
from onnxfix.graph.spans import keeps_low_bits, only_indexes, span, span_of_type
from onnxfix.graph.terms import operands
from onnxfix.rewrite import rewrites
from onnxfix.signatures import parameter_at

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
_INT32_RANGE = span_of_type(_INT32)
_COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual".split()
_OTHERS = """Abs Add ArgMax ArgMin Clip Concat CumSum Div Expand Flatten Gather GatherElements GatherND Identity Max Min
    Mod Mul Neg Pad ReduceMax ReduceMin ReduceSum Reshape Slice Split Squeeze Sub Tile TopK Transpose Trilu Unsqueeze
    Where""".split()


@rewrites(*_COMPARISONS, *_OTHERS, *ASK_FOR_SIZES)
def narrow_int64(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Compute the node in int32, which holds all of its values.

    WebGPU has almost no kernels for int64. This fires where the range is known, as it is for values computed from
    positions, masks and sizes, and where the result only serves as an index. A dynamic axis is assumed to be shorter
    than 2^28. Any other int64 is narrowed only with `--allow-lossy`.
    """
    schema = schemas.standard_schema(op_name(node), op.opset)
    given = operands(op, node, len(node.inputs))
    if schema is None or not given:
        return
    constraints = [parameter_at(schema.inputs, position).type for position in range(len(given))]
    elements = constraints[node.op_type == "Where"]
    slots = [at for at, term in enumerate(given) if term is not None and constraints[at] == elements]
    if any(given[at].value.dtype != _INT64 for at in slots):
        return
    results = [value for value in node.outputs if value.dtype == _INT64]
    large = [at for at in slots if not span(given[at].value).within(_INT32_RANGE)]
    if node.op_type in _COMPARISONS and len(large) == 1:
        # Clamping the large operand to just outside the other operand's range does not change the comparison.
        (at,) = large
        other = span(given[1 - at].value)
        if not other.reach < _INT32_RANGE.high:
            return
        given[at] = given[at].Max(other.low - 1).Min(other.high + 1)
    elif node.op_type not in ASK_FOR_SIZES:
        fits = not large and all(span(value).within(_INT32_RANGE) for value in results)
        if not (fits or (keeps_low_bits(node) and all(map(only_indexes, results)))):
            return
    narrow = [term.to(_INT32) if at in slots else term for at, term in enumerate(given)]
    pairs = zip(node.outputs, op.like(node, narrow), strict=True)
    yield [op.cast(new, _INT64) if old.dtype == _INT64 else new for old, new in pairs]
