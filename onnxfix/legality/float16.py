"""The limits of float16, and the tensors that a run has shown to be beyond them."""

from typing import NamedTuple

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14  # below this, float16 has ever fewer digits
LARGEST_COUNT = 2048  # beyond this, float16 skips integers
KIND, CONVERSION = "float16", "float16-conversion"  # kinds of problem


class WideTensor(NamedTuple):
    """A tensor that has to be kept in float32."""

    name: str
    scale: float = 0  # a power of two that scales it into float16's range; 0 if it needs float32's precision too
    fault: str = ""  # what goes wrong, if the report should name this tensor
