"""The one legality check: what goes wrong with a node, and where, according to the releases' own tables."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cache
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxfix.errors import Unsupported
from onnxfix.graph import Builder, all_nodes, functions, op_name, schemas, stored_tensor, subgraphs, type_name
from onnxfix.graph.nodes import attribute_key, release
from onnxfix.graph.values import value_key
from onnxfix.targets.quirks import QUIRKS
from onnxfix.targets.tables import RELEASES, Release, Schema, Table, newest_schema, table
from onnxfix.targets.target import ORT, STANDARD, Effect, Problem, Runtime, runtimes

_FOLDED = "onnxfix.folded"
_NEVER_FOLDED = frozenset(
    "DequantizeLinear Bernoulli Dropout Multinomial "
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)
_SAME_TYPE_VARIADICS = frozenset(["Concat", "Einsum", "Max", "Mean", "Min", "SequenceConstruct", "Split", "Sum"])
_DEEPEST_INLINING = 4
_CACHE_LIMIT = 5_000
_bodies: dict[Hashable, list[Problem]] = {}  # networks repeat their layers


class Signature(NamedTuple):
    """All that schemas and kernels look at. A type is None where it is unknown, and "" for an omitted value."""

    op: str
    opset: int
    inputs: tuple[str | None, ...]
    outputs: tuple[str | None, ...]
    attributes: tuple[tuple[str, str], ...]  # names and types

    @classmethod
    def of(cls, node: ir.Node, opset: int) -> "Signature":
        inputs = tuple("" if value is None else type_name(value) for value in node.inputs)
        outputs = tuple("" if value.name == "" else type_name(value) for value in node.outputs)
        version = (node.version or 1) if node.domain else opset
        attributes = tuple((name, found.type.name) for name, found in node.attributes.items())
        return cls(op_name(node), version, inputs, outputs, attributes)


def problems(node: ir.Node, opset: int, _depth: int = 0) -> list[Problem]:
    """Every problem of a node in a model of this opset. Releases that lack the opset are left to `opset_problem`."""
    signature = Signature.of(node, opset)
    found = list(_table_problems(signature))
    quirks = (
        [] if signature.op not in QUIRKS or malformation(node) else [q for q in QUIRKS[signature.op] if q.when(node)]
    )
    found += [quirk.problem(_stranded_on(found)) for quirk in quirks if quirk.effect == Effect.STRANDED]
    on_cpu = _stranded_on(found)
    if (on_cpu or quirks) and _is_folded(node):
        folding = _folding_runtimes(signature)
        found = [p.within(ORT - folding) if _is_about_placement(p) else p for p in found]
        on_cpu |= folding
    if _depth < _DEEPEST_INLINING and any(p.kind == "no-kernel" for p in found):
        found = [
            rest for p in found for rest in (_once_inlined(node, opset, p, _depth) if p.kind == "no-kernel" else [p])
        ]
    found += [quirk.problem(on_cpu) for quirk in quirks if quirk.effect != Effect.STRANDED]
    return [problem for problem in found if problem.runtimes]


def _is_about_placement(problem: Problem) -> bool:
    return problem.effect == Effect.STRANDED and problem.kind in ("no-cuda-kernel", "quirk")


def _stranded_on(found: list[Problem]) -> frozenset[Runtime]:
    return frozenset().union(*(problem.runtimes for problem in found if problem.effect == Effect.STRANDED))


def violation(node: ir.Node, opset: int) -> str | None:
    """How a node breaks its operator's schema at this opset, if it does."""
    return _violation_of(Signature.of(node, opset))


def malformation(node: ir.Node) -> str | None:
    """A violation other than of types: a missing input, say. Passes and quirks never see such a node."""
    signature = Signature.of(node, node.version or 1)
    inputs, outputs = (tuple(name and None for name in types) for types in (signature.inputs, signature.outputs))
    return _violation_of(signature._replace(inputs=inputs, outputs=outputs))


def is_custom(node: ir.Node) -> bool:
    """Whether neither ONNX nor any release defines the operator."""
    return not schemas.versions(op_name(node)) and not any(table(known).knows(op_name(node)) for known in RELEASES)


@cache
def _violation_of(signature: Signature) -> str | None:
    schema = schemas.standard_schema(signature.op, signature.opset) or newest_schema(signature.op, signature.opset)
    return _violation(schema, signature) if schema else None


@cache
def opset_problem(domain: str, version: int, max_opset: int | None = None) -> Problem | None:
    refusing = {runtime for runtime in ORT if version > table(runtime.release).newest_opsets.get(domain, version)}
    if not domain and version > min(max_opset or schemas.NEWEST_OPSET, schemas.NEWEST_OPSET):
        refusing.add(STANDARD)
    error = f"Opset {version} is under development and support for this is limited" if refusing != {STANDARD} else ""
    message = f"{domain} opset {version} is too new".lstrip()
    return Problem("opset", message, Effect.FAILS, frozenset(refusing), error) if refusing else None


