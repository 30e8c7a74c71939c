"""The one order of cost by which alternative forms of a node or a model are compared."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import op_name, stored_tensor
from onnxfix.graph.nodes import ASK_FOR_SIZES
from onnxfix.legality import RUNTIMES, Effect, Problem, Release, Target
from onnxfix.legality.forecast import is_data
from onnxfix.legality.problems import worst_effects
from onnxfix.legality.validity import signature_of
from onnxfix.signatures import Signature

# The operators of one line do the same work in one kernel, so each can stand for another at no loss.
_FUSED = """
    Attention com.microsoft::Attention com.microsoft::MultiHeadAttention com.microsoft::GroupQueryAttention
    RotaryEmbedding com.microsoft::RotaryEmbedding
    RMSNormalization SimplifiedLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization
"""
_EQUIVALENT_FUSED = {op: frozenset(line.split()) for line in _FUSED.splitlines() for op in line.split()}


class Cost(NamedTuple):
    """Costs are compared field by field, and less is better. A caller fills in the fields that its choice affects.

    No field falls as nodes are added, so a candidate can be abandoned as soon as it costs more than the best.
    """

    stuck: int = 0  # nodes that cannot be written for the opset at all
    unmet: int = 0  # effects, summed over the releases where they keep the target from being met
    harmed: int = 0  # releases that end up worse than they began
    unusable: int = 0  # releases where the model fails or is wrong
    refusing: int = 0  # releases that refuse the opset itself, and so report no faults of nodes
    overshoot: int = 0  # how far the opset has risen, if some refuse it
    faults: int = 0  # effects, summed over the nodes and the releases
    lossy: int = 0  # rewrites that need --allow-lossy
    transfers: int = 0  # between host and device
    unfused: int = 0  # fused kernels that are lost
    added: int = 0  # nodes
    distance: int = 0  # from the model's own opset


def is_worse_anywhere(after: Mapping[Release, Effect], before: Mapping[Release, Effect]) -> bool:
    """A lower cost does not justify a change that makes any release worse off."""
    return any(effect > before.get(release, Effect.HINT) for release, effect in after.items())


def harm(before: list[Problem], after: list[Problem], target: Target) -> str | None:
    """The message of a problem that makes a target release worse off than before, or leaves more nodes on the CPU."""
    was, stranded_more = worst_effects(before), _stranded(after) - _stranded(before)
    for problem in after:
        affected = problem.releases & target.releases
        is_stranding = problem.effect == Effect.STRANDED
        strands_more = is_stranding and any(stranded_more[r] and was.get(r) == Effect.STRANDED for r in affected)
        if strands_more or is_worse_anywhere(dict.fromkeys(affected, problem.effect), was):
            return problem.message
    return None


def _stranded(problems: list[Problem]) -> Counter[Release]:
    return Counter(release for p in problems if p.effect == Effect.STRANDED for release in p.releases)


def is_fused(node: ir.Node) -> bool:
    return op_name(node) in _EQUIVALENT_FUSED


def loses_fusion(node: ir.Node, replacement: Iterable[ir.Node]) -> bool:
    return is_fused(node) and _EQUIVALENT_FUSED[op_name(node)].isdisjoint(map(op_name, replacement))


def read_backs(replacement: Iterable[ir.Node], opset: int, target: Target) -> int:
    """Count the values that the replacement computes from data on the device, and that a kernel needs on the host.

    Copies to the device do not count, since the placement stage removes them.
    """
    if not any(runtime.fallback for runtime in target.runtimes):
        return 0
    return len(
        {
            value
            for node in replacement
            for slot in _host_inputs(signature_of(node, opset), target.releases)
            for value in node.inputs[slot : slot + 1]
            if _drafted_producer(value) and _follows_from_data(value)
        }
    )


@cache
def _host_inputs(signature: Signature, releases: frozenset[Release]) -> frozenset[int]:
    return frozenset(slot for r in releases for slot in RUNTIMES[r.runtime].host_inputs(signature, r.version))


def _drafted_producer(value: ir.Value | None) -> ir.Node | None:
    """The node that computes a value, if that node is in a draft and not yet in the model."""
    source = value.producer() if value else None
    return source if source and source.graph is None else None


def _follows_from_data(value: ir.Value | None) -> bool:
    pending, seen = [value], {value, None}
    while pending:
        if source := _drafted_producer(current := pending.pop()):
            unseen = set() if source.op_type in ASK_FOR_SIZES else set(source.inputs) - seen
            pending += unseen
            seen |= unseen
        elif current and stored_tensor(current) is None and is_data(current):
            return True
    return False
