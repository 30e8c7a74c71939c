"""The repairs, grouped by cause. A pass for single nodes is found by itself; any other has its place in `STAGES`."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache

from onnxfix.rewrite import Pass, Stage, Staged, Step
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.steps import Steps

STAGES = {
    Stage.STRUCTURE: """
        complete-header
        drop-phantom-inputs
        rename-duplicate-nodes
        rename-duplicate-values
        drop-repeated-definitions
        rewrite-storage
        respell-for-checker
        freeze-initializers
        rename-shadowing-values
        reconnect-subgraph-results
        match-input-defaults
        copy-returned-values
        sort-nodes
        name-missing-values
        add-missing-imports
        drop-broken-unused-functions
    """,
    Stage.TYPES: """
        drop-spelled-out-defaults
        function-opsets
        inline-shape-tensors
        standardize-vendor-operators
        standardize-fills
        respell-for-opset
        cast-mismatched-types
        correct-declarations
        declare-loop-counters
        correct-map-declarations
        drop-outer-declarations
        reshape-operands
        align-channel-parameters
        name-impossible-shapes
        name-sizes-apart
    """,
    Stage.PATTERNS: """
        unpack-nchwc
        restore-float16
        slice-instead-of-sequence
        spell-out-sequence
        always-squeeze
        state-loop-condition
        symmetric-quantizers
        unsigned-weights
        widen-inner-tensors
    """,
    # Here the planner chooses an opset, and single nodes are rewritten.
    Stage.TIDY: """
        merge-casts
        cancel-transposes
        merge-reshapes
        declare-scan-ranks
        protect-wrapping-casts
        separate-scopes
        name-branches-apart
        forget-example-sizes
    """,
    Stage.PLACEMENT: """
        bypass-absent-type
        keep-sizes-on-host
        fold-known-sizes
        slice-instead-of-gather
        bring-sizes-to-device
    """,
    Stage.HEADER: """
        rename-overloads
        opset-imports
        ir-version
    """,
}


@cache
def built_in() -> Catalog:
    members = list({id(member): member for member in _members()}.values())
    staged = {member.name: member for member in members if isinstance(member, Staged)}
    stages = {stage: tuple(map(staged.pop, names.split())) for stage, names in STAGES.items()}
    assert not staged, f"STAGES lacks {', '.join(staged)}"
    node_passes = tuple(member for member in members if isinstance(member, Pass))
    return Catalog(node_passes, stages, Steps(member for member in members if isinstance(member, Step)))


def _members() -> Iterator[object]:
    for found in pkgutil.walk_packages(__path__, f"{__name__}."):
        module = importlib.import_module(found.name)
        yield from vars(module).values()
        yield from getattr(module, "STEPS", ())
