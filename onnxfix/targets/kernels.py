"""What the providers' own tables say about a node: whether they know it, and have a kernel for it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from onnxfix.tables import Release, Signature
from onnxfix.targets.problems import Effect, Problem, Runtime
from onnxfix.targets.provider import Provider

NO_KERNEL = "no-kernel"


@cache
def table_problems(signature: Signature, providers: Sequence[Provider]) -> tuple[Problem, ...]:
    """Releases that lack the opset are left to `opset_problem`."""
    causes: dict[Problem, set[Runtime]] = defaultdict(set)
    for provider in providers:
        for release in provider.releases:
            newest = provider.newest_opset(signature.domain, release) if provider.is_in_ort else None
            if signature.opset <= (newest or signature.opset) and (cause := _cause(signature, provider, release)):
                causes[cause].add(Runtime(provider.name, release))
    return tuple(replace(cause, runtimes=frozenset(where)) for cause, where in causes.items())


def stranding_kind(provider: Provider) -> str:
    return f"no-{provider.kernels}-kernel"


def _cause(signature: Signature, provider: Provider, release: Release) -> Problem | None:
    op, op_type = signature.op, signature.op_type
    if op == "Constant" and provider.is_in_ort:  # becomes an initializer before any check
        return None
    schema = provider.schema(op, signature.opset, release)
    if schema is None:
        kind, message, error = provider.unknown(signature, release)
        return Problem(kind, message, error=error)
    if reason := schema.violation(signature):
        return Problem("invalid-node", f"{op} {reason}", error="This is an invalid model")
    if provider.has_kernel(signature, release):
        return None
    subject = f"{op} {schema.since} on {_distinct_types(signature)}"
    if provider.fallback and provider.fallback.has_kernel(signature, release):
        log = f"{provider.title} kernel not found in registries for Op type: {op_type}"
        return Problem(
            stranding_kind(provider), f"{subject} has no {provider.title} kernel", Effect.STRANDED, error=log
        )
    if not provider.is_in_ort:
        return Problem(NO_KERNEL, f"{provider.title} does not take {subject}")
    error = f"Could not find an implementation for {op_type}({schema.since})"
    return Problem(NO_KERNEL, f"{subject} has no kernel", error=error)


def _distinct_types(signature: Signature) -> str:
    names = dict.fromkeys(filter(None, signature.inputs)) or dict.fromkeys(filter(None, signature.outputs))
    return ", ".join("float32" if name == "float" else name for name in names) or "unknown types"
