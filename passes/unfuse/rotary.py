"""Decomposes the standard RotaryEmbedding, and converts ONNX Runtime's RotaryEmbedding to the standard one."""

import onnx_ir as ir

from onnxfix.graph import Builder, dim, inputs, need_dim, need_rank, options
from onnxfix.graph.terms import TO_THE_END, Term, size
from onnxfix.passes.unfuse import attention_heads
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("RotaryEmbedding", opset=23)
def decompose_rotary_embedding(op: Builder, node: ir.Node) -> ir.Value:
    """Write RotaryEmbedding as Slice, Mul, Add and Concat.

    It fires for a target that is older than the operator, and on the forms that its kernel refuses, such as angles that
    are broadcast over the batch.
    """
    x, cos, sin, position_ids = inputs(node, 4)
    given = options(node, interleaved=0, num_heads=0, rotary_embedding_dim=0)
    is_flat = need_rank(x) == 3
    if is_flat:
        x = attention_heads.unflatten(op, x, given.num_heads)
    rotated = given.rotary_embedding_dim or dim(x, 3)
    if isinstance(rotated, int) and isinstance(pairs := dim(cos, -1), int) and rotated != 2 * pairs:
        raise Unsupported(f"it rotates {rotated} elements of each head, but has angles for {2 * pairs}")
    if position_ids is not None:
        cos, sin = op.Gather(cos, position_ids), op.Gather(sin, position_ids)
    cos, sin = (op.Unsqueeze(angles, [2 if is_flat else 1]) for angles in (cos, sin))
    end = given.rotary_embedding_dim or TO_THE_END
    pieces = _rotated(op, x, cos, sin, end, interleaved=given.interleaved)
    if end not in (TO_THE_END, dim(x, 3)):
        pieces.append(Term(op, x).part(end, TO_THE_END).value)
    y = op.Concat(*pieces, axis=-1) if len(pieces) > 1 else pieces[0]
    return attention_heads.flatten(op, y) if is_flat else y


@rewrites("com.microsoft::RotaryEmbedding", opset=23)
def standard_rotary_embedding(op: Builder, node: ir.Node) -> ir.Value:
    """Use the standard RotaryEmbedding, with a position for every token.

    It fires for a target that reads only standard ONNX, and on the forms that ONNX Runtime's own kernel refuses. The
    standard operator is decomposed in turn where the target lacks it.
    """
    x, position_ids, cos, sin = inputs(node, 4)
    # No kernel reads `scale`, and `is_packed_batching` only turns off a check of the sequence length.
    given = options(node, interleaved=None, num_heads=0, rotary_embedding_dim=0, scale=None, is_packed_batching=0)
    is_flat = need_rank(x) == 3
    if need_rank(position_ids, "position_ids") < 2:  # only the first token's position
        row = op.Add(attention_heads.indices(op, x, -2), position_ids)
        position_ids = op.Expand(row, [size(op, x, 0), 1])
    if given.rotary_embedding_dim:
        cos, sin = (_with_row_length(Term(op, cache), given.rotary_embedding_dim // 2) for cache in (cos, sin))
    settings = {"interleaved": given.interleaved, "rotary_embedding_dim": given.rotary_embedding_dim or None}
    if not is_flat or given.rotary_embedding_dim:
        return op.RotaryEmbedding(x, cos, sin, position_ids, num_heads=given.num_heads or None, **settings)
    width = 2 * need_dim(cos, 1, "cos_cache")  # here the kernel ignores num_heads
    if isinstance(hidden := dim(x, 2), int):
        return op.RotaryEmbedding(x, cos, sin, position_ids, num_heads=hidden // width, **settings)
    x = op.Transpose(
        Term(op, x).regrouped(2, [size(op, x, 2) // width, width]), perm=attention_heads.SWAP_HEADS_AND_SEQUENCE
    )
    return attention_heads.merge_heads(op, op.RotaryEmbedding(x, cos, sin, position_ids, **settings))


def _with_row_length(cache: Term, pairs: int) -> ir.Value:
    """Reshape a cos or sin cache to rows of `pairs` angles.

    The kernel also accepts a cache as wide as half a head, but still reads it with a row stride of `pairs`.
    """
    if dim(cache.value, 1) == pairs:
        return cache.value
    rows = cache.size(0)
    return cache.Reshape([-1]).part(0, rows * pairs).shaped([rows, pairs]).value


def _rotated(op: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, end: int, *, interleaved: int) -> list[ir.Value]:
    """Rotate the first `end` elements of each head. Returns one or two pieces to concatenate."""
    if interleaved:
        real, imaginary = (op.Slice(x, *(op.const([n]) for n in (start, end, -1, 2))) for start in (0, 1))
    else:
        middle = size(op, cos, -1)
        real, imaginary = Term(op, x).part(0, middle).value, Term(op, x).part(middle, end).value
    pair = [op.Sub(op.Mul(real, cos), op.Mul(imaginary, sin)), op.Add(op.Mul(imaginary, cos), op.Mul(real, sin))]
    if not interleaved:
        return pair
    alternating = op.Concat(*(op.Unsqueeze(half, [-1]) for half in pair), axis=-1)
    return [Term(op, alternating).regrouped(3, [2 * size(op, cos, -1)]).value]
