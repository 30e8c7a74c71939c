"""The limits that a target can have, and that a rewrite then has to stay within."""

import enum


class Limit(enum.Enum):
    """The values are defaults, for a run that failed without naming a limit.

    A problem carries the target's own value.
    """

    AXES = 8  # of a tensor
    OPERANDS = 7  # the inputs of a Concat, or the outputs of a Split
    STEPS = 65535  # of a recurrent layer
    TENSOR_BYTES = 2**28
