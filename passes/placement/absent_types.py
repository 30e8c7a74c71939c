"""Bypasses intermediate element types that the device cannot cast from, and that would force a copy to the host."""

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
_INDEX_OPS = {"ArgMax": 0, "ArgMin": 0, "TopK": -1}  # operators that return indices, with their default axes


@relocates
def bypass_absent_type(editor: Editor, layout: Layout) -> None:
    """Pass the value on without going through the type that the GPU cannot read.

    WebGPU has no Cast from int64, int8, int16 or float64, so each such Cast is a read-back. Most follow a Cast to that
    type, and the two are merged. The indices from ArgMax, ArgMin and TopK become int32 by a Gather from a Range.
    """
    candidates = all_nodes(layout.graph) if layout.forbidden_read_backs() else ()
    for cast in [node for node in candidates if op_name(node) == "Cast" and not layout.has_kernel(node)]:
        op, dtype = Builder(_OPSET), cast.outputs[0].dtype
        (x,) = operands(op, cast, 1)
        if dtype and layout.can_cast(result=dtype) and is_data(x.value) and _has_bypass(x, layout):
            try:
                editor.replace(cast, op.draft(cast, _cast_from_source(x, dtype, layout).value))
            except Unsupported:
                detach(op.take())


def _has_bypass(x: Term, layout: Layout) -> bool:
    producer = x.value.producer()
    is_absent = x.value.dtype in ORDINARY and not layout.can_cast(x.dtype)
    if not is_absent or producer is None:
        return False
    return op_name(producer) == "Cast" or (op_name(producer) in _INDEX_OPS and x.value is producer.outputs[-1])


def _cast_from_source(x: Term, dtype: ir.DataType, layout: Layout) -> Term:
    """Compute `x.to(dtype)` from the input of the node that produces `x`, where that avoids the absent type."""
    producer = x.value.producer()
    if producer is None or not _has_bypass(x, layout):
        return _cast(x, dtype)
    assert producer.inputs[0] is not None
    source = Term(x.op, producer.inputs[0])
    if op_name(producer) in _INDEX_OPS:
        length = const(x.op, source.size(attribute(producer, "axis", _INDEX_OPS[producer.op_type])), _T.INT32)
        return const(x.op, 0, _T.INT32).Range(length, 1).Gather(x).to(dtype)
    keeps_needed_bits = {source.dtype, x.dtype, dtype} <= set(INTEGERS) and dtype.bitwidth <= x.dtype.bitwidth
    if keeps_needed_bits or can_skip(producer, dtype) or fits(source.value, x.dtype):
        return _cast_from_source(source, dtype, layout)
    if x.dtype in INTEGERS and x.dtype.bitwidth < 32:
        # The Cast of a float that is out of range is undefined, so only integers need to wrap.
        integral = _cast_from_source(source, _T.INT32, layout)
        return _cast(_wrapped(integral, x.dtype) if source.dtype in INTEGERS else integral, dtype)
    if x.dtype == _T.INT64 and source.dtype in (_T.FLOAT, _T.FLOAT16):
        if dtype == _T.UINT32:  # uint32 exceeds int32's range, and a negative number has to wrap
            return (source < 0).Where(source.to(_T.INT32).to(dtype), source.to(dtype))
        integral = source.to(_T.INT32) if dtype in INTEGERS else (source < 0).Where(source.Ceil(), source.Floor())
        return _cast(integral, dtype)
    raise Unsupported(f"the GPU cannot round to {x.dtype.name.lower()}")


def _cast(x: Term, dtype: ir.DataType) -> Term:
    return (Term(x.op, barrier(x.op, x.value)) if would_saturate(x.value, dtype) else x).to(dtype)


def _wrapped(x: Term, narrow: ir.DataType) -> Term:
    """Wrap an int32 as a Cast to `narrow` would: multiplying drops the high bits, and dividing shifts the rest back."""
    shift = 2 ** (32 - narrow.bitwidth)
    wrapped: Term = (x if narrow.is_signed() else x.to(_T.UINT32)) * shift // shift
    return wrapped
