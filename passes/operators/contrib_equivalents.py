"""Rewrites from the fused operators of opset 23 to ONNX Runtime's equivalent contrib operators."""

import itertools
import math
from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, dim, dims, inputs, need_dim, need_dtype, options, same_size, wants
from onnxfix.graph.terms import Term, const, count_to, operands
from onnxfix.graph.values import untagged
from onnxfix.legality.conditions.empty import is_empty
from onnxfix.passes.unfuse import attention_heads
from onnxfix.passes.unfuse.attention import read_attention
from onnxfix.rewrite import Unsupported, rewrites
from onnxfix.rewrite.pass_forms import keeps_fused

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FAST_HEAD_SIZES = range(8, 257, 8)
_ALIGNMENT = 8
_PAST_KEY, _SCORES = 4, 3
# CUDA's memory-efficient kernel multiplies each score by log2(e), and gives NaN for a block of keys at -inf.
_MASKED_SCORE = -1e30


@keeps_fused
@rewrites("Attention")
def use_multi_head_attention(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Use ONNX Runtime's MultiHeadAttention, which is fused too.

    It fires where the target has that kernel and cannot run the standard one. Shared key heads are repeated, masks
    become the kernel's bias, and a query whose keys are all masked gives zeros. Attention with a cache is decomposed
    instead: it has few scores, and the kernel's layout would cost two more copies of the cache.
    """
    if inputs(node, 7)[_PAST_KEY] is not None or wants(node, _SCORES):
        raise Unsupported("it has a cache, or returns its scores")
    _need_plain_floats(*inputs(node, 7)[:3])
    given = read_attention(op, node)
    _need_plain_attention(given)
    # Several forms are offered, because old releases have no causal mask, broadcast a bias along fewer axes, and are
    # slow on keys that are already split into heads.
    is_plain_causal = given.is_causal and _is_square(given) and not given.may_see_nothing
    bias_axes_options = [None] if given.bias is None else [*[None] * is_plain_causal, (), (1,), (0, 1)]
    for bias_axes, as_heads in itertools.product(bias_axes_options, [False] if given.is_flat else [True, False]):
        yield _multi_head_attention(op, read_attention(op, node), bias_axes, as_heads=as_heads)


@keeps_fused
@rewrites("RotaryEmbedding", opset=23)
def use_contrib_rotary_embedding(op: Builder, node: ir.Node) -> ir.Value:
    """Use ONNX Runtime's own RotaryEmbedding, which is fused too.

    It fires where the target has that kernel and cannot run the standard one. Each token gets its own row of angles,
    since the kernel refuses more tokens than its table has rows.
    """
    x, cos, sin, position_ids = operands(op, node, 4)
    given = options(node, interleaved=0, num_heads=0, rotary_embedding_dim=0)
    _need_plain_floats(x.value, cos.value, sin.value)
    tokens = Term(op, attention_heads.unflatten(op, x.value, given.num_heads)) if x.rank == 3 else _swap_head_axis(x)
    count, width = need_dim(tokens.value, 2), need_dim(tokens.value, 3)
    rotated = given.rotary_embedding_dim or width
    if width % 2 or rotated > width or any(2 * need_dim(table.value, -1) != rotated for table in (cos, sin)):
        raise Unsupported("its angles do not fit its heads")
    if position_ids is not None:
        cos, sin = cos.Gather(position_ids), sin.Gather(position_ids)
    if cos.rank != 3 or sin.rank != 3 or any(dim(a.value, 1) == 1 != dim(tokens.value, 1) for a in (cos, sin)):
        raise Unsupported("it has no angles for each token")
    if dim(cos.value, 0) == 1 == dim(sin.value, 0):
        positions = const(op, [0])  # a single position is read as the offset of the first token
    else:
        positions = count_to(op, cos.size(0) * cos.size(1)).shaped(cos.sizes[:2])
        if not same_size(dim(cos.value, 0), dim(x.value, 0)):
            positions = positions.Expand([x.size(0), 1])
        # The extra row keeps the tables from being empty when the batch is.
        cos, sin = (angles.Pad([0, 0, 0, 1, 0, 0]) for angles in (cos, sin))
    tables = (angles.Reshape([-1, rotated // 2]) for angles in (cos, sin))
    settings = {"interleaved": given.interleaved or None}
    if rotated != width:
        settings |= {"num_heads": count, "rotary_embedding_dim": rotated}
    flat = x if x.rank == 3 else tokens.regrouped(2, [count * width])
    (y,) = op.emit("com.microsoft::RotaryEmbedding", [flat, positions, *tables], settings)
    return y if x.rank == 3 else attention_heads.split_heads(op, y, count)


@keeps_fused
@rewrites("RMSNormalization", opset=23)
def use_simplified_layer_norm(op: Builder, node: ir.Node) -> ir.Value:
    """Use ONNX Runtime's SimplifiedLayerNormalization, which is the same kernel.

    It fires where the target has that operator and lacks the standard one, and the scale needs no broadcasting.
    """
    x, scale = inputs(node, 2)
    given = options(node, axis=-1, epsilon=1e-5, stash_type=1)
    _need_plain_floats(x, scale)
    row = [need_dim(scale, axis, "scale") for axis in range(Term(op, scale).rank)]
    if tuple(row) != (dims(x) or ())[given.axis :] or math.prod(row) < 2 or given.stash_type != 1:
        raise Unsupported("it is no plain normalization of whole rows")
    return op.SimplifiedLayerNormalization(x, scale, axis=given.axis, epsilon=given.epsilon)


def _need_plain_floats(*values: ir.Value) -> None:
    if {value.dtype for value in values} not in [{dtype} for dtype in _FLOATS] or any(map(is_empty, values)):
        raise Unsupported("its tensors are empty, or not all of one type that the kernel takes")


def _need_plain_attention(given: SimpleNamespace) -> None:
    dtype, width = need_dtype(given.query), need_dim(given.query, 3)
    queries, keys = dim(given.query, 2), dim(given.key, 2)
    if len({dim(x, 0) == 1 for x in (given.query, given.key, given.value)}) > 1:
        raise Unsupported("the kernel does not broadcast its tokens over the batch")
    if width not in _FAST_HEAD_SIZES or dim(given.value, 3) != width:
        raise Unsupported("the fast kernels take no heads of this size")
    if given.softcap or given.softmax_precision not in (None, dtype, ir.DataType.FLOAT):
        raise Unsupported("the kernel has no soft cap, and no such softmax")
    if given.scale is not None and given.scale <= 0:
        raise Unsupported("the kernel takes only a positive scale")
    is_declared_square = same_size(untagged(queries), untagged(keys))  # a wrong guess only costs speed
    if not (is_declared_square or given.is_flat or (isinstance(queries, int) and queries >= width)):
        raise Unsupported("its keys may be a cache, which would cost more to copy than the kernel saves")
    if given.bias is not None and not (_is_square(given) or (isinstance(keys, int) and keys % _ALIGNMENT == 0)):
        raise Unsupported("CUDA's kernel refuses a bias for some numbers of keys")
    if dtype == ir.DataType.FLOAT16:
        if _has_additive_mask(given):
            raise Unsupported("in float16, a mask's lowest number leaves no room for the score")
        if given.scale and not math.isclose(given.scale**2 * width, 1, rel_tol=1e-6):
            raise Unsupported("one of CUDA's float16 kernels takes no scale")


def _is_square(given: SimpleNamespace) -> bool:
    return same_size(dim(given.query, 2), dim(given.key, 2))


def _has_additive_mask(given: SimpleNamespace) -> bool:
    return given.mask is not None and given.mask.dtype != ir.DataType.BOOL


def _multi_head_attention(
    op: Builder, given: SimpleNamespace, bias_axes: tuple[int, ...] | None, *, as_heads: bool
) -> Outputs:
    """Emit one form of MultiHeadAttention.

    The mask becomes a bias that is expanded along `bias_axes`; with None there is no such bias. With `as_heads`, the
    keys and values are passed split into heads.
    """
    query, count, width = Term(op, given.query), need_dim(given.query, 1), need_dim(given.query, 3)
    if isinstance(dim(given.query, 0), int):
        queries = attention_heads.merge_heads(op, given.query)
    else:
        # This Reshape fails on an empty batch, on which the CPU kernel would crash.
        queries = _swap_head_axis(query).Reshape([0, 0, -1]).value
        op.caveat("an empty batch is refused, as it is by ONNX Runtime's kernel for Attention")
    keys, values = (_repeated_heads(Term(op, x), query) for x in (given.key, given.value))
    zeros = bias = sees_a_key = None
    if not as_heads:
        keys, values = attention_heads.merge_heads(op, keys), attention_heads.merge_heads(op, values)
        # Old CUDA kernels add the projection bias without checking that it was given.
        zeros = query.like(np.zeros(3 * count * width))
    settings = {"num_heads": count, "scale": given.scale}
    if bias_axes is not None:
        bias, sees_a_key = _finite_bias(op, given)
        bias = _expanded_bias(bias, query, Term(op, given.key), bias_axes)
    elif given.is_causal:
        settings |= {"unidirectional": 1, "mask_filter_value": _MASKED_SCORE}
    y = Term(op, *op.emit("com.microsoft::MultiHeadAttention", [queries, keys, values, zeros, None, bias], settings))
    y = y.regrouped(2, [count, width])
    y = y if sees_a_key is None else y * _swap_head_axis(sees_a_key)
    return attention_heads.flatten(op, y.value) if given.is_flat else _swap_head_axis(y).value, given.key, given.value


def _finite_bias(op: Builder, given: SimpleNamespace) -> tuple[Term, Term | None]:
    """The 4-D bias without -inf, and a factor that is 0 for each fully masked query (None if there can be none)."""
    bias = Term(op, given.bias)
    bias = bias.Unsqueeze(list(range(4 - bias.rank))) if bias.rank < 4 else bias
    # Very low values are compressed so that they keep their order, and stay above the value that replaces -inf.
    if _has_additive_mask(given):
        bias = bias.Max(bias * 1e-8 + _MASKED_SCORE)
    masked = bias.like(max(10 * _MASKED_SCORE, float(bias.dtype.min)))
    bias = bias.Max(masked)
    if not given.may_see_nothing:
        return bias, None
    sees_a_key = (bias.ReduceMax([3]) > masked).to(bias.dtype)
    return bias * sees_a_key, sees_a_key


def _expanded_bias(bias: Term, query: Term, key: Term, axes: tuple[int, ...]) -> Term:
    """Expand the bias to every query and key, and along whichever of the batch (0) and heads (1) are in `axes`."""
    sources = [query if axis in axes or dim(bias.value, axis) != 1 else None for axis in (0, 1)] + [
        query,
        query if same_size(dim(query.value, 2), dim(key.value, 2)) else key,
    ]
    wanted = [1 if x is None else dim(x.value, min(axis, 2)) for axis, x in enumerate(sources)]
    is_short = [not same_size(dim(bias.value, axis), size) for axis, size in enumerate(wanted)]
    sizes = [x.size(min(axis, 2)) if x and is_short[axis] else 1 for axis, x in enumerate(sources)]
    return bias.Expand(sizes) if any(is_short) else bias


def _repeated_heads(shared: Term, query: Term) -> ir.Value:
    """Repeat the key or value heads for each query head. The kernel does not broadcast even a single head."""
    if need_dim(shared.value, 1) == 1 != dim(query.value, 1):
        return shared.Expand([1, query.size(1), 1, 1]).value
    return attention_heads.for_each_head(query.op, shared.value, query.value)


def _swap_head_axis(x: Term) -> Term:
    return x.Transpose(perm=attention_heads.SWAP_HEADS_AND_SEQUENCE)
