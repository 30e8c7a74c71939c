"""Faults of the optimizer when it merges a Pad into a pool, or moves a Transpose across a Pad or Resize."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, op_name, rank
from onnxfix.graph.chains import Match, producers, reachable, readers
from onnxfix.graph.folded import folded_constant, idle_input, is_constant, producer
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import FusionQuirk, Quirk
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.quirks import FUSES_OPSET_21
from onnxfix.runtimes.ort.releases import ORT, releases

_NEVER_NEGATIVE = frozenset("Abs Exp HardSigmoid Relu Sigmoid Softmax Softplus".split())
_HOLDS_TRANSPOSE_BACK = frozenset("Conv ConvTranspose Einsum Expand Flatten Gather Gemm MatMul Reshape".split())


def _zero_padding(pad: ir.Node) -> list[int | None] | None:
    """What a Pad that the fusion accepts adds at each end of the spatial axes; None for amounts that are unknown."""
    if attribute(pad, "mode", "constant") != "constant" or attribute(pad, "value") or any(pad.inputs[3:]):
        return None
    if len(pad.inputs) > 2 and (fill := folded_constant(pad.inputs[2])) is not None and any(fill.tobytes()):
        return None  # the fusion compares bytes, so -0.0 does not count as zero
    known = folded_constant(pad.inputs[1]) if len(pad.inputs) > 1 else np.array(attribute(pad, "pads", []))
    if known is None:  # ONNX Runtime folds more than onnxfix does
        return [None] if is_constant(pad.inputs[1]) else None
    if known.size % 2 or not known.any():
        return None
    ends = known.reshape(2, -1)
    return None if ends[:, :2].any() or (ends < 0).any() else list(ends[:, 2:].ravel())


def _merges_pad(match: Match) -> frozenset[Release]:
    pad, *casts, pool = match.nodes
    if _zero_padding(pad) is None or attribute(pool, "auto_pad", "NOTSET") != "NOTSET" or len(pool.outputs) > 1:
        return frozenset()
    own, is_max = attribute(pool, "pads", []), pool.op_type == "MaxPool"
    first = "1.17" if is_max and not any(_changes_type(node) for node in casts) else "1.19"
    first = FUSES_OPSET_21 if (pad.version or 1) >= 21 else first if own else "1.20"
    # From 1.21 on, an AveragePool is fused only if it can count all its padding.
    return releases(
        first=first, last="1.31" if is_max or attribute(pool, "count_include_pad") or not any(own) else "1.20"
    )


def _pads_beyond_the_kernel(match: Match) -> bool:
    added, pool = _zero_padding(match[0]) or [], match[-1]
    sides = zip(
        added, attribute(pool, "pads") or [0] * len(added), attribute(pool, "kernel_shape", []) * 2, strict=False
    )
    return any((more or 0) + before >= kernel for more, before, kernel in sides)


def _loses_the_zeros(match: Match) -> frozenset[Release]:
    pool = match[-1]
    if attribute(pool, "ceil_mode") or (pool.op_type == "MaxPool" and _may_be_negative(match[0].inputs[0])):
        return ORT
    return frozenset() if pool.op_type == "MaxPool" or attribute(pool, "count_include_pad") else releases(last="1.20")


def _changes_type(node: ir.Node) -> bool:
    return node.inputs[0] is not None and node.inputs[0].dtype != node.outputs[0].dtype


def _may_be_negative(value: ir.Value | None) -> bool:
    node = producer(value)
    if node is None:
        return True
    if op_name(node) == "Clip":
        low = folded_constant(node.inputs[1]) if len(node.inputs) > 1 else attribute(node, "min")
        return low is None or bool(np.any(low < 0))
    activation = attribute(node, "activation") if node.op_type == "FusedConv" else op_name(node)
    return activation not in _NEVER_NEGATIVE


def _names_axes_between_transposes(node: ir.Node) -> bool:
    """The optimizer moves a Transpose only where it expects another Transpose to cancel it."""
    if node.op_type == "Resize":  # with a kept aspect ratio, the other axes cannot be listed
        names_axes = attribute(node, "axes") and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    else:
        names_axes = any(node.inputs[3:])
    if not names_axes or rank(node.inputs[0]) is None:
        return False
    before = reachable(
        node, producers, lambda other: other.op_type not in _HOLDS_TRANSPOSE_BACK or bool(idle_input(other))
    )
    after = reachable(node, readers, lambda other: True)
    return all(any(other.op_type == "Transpose" for other in side) for side in (before, after))


QUIRKS = [
    FusionQuirk(
        "Pad Cast* MaxPool|AveragePool",
        "the optimizer merges a Pad into a pool, which takes no padding as wide as its kernel",
        Effect.FAILS,
        releases(first="1.17", last="1.31"),
        lambda match: _pads_beyond_the_kernel(match) and _merges_pad(match),
        "Pad should be smaller than kernel",
        example=Example(
            13,
            "(float[1, 1, 4, 4] x) => (y)"
            " { p = Pad(x, pads) y = MaxPool<kernel_shape = [2, 2], pads = [0, 0, 0, 0]>(p) }",
            pads=[0, 0, 2, 2] * 2,
        ),
    ),
    FusionQuirk(
        "Pad Cast* MaxPool|AveragePool",
        "the optimizer merges a Pad into a pool, whose padding is not zeros",
        Effect.WRONG,
        releases(first="1.17", last="1.31"),
        lambda match: not _pads_beyond_the_kernel(match) and _merges_pad(match) & _loses_the_zeros(match),
        example=Example(
            13,
            "(float[1, 1, 4, 4] x) => (y)"
            " { p = Pad(x, pads) y = MaxPool<kernel_shape = [2, 2], pads = [0, 0, 0, 0]>(p) }",
            pads=[0, 0, 1, 1] * 2,
        ),
    ),
    Quirk(
        "Pad Resize",
        "the optimizer may move a Transpose across a Pad or Resize without regard to its axes",
        Effect.FAILS,
        ORT,
        _names_axes_between_transposes,
        "indices element out of data bounds",
        OPTIMIZER_BUG,
        example=Example(
            18,
            "(float[1, 4, 5, 3] x) => (y)"
            ' { t = Transpose<perm = [0, 3, 1, 2]>(x) p = Pad(t, pads, "", axes)'
            " y = Transpose<perm = [0, 2, 3, 1]>(p) }",
            pads=[1, 2],
            axes=[2],
        ),
    ),
]