@cache
def _table_problems(signature: Signature) -> tuple[Problem, ...]:
    causes: dict[tuple[str, str, Effect, str], set[Runtime]] = defaultdict(set)
    domain = signature.op.rpartition("::")[0]
    for known in RELEASES:
        if signature.opset <= table(known).newest_opsets.get(domain, signature.opset):
            for provider, cause in _causes(signature, table(known)):
                causes[cause].add(Runtime(provider, known))
    if schema := schemas.standard_schema(signature.op, signature.opset):
        if reason := _violation(schema, signature):
            causes[_invalid(signature, reason)].add(STANDARD)
    else:
        causes["not-standard", f"{signature.op} is not a standard operator", Effect.FAILS, ""].add(STANDARD)
    return tuple(
        Problem(kind, message, effect, frozenset(where), error)
        for (kind, message, effect, error), where in causes.items()
    )


def _causes(signature: Signature, known: Table) -> Iterator[tuple[str, tuple[str, str, Effect, str]]]:
    op, op_type = signature.op, signature.op.rpartition("::")[2]
    if op == "Constant":  # becomes an initializer before any check
        return
    schema = known.schema(op, signature.opset)
    if schema is None:
        error = f"{op.replace('::', ':')}(-1) is not a registered function/op"
        if op == op_type:
            error = f"No Op registered for {op} with domain_version of {signature.opset}"
        message = f"{op} does not exist at opset {signature.opset}" if known.knows(op) else f"{op} is not registered"
        yield from ((provider, ("unknown-operator", message, Effect.FAILS, error)) for provider in ("cpu", "cuda"))
        return
    if reason := _violation(schema, signature):
        yield from ((provider, _invalid(signature, reason)) for provider in ("cpu", "cuda"))
        return

    # The CPU provider runs a float16 node that it has no kernel for in float32.
    on_cpu = _has_kernel(known, "cpu", signature) or (
        _has_kernel(known, "cpu", _in_float32(signature)) and not _is_misinlined(signature, known)
    )
    subject = f"{op} {schema.since} on {_distinct_types(signature)}"
    error = f"Could not find an implementation for {op_type}({schema.since})"
    missing = "no-kernel", f"{subject} has no kernel", Effect.FAILS, error
    if not on_cpu:
        yield "cpu", missing
    if not _has_kernel(known, "cuda", signature):
        log = f"CUDA kernel not found in registries for Op type: {op_type}"
        yield "cuda", ("no-cuda-kernel", f"{subject} has no CUDA kernel", Effect.STRANDED, log) if on_cpu else missing


def _is_misinlined(signature: Signature, known: Table) -> bool:
    """Inlining comes before float16 is widened, and these bodies do not load."""
    is_oldest = known is table(Release(1, 16))  # it inlines the body of opset 13 into a model of any opset
    if signature.op == "MeanVarianceNormalization":  # its epsilon is always a float32
        return is_oldest or _can_inline(signature.op, signature.opset)
    return signature.op in ("LogSoftmax", "Softmax") and is_oldest and signature.opset >= 18


def _invalid(signature: Signature, reason: str) -> tuple[str, str, Effect, str]:
    return "invalid-node", f"{signature.op} {reason}", Effect.FAILS, "This is an invalid model"


def _has_kernel(known: Table, provider: str, signature: Signature) -> bool:
    schema = known.schema(signature.op, signature.opset)
    if schema is None:
        return False
    bound = list(schema.bind(signature.inputs, signature.outputs))
    return any(k.serves(schema.since) and k.accepts(bound) for k in known.kernels(provider, signature.op))


def _in_float32(signature: Signature) -> Signature:
    def widened(types: tuple[str | None, ...]) -> tuple[str | None, ...]:
        return tuple("float" if name == "float16" else name for name in types)

    if "float16" not in signature.inputs:  # ONNX Runtime goes by the inputs alone
        return signature
    return signature._replace(inputs=widened(signature.inputs), outputs=widened(signature.outputs))


def _distinct_types(signature: Signature) -> str:
    names = dict.fromkeys(filter(None, signature.inputs)) or dict.fromkeys(filter(None, signature.outputs))
    return ", ".join("float32" if name == "float" else name for name in names) or "unknown types"


