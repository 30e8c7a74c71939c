"""Pads, and a Resize, that the optimizer of some releases gets wrong. Every range was measured release by release."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, attribute, constant, inputs, label, op_name, rank
from onnxfix.graph.nodes import release
from onnxfix.graph.values import contents
from onnxfix.passes.structure.chains import ELIMINATED, FUSED_AGAIN, chain, nodes_of, shield
from onnxfix.passes.versions.padding import pads_of_every_axis
from onnxfix.passes.versions.sampling import operands_of_every_axis
from onnxfix.rewrite import Context, Defect, Stage, repairs
from onnxfix.targets import ORT, Effect, Problem, runtimes

_NEVER_NEGATIVE = frozenset("Abs Exp HardSigmoid Relu Sigmoid Softmax Softplus".split())
_HOLDS_TRANSPOSE_BACK = frozenset("Conv ConvTranspose Einsum Expand Flatten Gather Gemm MatMul Reshape".split())
_IGNORED_AXES = Problem(
    "optimizer-bug",
    "the optimizer may move a Transpose across a Pad or Resize without regard to its axes",
    runtimes=ORT,
    error="indices element out of data bounds",
)


@repairs(Stage.PATTERNS, order=1)
def shield_pad_from_pooling(context: Context) -> Iterator[Defect]:
    """Put a copy between the Pad and the pooling, so that the optimizer does not merge them.

    PadFusion moves a Pad's zeros into the pooling's own padding, which is not zeros: MaxPool ignores it (1.17 to
    1.31), and AveragePool leaves it out of the average (1.19 and 1.20). With `ceil_mode` the last window changes too,
    and padding as wide as the kernel keeps the model from loading.
    """
    for pad in nodes_of(context, "Pad"):
        *between, pool = chain(pad, (*ELIMINATED, "Cast"))
        if op_name(pool) in ("MaxPool", "AveragePool") and (problem := _pad_fusion_problem(pad, between, pool)):
            yield Defect(problem, label(pad), partial(shield, context.editor, pool))


@repairs(Stage.PATTERNS)
def list_every_axis(context: Context) -> Iterator[Defect]:
    """List the pads, scales or sizes of every axis, in place of `axes`.

    Where it expects to save a Transpose, the optimizer of every release moves one across a Pad or Resize, and permutes
    those as if they were for all axes.
    """
    transposed: set[ir.Value | None] = set()
    behind: list[ir.Node] = []  # the Pads and Resizes that a Transpose can reach
    between = 0  # how many of them have another Transpose after them, to cancel it
    for node in all_nodes(context.model.graph):
        if node.op_type == "Transpose":
            transposed.update(node.outputs)
            between = len(behind)
        elif node.op_type not in _HOLDS_TRANSPOSE_BACK and not transposed.isdisjoint(node.inputs):
            transposed.update(node.outputs)
            if _names_axes(node) and rank(node.inputs[0]) is not None:
                behind.append(node)
    for node in behind[:between]:
        yield Defect(_IGNORED_AXES, label(node), partial(_drop_axes, context.editor, node))


def _names_axes(node: ir.Node) -> bool:
    if op_name(node) == "Resize":  # with a kept aspect ratio, the other axes cannot be listed
        return bool(attribute(node, "axes")) and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    return op_name(node) == "Pad" and any(node.inputs[3:])


def _zero_padding(pad: ir.Node) -> list[int | None] | None:
    """What a Pad that the fusion accepts adds at each end of the spatial axes; None for amounts that are unknown."""
    if attribute(pad, "mode", "constant") != "constant" or attribute(pad, "value") or any(pad.inputs[3:]):
        return None
    if len(pad.inputs) > 2 and (fill := constant(pad.inputs[2])) is not None and any(fill.tobytes()):
        return None  # the fusion compares bytes, so -0.0 is no zero
    known = contents(pad.inputs[1]) if len(pad.inputs) > 1 else np.array(attribute(pad, "pads", []))
    if known is None:  # ONNX Runtime folds more than onnxfix does
        return None if pad.inputs[1] is None or pad.inputs[1].is_graph_input() else [None]
    if known.dtype == object or known.size % 2 or not known.any():
        return None
    ends = known.reshape(2, -1)
    return None if ends[:, :2].any() or (ends < 0).any() else list(ends[:, 2:].ravel())


def _pad_fusion_problem(pad: ir.Node, between: list[ir.Node], pool: ir.Node) -> Problem | None:
    added = _zero_padding(pad)
    if added is None or attribute(pool, "auto_pad", "NOTSET") != "NOTSET" or len(pool.outputs) > 1:
        return None
    own, is_max = attribute(pool, "pads", []), pool.op_type == "MaxPool"
    first = "1.17" if is_max and not any(_changes_type(node) for node in between) else "1.19"
    first = FUSED_AGAIN if (pad.version or 1) >= 21 else first if own else "1.20"
    # From 1.21 on, an AveragePool is fused only if it can count all its padding.
    counts_padding = bool(attribute(pool, "count_include_pad"))
    last = "1.31" if is_max or counts_padding or not any(own) else "1.20"

    def problem(effect: Effect, until: str, error: str = "") -> Problem:
        message = f"the optimizer merges a Pad into {pool.op_type}, whose padding is not zeros"
        return Problem("optimizer-bug", message, effect, runtimes(first=first, last=until), error)

    sides = zip(added, own or [0] * len(added), attribute(pool, "kernel_shape", []) * 2, strict=False)
    if any((more or 0) + before >= kernel for more, before, kernel in sides):
        return problem(Effect.FAILS, last, "Pad should be smaller than kernel")
    if attribute(pool, "ceil_mode") or (is_max and _may_be_negative(pad.inputs[0])):
        return problem(Effect.WRONG, last)
    return None if is_max or counts_padding else problem(Effect.WRONG, "1.20")


def _changes_type(node: ir.Node) -> bool:
    return node.inputs[0] is not None and node.inputs[0].dtype != node.outputs[0].dtype


def _may_be_negative(value: ir.Value | None) -> bool:
    producer = value.producer() if value else None
    if producer is None:
        return True
    if op_name(producer) == "Clip":
        low = constant(producer.inputs[1]) if len(producer.inputs) > 1 else attribute(producer, "min")
        return low is None or bool(np.any(low < 0))
    activation = attribute(producer, "activation") if producer.op_type == "FusedConv" else op_name(producer)
    return activation not in _NEVER_NEGATIVE


def _drop_axes(editor: Editor, node: ir.Node) -> None:
    op = Builder(node.version or editor.opset)
    x, _, filler, _ = inputs(node, 4)
    try:
        if node.op_type == "Pad":
            results = op.like(node, [x, pads_of_every_axis(op, node), filler])
        else:
            results = op.like(node, operands_of_every_axis(op, node), axes=None)
        editor.replace(node, op.draft(node, results))
    finally:
        release(op.take())
