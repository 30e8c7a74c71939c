"""The exceptions that callers can catch. A node that cannot be repaired is a finding, not an exception."""


class OnnxfixError(Exception):
    """Bad usage or unreadable input. The message names the cause and the next step."""


class MismatchError(OnnxfixError):
    """Verification found a difference, so the result is not written."""


class DamagedFunction(OnnxfixError):
    """A local function cannot be inlined, so nothing can be said about the nodes in and behind it."""


class Unsupported(Exception):
    """Raised inside a pass: this node cannot be rewritten, and the message says why."""


# What code raises when a damaged model holds values that no schema rules out, such as an axis beyond the rank.
MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, MemoryError, TypeError, ValueError)
