"""Faults of GroupQueryAttentionFusion, which packs the three projections and absorbs the RotaryEmbedding nodes."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, op_name
from onnxfix.graph.chains import ELIMINATED
from onnxfix.legality.conditions.operands import fixed
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk, is_model_input
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.quirks.contrib_attention import GROUP_QUERY
from onnxfix.runtimes.ort.releases import releases

_REWRITTEN_INPUTS = 9  # the fusion sets this many inputs of the GroupQueryAttention
_IGNORES_POSITIONS = releases("cuda", first="1.22", last="1.28")
_NEEDS_HEAD_SIZE = releases("cuda", first="1.22", last="1.29")


def _source(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value else None
    if node is not None and op_name(node) in ELIMINATED:
        return _source(node.inputs[0], *op_types)
    return node if node is not None and node.op_type in op_types else None


def _fused_rotations(attention: ir.Node) -> list[ir.Node]:
    """The RotaryEmbedding nodes of the queries and of the keys; none if the fusion does not match."""
    rotations = [node for value in attention.inputs[:2] if (node := _source(value, "RotaryEmbedding"))]
    projected = [*(rotation.inputs[0] for rotation in rotations), attention.inputs[2]]
    is_match = len(rotations) == 2 and all(_source(value, "MatMul", "MatMulNBits") for value in projected)
    return rotations if is_match and not attribute(attention, "do_rotary") else []


def _is_fused_into_invalid_node(attention: ir.Node) -> frozenset[Release] | bool:
    if not _fused_rotations(attention):
        return False
    if fixed(attention, 3, 3) is None:
        return _NEEDS_HEAD_SIZE
    return len(attention.inputs) > _REWRITTEN_INPUTS and _IGNORES_POSITIONS


def _loses_rotation(attention: ir.Node) -> bool:
    return any(attribute(node, "interleaved") or is_model_input(node.inputs[1]) for node in _fused_rotations(attention))


def _example(head_size: str) -> Example:
    return Example(
        17,
        f"""(float16[1, 4, 32] x, float16[1, 1, 4, {head_size}] past, int64[1, 4] at) => (y)
        <float16[32, 32] wq, float16[32, 16] wk, float16[32, 16] wv, float16[16, 8] angles> {{
        h = Tanh(x) q = MatMul(h, wq) k = MatMul(h, wk) v = MatMul(h, wv)
        rq = com.microsoft.RotaryEmbedding(q, at, angles, angles)
        rk = com.microsoft.RotaryEmbedding(k, at, angles, angles)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
        rq, rk, v, past, past, last, total) }}""",
        last=np.array([3], np.int32),
        total=np.int32(4),
        d=16,
    )


QUIRKS = [
    Quirk(
        GROUP_QUERY,
        "the optimizer packs the projections wrongly if the cache declares no head size, or there are over 9 inputs",
        Effect.FAILS,
        _NEEDS_HEAD_SIZE,
        _is_fused_into_invalid_node,
        "The sum of input arg count is not equal to size of input defs",
        OPTIMIZER_BUG,
        example=_example("d"),
    ),
    Quirk(
        GROUP_QUERY,
        "the optimizer moves RotaryEmbedding into GroupQueryAttention without its position_ids and interleaving",
        Effect.WRONG,
        _IGNORES_POSITIONS,
        _loses_rotation,
        kind=OPTIMIZER_BUG,
        example=_example("16"),
        basis=Basis.SOURCE,
    ),
]
