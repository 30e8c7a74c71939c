"""Groups of element types, and whether a Cast from one type to another keeps the values."""

import warnings
from functools import cache

import onnx_ir as ir

from onnxfix.graph import need_dtype, op_name
from onnxfix.graph.spans import span, span_of_type
from onnxfix.graph.values import contents

_T = ir.DataType
# This key in the `meta` of a narrowing Cast says that its input is known to fit.
KEEPS_EVERY_VALUE = "onnxfix.keeps_every_value"
HALVES = (_T.FLOAT16, _T.BFLOAT16)
FLOATS = (*HALVES, _T.FLOAT, _T.DOUBLE)
INTEGERS = (_T.UINT8, _T.INT8, _T.UINT16, _T.INT16, _T.UINT32, _T.INT32, _T.UINT64, _T.INT64)
ORDINARY = (_T.BOOL, *INTEGERS, *FLOATS)  # every release casts between these, and nothing saturates
FLOAT8 = (_T.FLOAT8E4M3FN, _T.FLOAT8E4M3FNUZ, _T.FLOAT8E5M2, _T.FLOAT8E5M2FNUZ)


@cache
def holds(wide: ir.DataType, narrow: ir.DataType) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if wide == narrow:
        return True
    if wide not in (*INTEGERS, *FLOATS):
        return False
    if narrow == _T.BOOL:
        return True
    if narrow in FLOAT8:
        return wide in FLOATS
    if narrow in FLOATS:
        return wide in FLOATS and wide.bitwidth > narrow.bitwidth
    if not narrow.is_integer():
        return False
    if wide in FLOATS:
        return bool(narrow.max <= 2 ** (wide.mantissa_bitwidth + 1))
    return bool(wide.min <= narrow.min and narrow.max <= wide.max)


def fits(value: ir.Value, dtype: ir.DataType) -> bool:
    """Whether a Cast to `dtype` loses nothing, judged by the value's type, range, type before a Cast, or elements."""
    if value.dtype is None or holds(dtype, value.dtype):
        return value.dtype is not None
    if value.dtype in INTEGERS and span(value).within(span_of_type(dtype)):
        return True
    producer = value.producer()
    if producer and op_name(producer) == "Cast" and (source := producer.inputs[0]) and source.dtype:
        return holds(value.dtype, source.dtype) and holds(dtype, source.dtype)
    known = contents(value)
    if known is None or known.dtype == object:
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return bool(known.astype(dtype.numpy()).tolist() == known.tolist())


def can_skip(cast: ir.Node, dtype: ir.DataType | None) -> bool:
    """Whether a Cast to `dtype` that follows `cast` may read the input of `cast` instead.

    An integer that is out of the next type's range wraps, whereas a float saturates on a GPU.
    """
    source, result = need_dtype(cast.inputs[0]), need_dtype(cast.outputs[0])
    if holds(result, source):
        return True
    is_whole_float = source in FLOATS and result in INTEGERS
    # Rewrites use float32 only for integers up to 2^24, which int32 holds.
    may_wrap = dtype in INTEGERS and not holds(dtype, result) and (source, dtype) != (_T.FLOAT, _T.INT32)
    return bool(cast.meta.get(KEEPS_EVERY_VALUE)) and not (is_whole_float and may_wrap)


def display_name(dtype: ir.DataType) -> str:
    return {_T.FLOAT: "float32", _T.DOUBLE: "float64"}.get(dtype, dtype.name.lower())