def _violation(schema: Schema, signature: Signature) -> str | None:
    for role, parameters, types in (
        ("input", schema.inputs, signature.inputs),
        ("output", schema.outputs, signature.outputs),
    ):
        if len(types) > len(parameters) and not (parameters and parameters[-1].variadic):  # omitted ones count too
            return f"has more than {len(parameters)} {role}s"
        for position, parameter in enumerate(parameters):
            if not (parameter.optional or parameter.variadic) and types[position : position + 1] in ((), ("",)):
                return f"lacks its {role} {parameter.name}"
    given = {name: kind for name, kind in signature.attributes if not name.startswith("__")}
    for name, kind in given.items():
        if name not in schema.attributes:
            return f"has no attribute {name} in version {schema.since}"
        if kind != schema.attributes[name].type and signature.op != "Constant":
            return f"has its attribute {name} as {kind}, not {schema.attributes[name].type}"
    if missing := [name for name, formal in schema.attributes.items() if not formal.optional and name not in given]:
        return f"lacks its attribute {missing[0]}"
    seen: dict[str, str] = {}
    for parameter, name in schema.bind(signature.inputs, signature.outputs):
        if name not in schema.allowed(parameter):
            return f"does not take {name} for {parameter.name} in version {schema.since}"
        tied = not parameter.variadic or signature.op in _SAME_TYPE_VARIADICS
        if tied and seen.setdefault(parameter.type, name) != name:
            return f"binds its type {parameter.type} to both {seen[parameter.type]} and {name}"
    return None


@cache
def _folding_runtimes(signature: Signature) -> frozenset[Runtime]:
    """Constant folding needs a CPU kernel for exactly these types."""
    return frozenset(runtime for runtime in ORT if _has_kernel(table(runtime.release), "cpu", signature))


def _is_folded(node: ir.Node) -> bool:
    """Whether ONNX Runtime computes the node once, at load, because it depends on constants alone."""
    pending = [node]
    while pending:
        current = pending[-1]
        operands = [value for value in current.inputs if value is not None and stored_tensor(value) is None]
        producers = [value.producer() for value in operands]
        if not _can_fold(current) or any(p is None or p.meta.get(_FOLDED) is False for p in producers):
            for dependant in pending:
                dependant.meta[_FOLDED] = False
            return False
        current.meta[_FOLDED] = True  # for now; this also ends a walk around a cycle
        if unseen := next((p for p in producers if p is not None and _FOLDED not in p.meta), None):
            pending.append(unseen)
        else:
            pending.pop()
    return True


def _can_fold(node: ir.Node) -> bool:
    if node.domain or node.op_type in _NEVER_FOLDED or subgraphs(node):
        return False
    signature = Signature.of(node, node.version or 1)
    is_plain = all(name is not None and "(" not in name for name in signature.outputs)
    # A float16 node upstream may lack the CPU kernel that folding needs in some release.
    has_kernel = Runtime("cpu", RELEASES[-1]) in _folding_runtimes(signature)
    return is_plain and has_kernel and (node.op_type == "Cast" or "float16" not in signature.inputs)


@cache
def _can_inline(op: str, opset: int) -> bool:
    """It takes a body written for this opset or an earlier one: Relu has none before 18.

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


def _once_inlined(node: ir.Node, opset: int, missing: Problem, depth: int) -> list[Problem]:
    """ONNX Runtime replaces a node that has no kernel at all by its function body, so the body is what counts."""
    if not _can_inline(op_name(node), opset):
        return [missing]
    operands = tuple((value_key(value), _provenance(value)) for value in node.inputs)
    key = Signature.of(node, opset), node.version, attribute_key(node), operands, missing, depth
    if key not in _bodies:
        if len(_bodies) > _CACHE_LIMIT:
            _bodies.clear()
        _bodies[key] = _problems_of_body(node, opset, missing, depth)
    return _bodies[key]


def _provenance(value: ir.Value | None) -> tuple[bool, bool, bool]:
    """Whether it is stored, computed, and computed at load."""
    producer = value.producer() if value else None
    return stored_tensor(value) is not None, producer is not None, producer is not None and _is_folded(producer)


def _problems_of_body(node: ir.Node, opset: int, missing: Problem, depth: int) -> list[Problem]:
    op = Builder(opset)
    try:
        functions.expand(op, node)
    except Unsupported:
        return [missing]
    body = op.take()
    inner = [p.within(missing.runtimes) for step in all_nodes(body) for p in problems(step, opset, depth + 1)]
    release(body)
    failing = frozenset().union(*(p.runtimes for p in inner if p.effect > Effect.STRANDED))
    schema = schemas.onnx_schema(op_name(node), opset)
    if schema and schema.has_function and schema.since_version not in schema.function_opset_versions:
        failing |= missing.runtimes & runtimes(last="1.16")  # it looks only for a body of the operator's own version
    stranded = _stranded_on(inner) - failing
    message = f"{op_name(node)} is inlined into operators that have no CUDA kernel"
    return [missing.within(failing), Problem("no-cuda-kernel", message, Effect.STRANDED, stranded)]
