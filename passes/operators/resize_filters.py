"""The linear and cubic interpolation filters that the rewrites of Resize and GridSample share."""

from onnxfix.graph.terms import Term

RADII = {"linear": 1, "cubic": 2}


def filter_weight(mode: str, distance: Term, cubic_coefficient: float = -0.75) -> Term:
    """The weight of an input element at this distance from the sampled point."""
    d, a = distance.Abs(), cubic_coefficient
    if mode == "linear":
        return (1 - d).Relu()
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = (((d - 5) * d + 8) * d - 4) * a
    return (d < 1).Where(near, (d < 2).Where(far, 0))
