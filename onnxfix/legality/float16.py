"""The limits of float16, and the tensors that a run has shown to be beyond them."""

from typing import NamedTuple

from onnxfix.runtimes import Release, Trait
from onnxfix.runtimes.registry import releases_with

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14  # below this, float16 has ever fewer digits
LARGEST_COUNT = 2048  # beyond this, float16 skips integers
KIND, CONVERSION = "float16", "float16-conversion"  # kinds of problem
TOO_LARGE = "a tensor is too large for float16, or nearly so"


class WideTensor(NamedTuple):
    """A tensor that has to be kept in float32."""

    name: str
    scale: float = 0  # a power of two that scales it into float16's range; 0 if it needs float32's precision too
    fault: str = ""  # what goes wrong, if the report should name this tensor
    overflows: bool = False  # it was seen beyond the limit, and not just near it


def affected_releases(releases: frozenset[Release], *, converts: bool) -> frozenset[Release]:
    """Those that round to float16. A model that is converted has to be right in float16 even if there are none."""
    rounding = releases & (releases_with(Trait.COMPUTES_IN_FLOAT16) | releases_with(Trait.ROUNDS_FLOAT32))
    return rounding or (releases if converts else frozenset())


def lacks_float32(releases: frozenset[Release]) -> bool:
    """Whether widening a tensor cannot help on one of these."""
    return not releases.isdisjoint(releases_with(Trait.ROUNDS_FLOAT32))
