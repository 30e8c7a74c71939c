"""What a model does with each input, which decides the values and sizes that make sense for it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfix.graph import attribute, dims, stored_tensor
from onnxfix.verification.inputs.magnitudes import magnitude_of

# Operators whose first input's elements reach their output, at most shifted or converted.
_CARRIERS = frozenset(
    "Add Cast Concat Expand Flatten Gather Identity MemcpyFromHost MemcpyToHost Reshape Slice Split Squeeze Tile "
    "Transpose Unsqueeze Where".split()
)
_ANY_INPUT_CARRIERS = frozenset(["Add", "Concat"])
_SHAPE_KEEPERS = frozenset(["Cast", "Identity", "Neg", "Relu", "QuantizeLinear", "DequantizeLinear"])
_NEEDS_POSITIVE = {"Div": 1, "Mod": 1, "Reciprocal": 0, "Sqrt": 0, "Log": 0, "Loop": 0, "TopK": 1, "Tile": 1}
_EMBEDDING_TABLES = {0: 2, 1: 4, 8: 3}  # EmbedLayerNormalization: which input indexes which
_TOKEN_COUNTS = {5: 1, 6: 0}  # GroupQueryAttention: seqlens_k and total_sequence_length
_SIZES_FROM = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys("Expand OneHot Pad Reshape Resize Tile".split(), 1)
_CACHES = (3, 4)
_FARTHEST = 12


@dataclass
class Role:
    limit: int | None = None  # the size of the table that the input indexes
    indexes: bool = False
    distinct: bool = False
    positive: bool = False
    is_mask: bool = False
    is_size: bool = False
    magnitude: int = 0  # how large real values may be, if the graph suggests that
    below_total: int | None = None  # the input is the number of tokens, cached and new, minus this
    sizes: dict[int, int] = field(default_factory=dict)  # axis -> the size that a weight demands


def role_of(value: ir.Value) -> Role:
    role = Role(sizes=dict(_demanded_sizes(value)))
    for node, position in _readers(value):
        op = node.op_type
        if op in ("Gather", "GatherElements", "GatherBlockQuantized", "ScatterElements", "Scatter") and position == 1:
            _bound(role, node.inputs[0], [attribute(node, "axis", attribute(node, "gather_axis", 0))])
        elif op in ("GatherND", "ScatterND") and position == 1:
            depth, first = (dims(node.inputs[1]) or (None,))[-1], attribute(node, "batch_dims", 0)
            whole = node.inputs[1] is value
            # Exporters build the index from several tensors; the model's input then indexes a later axis.
            _bound(role, node.inputs[0], range(first, first + depth) if whole and isinstance(depth, int) else [])
        elif op.endswith("EmbedLayerNormalization") and position in _EMBEDDING_TABLES:
            _bound(role, node.inputs[_EMBEDDING_TABLES[position]], [0])
        elif op == "GroupQueryAttention" and position in _TOKEN_COUNTS and node.inputs[position] is value:
            role.below_total = _TOKEN_COUNTS[position]
        role.is_size |= position >= _SIZES_FROM.get(op, position + 1)
        role.distinct |= op.startswith("Scatter") and position == 1
        role.positive |= _NEEDS_POSITIVE.get(op) == position
        role.is_mask |= (op, position) in (("EmbedLayerNormalization", 7), ("MultiHeadAttention", 4))
    if not (role.indexes or role.is_size):
        role.magnitude = magnitude_of(value)
    return role


def _bound(role: Role, table: ir.Value | None, axes: Iterable[int]) -> None:
    role.indexes = True
    shape = dims(table) or ()
    sizes = [shape[axis] for axis in axes if -len(shape) <= axis < len(shape)]
    role.limit = min((size for size in (*sizes, role.limit) if isinstance(size, int) and size > 0), default=None)


def _readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    seen, frontier = {value}, [value]
    for _ in range(_FARTHEST):
        uses = [use for current in frontier for use in current.uses() if use.node.graph is not None]
        yield from uses
        carried = (output for node, position in uses if _carries(node, position) for output in node.outputs)
        frontier = [output for output in dict.fromkeys(carried) if output not in seen]
        seen.update(frontier)


def _carries(node: ir.Node, position: int) -> bool:
    if node.op_type == "Where":
        return position > 0
    return node.op_type in _CARRIERS and (position == 0 or node.op_type in _ANY_INPUT_CARRIERS)


def _demanded_sizes(value: ir.Value, depth: int = 0) -> Iterator[tuple[int, int]]:
    for node, position in value.uses():
        weight = stored_tensor(node.inputs[1]) if position == 0 and len(node.inputs) > 1 else None
        shape = weight.shape.numpy() if weight is not None else ()
        if node.op_type in _SHAPE_KEEPERS and position == 0 and node.outputs and depth < _FARTHEST:
            yield from _demanded_sizes(node.outputs[0], depth + 1)
        elif node.op_type == "GroupQueryAttention" and position in _CACHES:
            yield from ((3, size) for size in _head_size(node))
        elif node.op_type in ("Conv", "FusedConv") and len(shape) > 2:
            yield 1, shape[1] * attribute(node, "group", 1)
        elif node.op_type in ("MatMul", "Gemm") and len(shape) == 2 and not attribute(node, "transA"):
            yield -1, shape[1 if attribute(node, "transB") else 0]


def _head_size(attention: ir.Node) -> Iterator[int]:
    """The head size, which onnxruntime-genai's model builder leaves symbolic in the KV cache's shape."""
    heads, shared = attribute(attention, "num_heads", 0), attribute(attention, "kv_num_heads", 0)
    counts = [heads, shared, shared] if attention.inputs[1] else [heads + 2 * shared]
    for value, count in zip(attention.inputs, counts, strict=False):
        if count > 0 and isinstance(hidden := (dims(value) or [None])[-1], int):
            yield hidden // count
