"""Helpers that compare element types, and tell whether a conversion keeps a tensor's values."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from onnxfix.passes.precision.type_ranges import FLOATS, INTEGERS, ORDINARY, holds

_T = ir.DataType


def same_kind(*types: ir.DataType) -> bool:
    """Whether the types are all floats, all integers or all bool."""
    return any(all(dtype in kind for dtype in types) for kind in (FLOATS, INTEGERS, [_T.BOOL]))


def promoted(types: Collection[ir.DataType]) -> ir.DataType:
    """The type that PyTorch would compute in: floats prevail over integers, and the wider over the narrower."""
    kind = next(kind for kind in (FLOATS, INTEGERS, (_T.BOOL,)) if not set(kind).isdisjoint(types))
    ranked = [dtype for dtype in kind if dtype in types]
    return next((wide for wide in (*ranked, *kind) if all(holds(wide, dtype) for dtype in ranked)), ranked[-1])


def rounds_to(tensor: ir.TensorProtocol, dtype: ir.DataType) -> bool:
    """Whether converting a constant to `dtype` only rounds it: nothing overflows, and not everything underflows."""
    if tensor.dtype not in ORDINARY or not same_kind(tensor.dtype, dtype):
        return False
    array = tensor.numpy()
    with np.errstate(over="ignore"):
        converted = array.astype(dtype.numpy())
    if dtype not in FLOATS:
        return np.array_equal(array, converted)
    exact, rounded = (held.astype(np.float64)[np.isfinite(array)] for held in (array, converted))
    return bool(np.abs(exact - rounded).max(initial=0) <= float(dtype.eps) * np.abs(exact).max(initial=0))
