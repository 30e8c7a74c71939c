"""The repairs, grouped by cause. A pass for single nodes is found by itself; any other has its place in `STAGES`."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache

from onnxfix.rewrite import Pass, Stage, Staged, Step
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.opset_steps import Steps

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
        inline-functions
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
        convert-to-float16
        name-dynamic-sizes
        accept-rounding
    """,
    Stage.PATTERNS: """
        unpack-nchwc
        fold-constants
        fuse-gelu
        restore-float16
        scatter-by-counting
        select-at-fixed-size
        count-while-loop
        stack-loop-results
        slice-instead-of-sequence
        spell-out-sequence
        always-squeeze
        state-loop-condition
        symmetric-quantizers
        unsigned-weights
        widen-inner-tensors
        keep-in-float32
        restate-shapes
        copy-shared-constants
        scale-into-float16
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
        compute-empty-outputs
        name-nameless-nodes
        embed-weights
        rename-overloads
        opset-imports
        ir-version
    """,
}

# Of two passes that cure a node equally well, the one that is tried first is kept. These come before their peers.
PREFERRED = """
    respell-defaults
    add-input-zero-point change-element-type clip-by-extremes fill-empty-batch crop-conv-transpose einsum-by-matmul
    explicit-conv-pads extreme-by-comparison gather-elements-by-position gather-nd-by-position integer-sign-by-sub
    work-along-another-axis list-empty-parts reduce-nothing remainder-by-division size-by-shape slice-before-expand
    slice-by-gather no-sensible-rewrite round-sampling-grid scatter-logical-extreme compute-in-float64
    conv-transpose-by-conv ungroup-conv use-positive-axis log-sum-exp-by-shift sum-by-accumulation
    flatten-norm-weights join-in-pairs narrow-int64 broadcast-beforehand sort-squeezed-axes stop-transposes
"""


@cache
def built_in() -> Catalog:
    members = list({id(member): member for member in _members()}.values())
    staged = {member.name: member for member in members if isinstance(member, Staged)}
    stages = {stage: tuple(map(staged.pop, names.split())) for stage, names in STAGES.items()}
    assert not staged, f"STAGES lacks {', '.join(staged)}"
    rank = {name: index for index, name in enumerate(PREFERRED.split())}
    found = [member for member in members if isinstance(member, Pass)]
    assert rank.keys() <= {one.name for one in found}, "PREFERRED names a pass that does not exist"
    node_passes = tuple(sorted(found, key=lambda one: rank.get(one.name, len(rank))))
    return Catalog(node_passes, stages, Steps(member for member in members if isinstance(member, Step)))


def _members() -> Iterator[object]:
    for found in pkgutil.walk_packages(__path__, f"{__name__}."):
        module = importlib.import_module(found.name)
        yield from vars(module).values()
        yield from getattr(module, "STEPS", ())
