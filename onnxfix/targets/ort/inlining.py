"""ONNX Runtime replaces a node that has no kernel at all by its function body, so the body is what counts."""

from collections.abc import Callable, Hashable
from functools import cache

import onnx
import onnx_ir as ir

from onnxfix.errors import Unsupported
from onnxfix.graph import Builder, all_nodes, functions, op_name, schemas, stored_tensor
from onnxfix.graph.nodes import attribute_key, release
from onnxfix.graph.values import value_key
from onnxfix.targets.kernels import NO_KERNEL, stranding_kind
from onnxfix.targets.ort.folding import is_folded
from onnxfix.targets.problems import EVERYWHERE, ORT, Effect, Problem, runtimes
from onnxfix.targets.providers import PROVIDERS
from onnxfix.targets.validity import signature_of

_CACHE_LIMIT = 5_000
_bodies: dict[Hashable, list[Problem]] = {}  # networks repeat their layers

Judge = Callable[[ir.Node], list[Problem]]


@cache
def can_inline(op: str, opset: int) -> bool:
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


def once_inlined(node: ir.Node, opset: int, problem: Problem, judge: Judge, key: Hashable) -> list[Problem]:
    """What becomes of one of the node's problems. `key` stands for `judge`."""
    if problem.kind != NO_KERNEL or problem.runtimes.isdisjoint(ORT) or not can_inline(op_name(node), opset):
        return [problem]
    operands = tuple((value_key(value), _provenance(value)) for value in node.inputs)
    key = signature_of(node, opset), node.version, attribute_key(node), operands, problem, key
    if key not in _bodies:
        if len(_bodies) > _CACHE_LIMIT:
            _bodies.clear()
        _bodies[key] = _problems_of_body(node, opset, problem, judge)
    return _bodies[key]


def _provenance(value: ir.Value | None) -> tuple[bool, bool, bool]:
    """Whether it is stored, computed, and computed at load."""
    producer = value.producer() if value else None
    return stored_tensor(value) is not None, producer is not None, producer is not None and is_folded(producer)


def _problems_of_body(node: ir.Node, opset: int, missing: Problem, judge: Judge) -> list[Problem]:
    op = Builder(opset)
    try:
        functions.expand(op, node)
    except Unsupported:
        return [missing]
    body = op.take()
    inner = [problem.within(missing.runtimes) for step in all_nodes(body) for problem in judge(step)]
    release(body)
    failing = (EVERYWHERE - ORT).union(*(p.runtimes for p in inner if p.effect > Effect.STRANDED))
    schema = schemas.onnx_schema(op_name(node), opset)
    if schema and schema.has_function and schema.since_version not in schema.function_opset_versions:
        failing |= runtimes(last="1.16")  # it looks only for a body of the operator's own version
    stranded = frozenset().union(*(p.runtimes for p in inner if p.effect == Effect.STRANDED)) - failing
    found = [missing.within(failing)]
    for provider in (PROVIDERS[name] for name in sorted({PROVIDERS[r.provider].kernels for r in stranded})):
        message = f"{op_name(node)} is inlined into operators that have no {provider.title} kernel"
        found.append(Problem(stranding_kind(provider), message, Effect.STRANDED, stranded & runtimes(provider.name)))
    return found
