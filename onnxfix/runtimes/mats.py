"""Outputs that have lost their element type and their axes of size 1, as OpenCV's do."""

from typing import Any

import numpy as np


class Mat(np.ndarray[Any, Any]):
    pass


def like(got: Any, want: Any) -> Any:
    """A `Mat` in the type and shape of the expected tensor, as far as that changes no element. Else `got` itself."""
    if not (isinstance(got, Mat) and isinstance(want, np.ndarray)):
        return got
    array = np.asarray(got)
    if array.squeeze().shape == want.squeeze().shape or array.size == want.size == 0:
        array = array.reshape(want.shape)
    if want.dtype.kind not in "biuf":
        return array
    with np.errstate(invalid="ignore", over="ignore"):
        typed = array.astype(want.dtype)
    return typed if want.dtype.kind == "f" or np.array_equal(typed, array) else array
