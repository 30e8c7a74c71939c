"""Checks the function body of a node that has no kernel, for the runtimes that inline it."""

from collections.abc import Callable, Hashable
from functools import cache

import onnx_ir as ir

from onnxfix.errors import Unsupported
from onnxfix.graph import Builder, all_nodes, functions, op_name, stored_tensor
from onnxfix.graph.nodes import attribute_key, detach
from onnxfix.graph.values import value_key
from onnxfix.legality.folding import is_folded
from onnxfix.legality.kernels import stranding_kind
from onnxfix.legality.kinds import NO_KERNEL
from onnxfix.legality.problems import Effect, Problem
from onnxfix.legality.validity import signature_of
from onnxfix.runtimes import Release
from onnxfix.runtimes.registry import RUNTIMES, all_releases

_CACHE_LIMIT = 5_000
_bodies: dict[Hashable, list[Problem]] = {}  # a cache, since networks repeat their layers

Judge = Callable[[ir.Node], list[Problem]]


def once_inlined(node: ir.Node, opset: int, problem: Problem, judge: Judge, key: Hashable) -> list[Problem]:
    """The problems that replace `problem` once the node is inlined. `key` identifies `judge` in the cache."""
    if problem.kind != NO_KERNEL or problem.releases.isdisjoint(_inlining(op_name(node), opset)):
        return [problem]
    operands = tuple((value_key(value), _provenance(value)) for value in node.inputs)
    key = signature_of(node, opset), node.version, attribute_key(node), operands, problem, key
    if key not in _bodies:
        if len(_bodies) > _CACHE_LIMIT:
            _bodies.clear()
        _bodies[key] = _problems_of_body(node, opset, problem, judge)
    return _bodies[key]


@cache
def _inlining(op: str, opset: int) -> frozenset[Release]:
    return frozenset(r for r in all_releases() if RUNTIMES[r.runtime].inlines(op, opset, r.version))


def _provenance(value: ir.Value | None) -> tuple[bool, bool, bool]:
    """Whether the value is stored, whether it is computed, and whether it is computed at load."""
    producer = value.producer() if value else None
    return stored_tensor(value) is not None, producer is not None, producer is not None and is_folded(producer)


def _problems_of_body(node: ir.Node, opset: int, missing: Problem, judge: Judge) -> list[Problem]:
    op = Builder(opset)
    try:
        functions.expand(op, node)
    except Unsupported:
        return [missing]
    body = op.take()
    inner = [problem.within(missing.releases) for step in all_nodes(body) for problem in judge(step)]
    detach(body)
    failing = missing.releases - _inlining(op_name(node), opset)
    failing = failing.union(*(p.releases for p in inner if p.effect > Effect.STRANDED))
    stranded = frozenset().union(*(p.releases for p in inner if p.effect == Effect.STRANDED)) - failing
    found = [missing.within(failing)]
    for runtime in (RUNTIMES[name] for name in sorted({RUNTIMES[r.runtime].kernels for r in stranded})):
        message = f"{op_name(node)} is inlined into operators that have no {runtime.title} kernel"
        affected = frozenset(r for r in stranded if RUNTIMES[r.runtime].kernels == runtime.name)
        found.append(Problem(stranding_kind(runtime), message, Effect.STRANDED, affected))
    return found
