"""Unfuses the relative position biases of T5 and similar models, for which only CUDA has kernels."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, need_dim, options
from onnxfix.graph.terms import Term, clamped, const, count_to, operands
from onnxfix.graph.values import Array
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("com.microsoft::RelativePositionBias", opset=18)
def unfuse_position_bias(op: Builder, node: ir.Node) -> ir.Value:
    """Look up the bucket of each distance between a query and a key, and then the bucket's bias.

    Only CUDA has this kernel, so a T5 model that was optimized for it does not load on the CPU.
    """
    table, queries, keys = operands(op, node, 3)
    given = options(node, max_distance=0, is_bidirectional=0)
    count, max_distance = need_dim(table.value, 0, "table"), given.max_distance
    buckets = const(op, _buckets(count, max_distance, is_bidirectional=given.is_bidirectional == 1))
    distances = count_to(op, keys.element(0)) - count_to(op, queries.element(0)).Unsqueeze([1])
    # The table is declared as buckets by heads, but its elements are stored as heads by buckets.
    by_distance: Term = table.Reshape([1, -1, count]).Gather(buckets, axis=2)
    return by_distance.Gather(clamped(distances + max_distance, 2 * max_distance), axis=2).value


def _buckets(count: int, max_distance: int, *, is_bidirectional: bool) -> Array:
    """The bucket of each key offset from `-max_distance` to `max_distance`.

    Near offsets have a bucket each, and far ones share buckets on a logarithmic scale.
    """
    offsets = np.arange(-max_distance, max_distance + 1)
    per_side = count // 2 if is_bidirectional else count
    exact = per_side // 2
    if not 0 < exact < max_distance:
        raise Unsupported("its max_distance does not fit its number of buckets")
    distances = np.abs(offsets) if is_bidirectional else np.maximum(-offsets, 0)
    # In float32, like the kernel and T5: many distances lie on the edge of a bucket.
    logarithms = np.log((np.maximum(distances, exact) / exact).astype(np.float32).astype(np.float64)).astype(np.float32)
    shared = exact + (logarithms / logarithms[0] * np.float32(per_side - exact)).astype(np.int64)
    buckets = np.where(distances < exact, distances, np.minimum(shared, per_side - 1))
    return buckets + per_side * (offsets > 0) if is_bidirectional else buckets


@rewrites("com.microsoft::GatedRelativePositionBias", opset=18)
def unfuse_gated_position_bias(op: Builder, node: ir.Node) -> ir.Value:
    """Compute two gates from each query with MatMul and Sigmoid, and scale the position bias by them.

    Only CUDA has this kernel, so a model that was optimized for it does not load on the CPU.
    """
    query, query_bias, position_bias, weight, bias, eco_a, token_offset = operands(op, node, 7)
    if token_offset is not None:
        raise Unsupported("its tokens are packed")
    heads = (query + query_bias).Reshape([0, 0, options(node, num_heads=0).num_heads, weight.size(0)])
    projected = heads.Transpose(perm=[0, 2, 1, 3]).MatMul(weight) + bias
    gates = projected.Reshape([0, 0, 0, 2, weight.size(1) // 2]).ReduceSum([4], keepdims=0).Sigmoid()
    update, reset = (gates.Gather([position], axis=3) for position in (0, 1))
    scaled: Term = (update * (reset * eco_a - 1) + 2) * position_bias
    return scaled.value
