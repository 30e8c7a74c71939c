"""The legality check: finds the problems of one node in its context, or of every node in a model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import onnx_ir as ir

from onnxfix.graph import all_nodes, op_name
from onnxfix.legality import folding, inlining
from onnxfix.legality.kernels import stranding_kind, table_problems
from onnxfix.legality.kinds import NO_KERNEL, UNSUPPORTED
from onnxfix.legality.problems import Effect, Problem
from onnxfix.legality.quirk import Quirk, quirks_by_op
from onnxfix.legality.target import Target, fallback_of
from onnxfix.legality.validity import damage, signature_of
from onnxfix.runtimes import Release
from onnxfix.runtimes.registry import RUNTIMES, all_releases
from onnxfix.runtimes.runtime import Runtime

_DEEPEST_INLINING = 4
_MOST_OUTSIDE_TARGET = 1000  # nodes per operator; other runtimes get only a note

Located = tuple[ir.Node | None, Problem]  # the opset's own problem has no node


def problems(node: ir.Node, opset: int, target: Target) -> list[Problem]:
    """A node's problems in a model of this opset, in every release of the target's runtimes."""
    return _problems(node, opset, target, target.runtimes)


def rejection(node: ir.Node, target: Target) -> Problem | None:
    """A problem for which the target wants one of the model's nodes replaced."""
    found = problems(node, node.version or 1, target) if node.graph is not None else []
    return next((problem for problem in found if problem.effect and target.minds(problem)), None)


def survey(model: ir.Model, target: Target, also: Sequence[Runtime] = ()) -> Iterator[Located]:
    """The problems of a model's opset and of each node, on the target's runtimes and those in `also`."""
    opset, nodes = model.opset_imports[""], list(all_nodes(model.graph))
    folding.forget(nodes)
    if stamp := opset_problem("", opset, target):
        yield None, stamp
    all_runtimes, ops = tuple(dict.fromkeys([*target.runtimes, *also])), set(map(op_name, nodes))
    possible = {
        runtimes: {op: [q for q in quirks_by_op(runtimes).get(op, ()) if q.can_occur_among(ops)] for op in ops}
        for runtimes in (target.runtimes, all_runtimes)
    }
    seen: Counter[str] = Counter()
    for node in nodes:
        seen[op := op_name(node)] += 1
        runtimes = all_runtimes if seen[op] <= _MOST_OUTSIDE_TARGET else target.runtimes
        version = opset if node.domain else node.version or opset
        for problem in _problems(node, version, target, runtimes, known=possible[runtimes][op]):
            yield node, problem


def of_kind(kind: str, model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, Problem]]:
    """The target's quirks of one kind, for the pass that mends them. Each node is judged as the pass reaches it."""
    known = quirks_by_op(target.runtimes)
    chosen = {op: some for op, quirks in known.items() if (some := [quirk for quirk in quirks if quirk.kind == kind])}
    for node in list(all_nodes(model.graph)) if chosen else ():
        for quirk in chosen.get(op_name(node), ()):
            if node.graph is not None and not damage(node) and (problem := quirk.problem(node)):
                yield node, problem


def opset_problem(domain: str, version: int, target: Target | None = None) -> Problem | None:
    """The target's own bounds are for the standard operators."""
    bounds = target.opset_bounds if target and not domain else ()
    return _opset_problem(domain, version, bounds)


@cache
def _opset_problem(domain: str, version: int, bounds: tuple[tuple[Release, int, int], ...]) -> Problem | None:
    refusing = {r for r in all_releases() if version > (RUNTIMES[r.runtime].newest_opset(domain, r.version) or version)}
    refusing.update(release for release, _, newest in bounds if version > newest)
    if too_old := frozenset(release for release, oldest, _ in bounds if version < oldest):
        return Problem("opset", f"opset {version} is too old", Effect.FAILS, too_old | refusing)
    error = max((RUNTIMES[release.runtime].opset_error(version) for release in refusing), default="")
    message = f"{domain} opset {version} is too new".lstrip()
    return Problem("opset", message, Effect.FAILS, frozenset(refusing), error) if refusing else None


def _problems(
    node: ir.Node,
    opset: int,
    target: Target,
    runtimes: tuple[Runtime, ...],
    depth: int = 0,
    known: Sequence[Quirk] | None = None,
) -> list[Problem]:
    signature = signature_of(node, opset)
    if signature.op in target.custom_ops:
        return []
    found = list(table_problems(signature, runtimes))
    known = quirks_by_op(runtimes).get(signature.op, ()) if known is None else known
    candidates = [quirk for quirk in known if opset not in quirk.spared_opsets]
    observed = [fault.problem for fault in target.observed if fault.holds(node, opset)]
    for knowledge in target.knowledge if not depth else ():  # the first to find a problem in a release knows best
        if not any(problem.kind == UNSUPPORTED and knowledge.release in problem.releases for problem in observed):
            observed += filter(None, [knowledge.problem(node, opset)])
    quirks = [seen for quirk in candidates if (seen := quirk.problem(node))] if candidates and not damage(node) else []
    if not (found or quirks):
        return observed
    # A no-kernel quirk describes the function body, which runs only in releases that have no kernel.
    lacking = frozenset().union(*(problem.releases for problem in found if problem.kind == NO_KERNEL))
    quirks = [problem.within(lacking) if problem.kind == NO_KERNEL else problem for problem in quirks]
    found += [problem for problem in quirks if problem.effect == Effect.STRANDED]
    on_cpu = _stranded_on(found)
    if (on_cpu or quirks) and not depth and folding.is_folded(node):  # a body is inlined after constants are folded
        folds = folding.folding_releases(signature)
        found = [p.within(all_releases() - folds) if _is_about_placement(p) else p for p in found]
        on_cpu |= folds
    if depth < _DEEPEST_INLINING and any(problem.kind == NO_KERNEL for problem in found):

        def judge(inner: ir.Node) -> list[Problem]:
            return _problems(inner, opset, target, runtimes, depth + 1)

        found = [rest for p in found for rest in inlining.once_inlined(node, opset, p, judge, key=(target, depth))]
    found += [_as_placed(problem, on_cpu) for problem in quirks if problem.effect != Effect.STRANDED]
    harmless = {stranding_kind(runtime) for runtime in runtimes if on_cpu and not depth and runtime.may_leave(node)}
    return [problem for problem in found if problem.releases and problem.kind not in harmless] + observed


def _is_about_placement(problem: Problem) -> bool:
    return problem.effect == Effect.STRANDED and problem.kind != "saved-optimized"


def _stranded_on(found: list[Problem]) -> frozenset[Release]:
    return frozenset().union(*(problem.releases for problem in found if problem.effect == Effect.STRANDED))


def _as_placed(quirk: Problem, on_cpu: frozenset[Release]) -> Problem:
    """A node that runs on the fallback has the fallback's quirks in place of its own runtime's."""
    if not on_cpu:
        return quirk

    inherited = {release for release in on_cpu if (fallback_of(release) or release) in quirk.releases}
    return replace(quirk, releases=(quirk.releases - on_cpu) | inherited)
