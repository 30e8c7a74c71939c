"""What the runtimes' tables say about a node: whether they know its operator, and have a kernel for it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from onnxfix.legality.kinds import NO_KERNEL
from onnxfix.legality.problems import Effect, Problem
from onnxfix.runtimes import Release
from onnxfix.runtimes.runtime import Runtime
from onnxfix.runtimes.versions import Version
from onnxfix.signatures import Signature


@cache
def table_problems(signature: Signature, runtimes: Sequence[Runtime]) -> tuple[Problem, ...]:
    """The problems that the tables give. A release that lacks the opset is reported by `opset_problem`."""
    causes: dict[Problem, set[Release]] = defaultdict(set)
    for runtime in runtimes:
        for version in runtime.versions:
            newest = runtime.newest_opset(signature.domain, version)
            if signature.opset <= (newest or signature.opset) and (cause := _cause(signature, runtime, version)):
                causes[cause].add(Release(runtime.name, version))
    return tuple(replace(cause, releases=frozenset(where)) for cause, where in causes.items())


def stranding_kind(runtime: Runtime) -> str:
    return f"no-{runtime.kernels}-kernel"


def _cause(signature: Signature, runtime: Runtime, version: Version) -> Problem | None:
    op = signature.op
    schema = runtime.schema(op, signature.opset, version)
    if schema is None:
        refusal = runtime.unknown_operator(signature, version)
        return refusal and Problem(refusal.kind, refusal.message, error=refusal.error)
    if reason := schema.violation(signature):
        return Problem("invalid-node", f"{op} {reason}", error="This is an invalid model")
    if runtime.has_kernel(signature, version):
        return None
    subject = f"{op} {schema.since} on {distinct_types(signature)}"
    if runtime.fallback and runtime.fallback.has_kernel(signature, version):
        message = f"{subject} has no {runtime.title} kernel"
        return Problem(stranding_kind(runtime), message, Effect.STRANDED, error=runtime.fallback_notice(signature))
    message, error = runtime.no_kernel(subject, signature.op_type, schema.since)
    return Problem(NO_KERNEL, message, error=error)


def distinct_types(signature: Signature) -> str:
    names = dict.fromkeys(filter(None, signature.inputs)) or dict.fromkeys(filter(None, signature.outputs))
    return ", ".join("float32" if name == "float" else name for name in names) or "unknown types"
