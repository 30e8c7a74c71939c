"""Which operators ONNX Runtime replaces by their function bodies, where it has no kernel."""

from functools import cache

import onnx

from onnxfix import schemas
from onnxfix.runtimes.versions import Version

OLDEST_INLINER = Version(1, 16)


@cache
def can_inline(op: str, opset: int) -> bool:
    """Whether the operator has a body for this opset or an earlier one. Relu, for one, has none before 18.

    A fixed body is rejected once an operator in it has a newer version, as Swish's CastLike has at 25.
    """
    schema = schemas.onnx_schema(op, opset)
    if schema is None:
        return False
    if schema.has_context_dependent_function:
        return bool(min(schema.context_dependent_function_opset_versions) <= opset)
    written_for = max((version for version in schema.function_opset_versions if version <= opset), default=None)
    if written_for is None:
        return False
    body = onnx.FunctionProto.FromString(schema.get_function_with_opset_version(written_for))
    return all(schemas.since(step.op_type, written_for) == schemas.since(step.op_type, opset) for step in body.node)


def is_inlined(op: str, opset: int, version: Version) -> bool:
    """Whether this release inlines the operator. The oldest looks only for a body of the operator's own version."""
    schema = schemas.onnx_schema(op, opset)
    lacks_own_body = schema and schema.has_function and schema.since_version not in schema.function_opset_versions
    return can_inline(op, opset) and not (lacks_own_body and version <= OLDEST_INLINER)
