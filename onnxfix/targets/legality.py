"""The one legality check, at two scales: a node with its neighbours, and the whole graph."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import onnx_ir as ir

from onnxfix.graph import all_nodes, op_name
from onnxfix.targets.kernels import NO_KERNEL, stranding_kind, table_problems
from onnxfix.targets.ort import folding, inlining
from onnxfix.targets.problems import EVERYWHERE, ORT, STANDARD, Effect, Problem, Runtime
from onnxfix.targets.provider import Provider
from onnxfix.targets.providers import PROVIDERS
from onnxfix.targets.quirk import Quirk, quirks_by_op
from onnxfix.targets.target import Target
from onnxfix.targets.validity import damage, signature_of

_DEEPEST_INLINING = 4
_MOST_FOR_BYSTANDERS = 1000  # nodes of one operator: providers outside the target get only a note

Located = tuple[ir.Node | None, Problem]  # the opset's own problem has no node


def problems(node: ir.Node, opset: int, target: Target) -> list[Problem]:
    """A node's problems in a model of this opset, in every release of the target's providers."""
    return _problems(node, opset, target, target.providers)


def survey(model: ir.Model, target: Target, also: Sequence[Provider] = ()) -> Iterator[Located]:
    """The problems of a model's opset and of each node, on the target's providers and `also` on these."""
    opset, nodes = model.opset_imports[""], list(all_nodes(model.graph))
    folding.forget(nodes)
    if stamp := opset_problem("", opset, target.max_opset):
        yield None, stamp
    everyone, ops = tuple(dict.fromkeys([*target.providers, *also])), set(map(op_name, nodes))
    possible = {
        providers: {op: [q for q in quirks_by_op(providers).get(op, ()) if q.can_occur_among(ops)] for op in ops}
        for providers in (target.providers, everyone)
    }
    seen: Counter[str] = Counter()
    for node in nodes:
        seen[op := op_name(node)] += 1
        providers = everyone if seen[op] <= _MOST_FOR_BYSTANDERS else target.providers
        version = opset if node.domain else node.version or opset
        for problem in _problems(node, version, target, providers, known=possible[providers][op]):
            yield node, problem


def of_kind(kind: str, model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, Problem]]:
    """The target's quirks of one kind, for the pass that mends them. Each node is judged as the pass reaches it."""
    known = quirks_by_op(target.providers)
    chosen = {op: some for op, quirks in known.items() if (some := [quirk for quirk in quirks if quirk.kind == kind])}
    for node in list(all_nodes(model.graph)) if chosen else ():
        for quirk in chosen.get(op_name(node), ()):
            if node.graph is not None and not damage(node) and (problem := quirk.problem(node)):
                yield node, problem


@cache
def opset_problem(domain: str, version: int, max_opset: int | None = None) -> Problem | None:
    refusing = {r for r in EVERYWHERE if version > (PROVIDERS[r.provider].newest_opset(domain, r.release) or version)}
    if not domain and version > (max_opset or version):
        refusing.add(STANDARD)
    error = f"Opset {version} is under development and support for this is limited" if refusing & ORT else ""
    message = f"{domain} opset {version} is too new".lstrip()
    return Problem("opset", message, Effect.FAILS, frozenset(refusing), error) if refusing else None


def _problems(
    node: ir.Node,
    opset: int,
    target: Target,
    providers: tuple[Provider, ...],
    depth: int = 0,
    known: Sequence[Quirk] | None = None,
) -> list[Problem]:
    signature = signature_of(node, opset)
    if signature.op in target.custom_ops:
        return []
    found = list(table_problems(signature, providers))
    known = quirks_by_op(providers).get(signature.op, ()) if known is None else known
    candidates = [quirk for quirk in known if opset not in quirk.spared_opsets]
    observed = [fault.problem for fault in target.observed if fault.holds(node, opset)]
    quirks = [seen for quirk in candidates if (seen := quirk.problem(node))] if candidates and not damage(node) else []
    if not (found or quirks):
        return observed
    # A quirk of this kind is about the function body, which runs only where there is no kernel.
    lacking = frozenset().union(*(problem.runtimes for problem in found if problem.kind == NO_KERNEL))
    quirks = [problem.within(lacking) if problem.kind == NO_KERNEL else problem for problem in quirks]
    found += [problem for problem in quirks if problem.effect == Effect.STRANDED]
    on_cpu = _stranded_on(found)
    if (on_cpu or quirks) and not depth and folding.is_folded(node):  # a body is inlined after constants are folded
        folds = folding.folding_runtimes(signature)
        found = [p.within(EVERYWHERE - folds) if _is_about_placement(p) else p for p in found]
        on_cpu |= folds
    if depth < _DEEPEST_INLINING and any(problem.kind == NO_KERNEL for problem in found):

        def judge(inner: ir.Node) -> list[Problem]:
            return _problems(inner, opset, target, providers, depth + 1)

        found = [rest for p in found for rest in inlining.once_inlined(node, opset, p, judge, key=(target, depth))]
    found += [_as_placed(problem, on_cpu) for problem in quirks if problem.effect != Effect.STRANDED]
    harmless = {stranding_kind(provider) for provider in providers if on_cpu and not depth and provider.may_leave(node)}
    return [problem for problem in found if problem.runtimes and problem.kind not in harmless] + observed


def _is_about_placement(problem: Problem) -> bool:
    return problem.effect == Effect.STRANDED and problem.kind != "saved-optimized"


def _stranded_on(found: list[Problem]) -> frozenset[Runtime]:
    return frozenset().union(*(problem.runtimes for problem in found if problem.effect == Effect.STRANDED))


def _as_placed(quirk: Problem, on_cpu: frozenset[Runtime]) -> Problem:
    """A node that is left to the fallback has that provider's quirks in place of its own provider's."""
    if not on_cpu:
        return quirk

    def host(runtime: Runtime) -> Runtime:
        fallback = PROVIDERS[runtime.provider].fallback
        return runtime._replace(provider=fallback.name) if fallback else runtime

    inherited = {runtime for runtime in on_cpu if host(runtime) in quirk.runtimes}
    return replace(quirk, runtimes=(quirk.runtimes - on_cpu) | inherited)
