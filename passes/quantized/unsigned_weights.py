"""Converts int8 weights to uint8 where the CPU's product of uint8 by int8 can saturate."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, dims, label, stored_tensor
from onnxfix.graph.chains import barrier
from onnxfix.graph.editor import FIRST_IR_WITH_PLAIN_INITIALIZERS
from onnxfix.graph.nodes import detach
from onnxfix.legality import Effect, Release, check
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.conditions.saturation import Signed, saturating_operands
from onnxfix.legality.kinds import SATURATION
from onnxfix.legality.problems import worst_effects
from onnxfix.passes.quantized.scaling import as_unsigned
from onnxfix.rewrite import Context, Defect, Unsupported, repairs

_UNFUSED = "Put a copy behind the int8 weights, which another target needs. The CPU then runs the layer in floats."


@repairs
def unsigned_weights(context: Context) -> Iterator[Defect]:
    """Store the int8 weights as uint8 around 128, which is exact.

    Without VNNI, x86 processors add two products of uint8 by int8 in 16 bits, so weights beyond 64 can give wrong
    answers. Products of uint8 by uint8 are exact everywhere, and slower. Where another target takes only int8, the
    weights stay, and a copy keeps the CPU from fusing their layer.
    """
    shifted: dict[ir.Value, ir.Value] = {}
    for node, _ in check.of_kind(SATURATION, context.model, context.target):
        # Check again with placement: a GPU runtime has the fault too if this node falls back to the CPU.
        found = check.problems(node, context.editor.opset, context.target)
        for problem in (problem for problem in found if problem.kind == SATURATION):
            signed = saturating_operands(node)
            if signed[0].reader is not node and _must_stay_signed(context, signed[0]):
                yield Defect(problem, label(node), partial(_prevent_fusion, context, node), description=_UNFUSED)
            else:
                yield Defect(problem, label(node), partial(_shift_to_uint8, context, signed, shifted))


def _shift_to_uint8(context: Context, signed: list[Signed], shifted: dict[ir.Value, ir.Value]) -> None:
    editor = context.editor
    for one in signed:
        op, node = Builder(editor.opset), one.reader
        given = _operands(op, one)
        node.resize_inputs(max(len(node.inputs), one.zero_point + 1))
        for position, old in given.items():
            new = shifted.get(old) or as_unsigned(op, old)
            if stored_tensor(old) is None:
                editor.insert(op.take(), before=node)
            elif old.graph is not None and context.model.ir_version >= FIRST_IR_WITH_PLAIN_INITIALIZERS:
                # Put the new initializer in the old one's graph, so that readers in every subgraph can share it.
                if new.graph is None:
                    new.name = editor.fresh_name(f"{old.name}_uint8")
                    old.graph.register_initializer(new)
                shifted[old] = new
            editor.set_input(node, position, new)


def _operands(op: Builder, signed: Signed) -> dict[int, ir.Value]:
    """The codes and their zero point, by position. A zero point that is left out is 0."""
    node, zero_point = signed.reader, operand(signed.reader, signed.zero_point)
    if zero_point is None:
        shape = dims(node.inputs[1]) if node.op_type == "DequantizeLinear" else ()
        sizes = tuple(size for size in shape or () if isinstance(size, int))
        if sizes != shape:
            raise Unsupported("its scale has no fixed shape")
        zero_point = op.const(np.zeros(sizes, np.int8))
    codes = node.inputs[signed.codes]
    assert codes is not None
    return {signed.codes: codes, signed.zero_point: zero_point}


def _must_stay_signed(context: Context, signed: Signed) -> bool:
    """Whether making this DequantizeLinear read uint8 would cause a worse problem on one of the target's releases."""

    def effects(nodes: list[ir.Node]) -> dict[Release, Effect]:
        found = (problem for node in nodes for problem in check.problems(node, op.opset, context.target))
        return worst_effects(problem.within(context.target.releases) for problem in found)

    op, node = Builder(context.editor.opset), signed.reader
    try:
        codes, zero_point = (as_unsigned(op, value) for value in _operands(op, signed).values())
    except Unsupported:
        return True
    op.like(node, [codes, node.inputs[1], zero_point])
    before, after = effects([node]), effects(drafted := op.take())
    detach(drafted)
    return any(effect > before.get(release, Effect.HINT) for release, effect in after.items())


def _prevent_fusion(context: Context, layer: ir.Node) -> None:
    op = Builder(context.editor.opset)
    assert layer.inputs[1] is not None
    copy = barrier(op, layer.inputs[1])
    context.editor.insert(op.take(), before=layer)
    context.editor.set_input(layer, 1, copy)
