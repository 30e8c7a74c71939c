"""Helpers that the attention passes share, and a cleanup of the Reshapes that they emit.

Heads are laid out as (batch, heads, sequence, head size).
"""

import math

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    attribute,
    constant,
    dim,
    inputs,
    need_dtype,
    op_name,
    origin,
    rank,
    same_size,
)
from onnxfix.graph.terms import Size, Term, const, size
from onnxfix.passes.unfuse.matmul import scaled_product
from onnxfix.rewrite import Context, Unsupported, tidies

SWAP_HEADS_AND_SEQUENCE = (0, 2, 1, 3)


def unflatten(op: Builder, x: ir.Value, heads: int | None) -> ir.Value:
    """From (batch, sequence, hidden) to (batch, sequence, heads, head size)."""
    if not heads or heads < 0:
        raise Unsupported("it does not say how many heads it has")
    hidden = dim(x, 2)
    if isinstance(hidden, int) and hidden % heads:
        raise Unsupported(f"its hidden size {hidden} does not divide into {heads} heads")
    return Term(op, x).regrouped(2, [heads, size(op, x, 2) // heads]).value


def flatten(op: Builder, x: ir.Value) -> ir.Value:
    """From (batch, sequence, heads, head size) to (batch, sequence, hidden)."""
    return Term(op, x).regrouped(2, [size(op, x, 2) * size(op, x, 3)]).value


def split_heads(op: Builder, x: ir.Value, heads: int | None) -> ir.Value:
    return op.Transpose(unflatten(op, x, heads), perm=SWAP_HEADS_AND_SEQUENCE)


def merge_heads(op: Builder, x: ir.Value) -> ir.Value:
    return flatten(op, op.Transpose(x, perm=SWAP_HEADS_AND_SEQUENCE))


def append_to_cache(op: Builder, past: ir.Value | None, new: ir.Value) -> ir.Value:
    """The cache with this step's keys or values appended."""
    return new if past is None else op.Concat(past, new, axis=2)


def for_each_head(op: Builder, shared: ir.Value, query: ir.Value) -> ir.Value:
    """Keys or values, each repeated for the neighbouring query heads that share it."""
    kv_heads, query_heads = dim(shared, 1), dim(query, 1)
    if kv_heads == 1 or same_size(kv_heads, query_heads):
        return shared
    if isinstance(kv_heads, int) and isinstance(query_heads, int):
        if query_heads % kv_heads:
            raise Unsupported(f"its {query_heads} query heads do not divide among {kv_heads} key heads")
        return op.Gather(shared, np.arange(query_heads, dtype=np.int64) // (query_heads // kv_heads), axis=1)
    group = size(op, query, 1) // size(op, shared, 1)
    return op.Gather(shared, op.Div(indices(op, query, 1), group), axis=1)


def scores(op: Builder, query: ir.Value, key: ir.Value, scale: float | None) -> ir.Value:
    key = op.Transpose(for_each_head(op, key, query), perm=[0, 1, 3, 2])
    width = dim(query, 3) if isinstance(dim(query, 3), int) else dim(key, 2)
    if scale is not None:
        return scaled_product(op, query, key, scale)
    if isinstance(width, int):
        return scaled_product(op, query, key, 1 / math.sqrt(width))
    dtype = need_dtype(query)
    root = op.Sqrt(const(op, size(op, query, 3), dtype if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT))
    return op.MatMul(op.Div(query, op.cast(root, dtype)), key)


def capped(op: Builder, logits: ir.Value, softcap: float) -> ir.Value:
    return op.Mul(op.Tanh(op.Div(logits, softcap)), softcap) if softcap > 0 else logits


def indices(op: Builder, x: ir.Value, axis: int) -> ir.Value:
    """The positions 0, 1, 2, ... of an axis of `x`."""
    return op.Range(0, size(op, x, axis), 1)


def query_positions(op: Builder, query: ir.Value, offset: "ir.Value | Size | None") -> ir.Value:
    """The position of each query plus `offset`, as a column. `offset` is a scalar, or comes from `per_batch`."""
    column = op.Unsqueeze(indices(op, query, 2), [1])
    return column if offset is None else op.Add(column, offset)


def per_batch(op: Builder, lengths: ir.Value) -> ir.Value:
    """One integer for each batch entry, shaped to broadcast against the scores."""
    return op.Reshape(op.cast(lengths, ir.DataType.INT64), [-1, 1, 1, 1])


def additive_mask(op: Builder, masked: ir.Value, amount: float, like: ir.Value) -> ir.Value:
    """A tensor in the type of `like`, with `amount` where a key is masked and 0 elsewhere."""
    dtype = need_dtype(like)
    if math.isfinite(amount):
        amount = max(amount, float(dtype.min))
    return op.Where(masked, op.const(amount, dtype), op.const(0, dtype))


@tidies
def merge_reshapes(context: Context) -> None:
    """Split or merge heads in one step, where a rewrite undoes or redoes what the node before it did.

    Fused kernels take (batch, sequence, hidden) tensors, so each rewritten node gets Reshapes of its own. In a small
    model, those take as long as the kernels.
    """
    for node in context.editor.nodes("Reshape"):
        if not origin(node) or attribute(node, "allowzero"):
            continue
        (x, shape), (y,) = inputs(node, 2), node.outputs
        if (sizes := constant(shape)) is None or sizes[:2].tolist() != [0, 0] or not sizes[2:].all():
            continue
        while (first := x.producer()) and op_name(first) == "Reshape" and _share_axes(first.inputs[0], x, 2):
            context.editor.set_input(node, 0, x := first.inputs[0])
        if rank(x) == sizes.size and _share_axes(x, y, sizes.size) and -1 not in sizes:  # -1 fails on an empty tensor
            context.editor.bypass(node, x)


def _share_axes(left: ir.Value | None, right: ir.Value, count: int) -> bool:
    return all(same_size(dim(left, axis), dim(right, axis)) for axis in range(count))
