"""What a legal replacement still costs at run time."""

from collections.abc import Iterable
from functools import cache

import onnx_ir as ir

from onnxfix.graph import op_name, stored_tensor
from onnxfix.graph.nodes import ASK_FOR_SIZES
from onnxfix.tables import Signature
from onnxfix.targets import PROVIDERS, Runtime, Target
from onnxfix.targets.ort.placement import is_data
from onnxfix.targets.validity import signature_of

# The operators of one line do the same work in one kernel, so each can stand for another at no loss.
_FUSED = """
    Attention com.microsoft::Attention com.microsoft::MultiHeadAttention com.microsoft::GroupQueryAttention
    RotaryEmbedding com.microsoft::RotaryEmbedding
    RMSNormalization SimplifiedLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization
"""
_PEERS = {op: frozenset(line.split()) for line in _FUSED.splitlines() for op in line.split()}


def is_fused(node: ir.Node) -> bool:
    return op_name(node) in _PEERS


def loses_fusion(node: ir.Node, replacement: Iterable[ir.Node]) -> bool:
    return is_fused(node) and _PEERS[op_name(node)].isdisjoint(map(op_name, replacement))


def read_backs(replacement: Iterable[ir.Node], opset: int, target: Target) -> int:
    """The values that it computes from data on the device, and that a kernel then wants on the host.

    Copies to the device do not count, since the placement stage removes them.
    """
    if not any(provider.fallback for provider in target.providers):
        return 0
    return len(
        {
            value
            for node in replacement
            for slot in _pinned_inputs(signature_of(node, opset), target.runtimes)
            for value in node.inputs[slot : slot + 1]
            if _drafter(value) and _follows_from_data(value)
        }
    )


@cache
def _pinned_inputs(signature: Signature, runtimes: frozenset[Runtime]) -> frozenset[int]:
    kernels = (PROVIDERS[r.provider].kernel(signature, r.release) for r in runtimes if PROVIDERS[r.provider].fallback)
    return frozenset(slot for kernel in kernels if kernel for slot in kernel.pinned_inputs)


def _drafter(value: ir.Value | None) -> ir.Node | None:
    """The node that computes it, unless that is in the model already."""
    source = value.producer() if value else None
    return source if source and source.graph is None else None


def _follows_from_data(value: ir.Value | None) -> bool:
    pending, seen = [value], {value, None}
    while pending:
        if source := _drafter(current := pending.pop()):
            unseen = set() if source.op_type in ASK_FOR_SIZES else set(source.inputs) - seen
            pending += unseen
            seen |= unseen
        elif current and stored_tensor(current) is None and is_data(current):
            return True
    return False
