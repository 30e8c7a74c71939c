"""The schemas of operators that runtimes define beyond the standard. A model may hold them whatever its target is."""

from functools import cache

from onnxfix.runtimes.registry import RUNTIMES
from onnxfix.schemas import standard_schema
from onnxfix.signatures import Schema

_ANY_OPSET = 2**31 - 1


@cache
def newest_schema(op: str, opset: int) -> Schema | None:
    return next(filter(None, (runtime.own_schema(op, opset) for runtime in RUNTIMES.values())), None)


def any_schema(op: str, opset: int) -> Schema | None:
    """The standard's schema, or else a runtime's own."""
    return standard_schema(op, opset) or newest_schema(op, opset)


def is_known(op: str) -> bool:
    return any(newest_schema(op, opset) for opset in (1, _ANY_OPSET))
