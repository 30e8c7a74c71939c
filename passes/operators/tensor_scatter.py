"""TensorScatter as ScatterElements."""

import onnx_ir as ir

from onnxfix.graph import Builder, inputs, need_rank, options
from onnxfix.graph.terms import count_to, size
from onnxfix.passes.versions.shared_steps import folded
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("TensorScatter", opset=24)
def tensor_scatter_by_elements(op: Builder, node: ir.Node) -> ir.Value:
    """Update the cache with ScatterElements.

    It fires for a target that has no kernel for TensorScatter, with which recent exporters write into a cache of keys
    and values.
    """
    cache, update, starts = inputs(node, 3)
    given = options(node, axis=-2, mode="linear")
    if given.mode not in ("linear", "circular"):
        raise Unsupported(f"ONNX defines no mode={given.mode}")
    count = need_rank(cache, "cache")
    axis = given.axis % count

    def along(vector: ir.Value, position: int) -> ir.Value:
        return op.Unsqueeze(vector, [other for other in range(count) if other != position])

    positions = folded(op, along(count_to(op, size(op, update, axis)).value, axis))
    if starts is not None:
        positions = op.Add(along(starts, 0), positions)
    if given.mode == "circular":
        positions = op.Mod(positions, size(op, cache, axis))
    return op.ScatterElements(cache, op.Expand(positions, folded(op, op.Shape(update))), update, axis=axis)
