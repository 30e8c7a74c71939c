"""Values that pass through a type that the device lacks, on their way from one of its kernels to the next."""

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, attribute, op_name
from onnxfix.graph.chains import barrier
from onnxfix.graph.nodes import detach
from onnxfix.graph.terms import Term, const, operands
from onnxfix.legality.data_flow import is_data
from onnxfix.legality.placement import Layout
from onnxfix.passes.precision.casts import would_saturate
from onnxfix.passes.precision.type_ranges import INTEGERS, ORDINARY, can_skip, fits
from onnxfix.rewrite import Unsupported, relocates

_T = ir.DataType
_OPSET = 13
_SEARCHES = {"ArgMax": 0, "ArgMin": 0, "TopK": -1}  # each with its default axis


@relocates
def bypass_absent_type(editor: Editor, layout: Layout) -> None:
    """Hand the value on without the type that the GPU cannot read.

    WebGPU has no Cast from int64, int8, int16 or float64, so each is a read-back. Most stand behind a Cast to that
    type, and the two become one. The positions that ArgMax, ArgMin and TopK find become int32 by a Gather from a Range.
    """
    suspects = all_nodes(layout.graph) if layout.forbidden_read_backs() else ()
    for cast in [node for node in suspects if op_name(node) == "Cast" and not layout.has_kernel(node)]:
        op, dtype = Builder(_OPSET), cast.outputs[0].dtype
        (x,) = operands(op, cast, 1)
        if dtype and layout.can_cast(result=dtype) and is_data(x.value) and _has_bypass(x, layout):
            try:
                editor.replace(cast, op.draft(cast, _directly(x, dtype, layout).value))
            except Unsupported:
                detach(op.take())


def _has_bypass(x: Term, layout: Layout) -> bool:
    producer = x.value.producer()
    is_absent = x.value.dtype in ORDINARY and not layout.can_cast(x.dtype)
    if not is_absent or producer is None:
        return False
    return op_name(producer) == "Cast" or (op_name(producer) in _SEARCHES and x.value is producer.outputs[-1])


def _directly(x: Term, dtype: ir.DataType, layout: Layout) -> Term:
    """`x.to(dtype)`, from what `x` was made of."""
    producer = x.value.producer()
    if producer is None or not _has_bypass(x, layout):
        return _cast(x, dtype)
    assert producer.inputs[0] is not None
    source = Term(x.op, producer.inputs[0])
    if op_name(producer) in _SEARCHES:
        length = const(x.op, source.size(attribute(producer, "axis", _SEARCHES[producer.op_type])), _T.INT32)
        return const(x.op, 0, _T.INT32).Range(length, 1).Gather(x).to(dtype)
    drops_no_more = {source.dtype, x.dtype, dtype} <= set(INTEGERS) and dtype.bitwidth <= x.dtype.bitwidth
    if drops_no_more or can_skip(producer, dtype) or fits(source.value, x.dtype):
        return _directly(source, dtype, layout)
    if x.dtype in INTEGERS and x.dtype.bitwidth < 32:
        whole = _directly(source, _T.INT32, layout)  # a float that the type does not hold has no defined result
        return _cast(_wrapped(whole, x.dtype) if source.dtype in INTEGERS else whole, dtype)
    if x.dtype == _T.INT64 and source.dtype in (_T.FLOAT, _T.FLOAT16):
        if dtype == _T.UINT32:  # it holds more than int32, and a negative number has to wrap
            return (source < 0).Where(source.to(_T.INT32).to(dtype), source.to(dtype))
        whole = source.to(_T.INT32) if dtype in INTEGERS else (source < 0).Where(source.Ceil(), source.Floor())
        return _cast(whole, dtype)
    raise Unsupported(f"the GPU cannot round to {x.dtype.name.lower()}")


def _cast(x: Term, dtype: ir.DataType) -> Term:
    return (Term(x.op, barrier(x.op, x.value)) if would_saturate(x.value, dtype) else x).to(dtype)


def _wrapped(x: Term, narrow: ir.DataType) -> Term:
    """The product drops the high bits, and the division brings the low ones back with their sign."""
    shift = 2 ** (32 - narrow.bitwidth)
    wrapped: Term = (x if narrow.is_signed() else x.to(_T.UINT32)) * shift // shift
    return wrapped
