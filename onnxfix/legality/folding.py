"""Predicts constant folding: which nodes a runtime computes once, at load.

Placement relies on this, so a node counts only if it is certain to fold. Optimizer quirks use `graph/folded.py`.
"""

from collections.abc import Iterable
from functools import cache

import onnx_ir as ir

from onnxfix.graph import stored_tensor
from onnxfix.graph.folded import is_repeatable
from onnxfix.legality.validity import signature_of
from onnxfix.runtimes import Release
from onnxfix.runtimes.registry import RUNTIMES, all_releases, reference_runtime
from onnxfix.signatures import Signature

_FOLDED = "onnxfix.folded"


@cache
def folding_releases(signature: Signature) -> frozenset[Release]:
    return frozenset(r for r in all_releases() if RUNTIMES[r.runtime].folds(signature, r.version))


def is_folded(node: ir.Node) -> bool:
    pending = [node]
    while pending:
        current = pending[-1]
        operands = [value for value in current.inputs if value is not None and stored_tensor(value) is None]
        producers = [value.producer() for value in operands]
        if any(p is None or p.meta.data.get(_FOLDED) is False for p in producers) or not _can_fold(current):
            for dependant in pending:
                dependant.meta[_FOLDED] = False
            return False
        current.meta[_FOLDED] = True  # provisional; this also stops the walk at a cycle
        if unseen := next((p for p in producers if p is not None and _FOLDED not in p.meta), None):
            pending.append(unseen)
        else:
            pending.pop()
    return True


def forget(nodes: Iterable[ir.Node]) -> None:
    """Clear the cached answers, since a rewrite upstream can change whether a node is constant."""
    for node in nodes:
        node.meta.data.pop(_FOLDED, None)


def _can_fold(node: ir.Node) -> bool:
    if not is_repeatable(node):
        return False
    signature = signature_of(node, node.version or 1)
    is_plain = all(name is not None and "(" not in name for name in signature.outputs)
    # A float16 node upstream may lack the CPU kernel that folding needs in some release.
    has_kernel = _folds_in_newest_reference(signature)
    return is_plain and has_kernel and (node.op_type == "Cast" or "float16" not in signature.inputs)


@cache
def _folds_in_newest_reference(signature: Signature) -> bool:
    return reference_runtime().folds(signature, reference_runtime().versions[-1])


def is_known_at_load(value: ir.Value | None) -> bool:
    """Whether the value is already a constant when the runtime constructs its kernels."""
    producer = value.producer() if value else None
    return stored_tensor(value) is not None or (producer is not None and is_folded(producer))
