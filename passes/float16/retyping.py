"""Moves nodes between float16 and float32, with Casts only where the two types meet."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import Builder, Editor, attribute, op_name, stored_tensor, subgraphs
from onnxfix.graph.editor import FIRST_IR_WITH_PLAIN_INITIALIZERS
from onnxfix.graph.inference import Declaration, declare, declared
from onnxfix.graph.nodes import SMALL, detach
from onnxfix.graph.vendor_schemas import newest_schema
from onnxfix.legality import validity
from onnxfix.legality.float16 import SMALLEST_NORMAL
from onnxfix.passes.quantized.scaling import derived
from onnxfix.signatures import parameter_at

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
# Their results scale with either of the first two operands. A third one is a bias.
PRODUCTS = frozenset("Conv ConvTranspose Einsum Gemm MatMul com.microsoft::FusedMatMul".split())
# The type is part of what these compute.
_TYPE_BOUND = frozenset("BitCast CastLike DequantizeLinear QuantizeLinear".split())
_FIRST_SCAN_WITHOUT_LENGTHS = 9


def operands_to_retype(node: ir.Node, opset: int, dtype: ir.DataType) -> list[int]:
    """The positions of the inputs that change if the node moves to this type. None of them if it cannot move."""
    name, old = op_name(node), HALF if dtype == FLOAT else FLOAT
    schema = schemas.standard_schema(name, opset) or newest_schema(name, node.version or 1)
    values = [value for value in (*node.inputs, *node.outputs) if value and value.name != ""]
    is_plain = all(isinstance(value.type, ir.TensorType) for value in values)
    if not (schema and is_plain) or name in _TYPE_BOUND or subgraphs(node) or validity.damage(node):
        return []
    allowed = [
        position
        for position, value in enumerate(node.inputs)
        if value and value.dtype == old and dtype.name.lower() in schema.allowed(parameter_at(schema.inputs, position))
    ]
    # The region of a Resize holds coordinates, and its kernels take those as float32.
    return allowed[:1] if name == "Resize" and dtype == HALF else allowed


@contextlib.contextmanager
def drafted_in_float16(node: ir.Node, opset: int, positions: Collection[int]) -> Iterator[ir.Node]:
    """A copy of the node outside the graph, with these inputs in float16, to ask a target about."""
    op = Builder(opset)

    def narrowed(value: ir.Value) -> ir.Value:
        tensor = stored_tensor(value)  # it stays a constant, since a quirk may ask for one
        if tensor is None or tensor.size <= SMALL:
            return op.cast(value, HALF)
        return derived(op, tensor, HALF, tensor.shape.numpy(), np.asarray)

    op.like(node, [narrowed(value) if value and at in positions else value for at, value in enumerate(node.inputs)])
    drafted = op.take()
    yield drafted[-1]
    detach(drafted)


class Retyper:
    """Give it the nodes in order. Each result keeps its name and type, behind a Cast that goes if it is unused."""

    def __init__(self, editor: Editor, dtype: ir.DataType) -> None:
        self._editor, self._dtype = editor, dtype
        self._twins: dict[ir.Value, ir.Value] = {}  # the same tensor in the other type, wherever it is in scope
        self._casts: dict[tuple[object, ir.Value], ir.Value] = {}  # likewise, within one graph

    def has_twin(self, value: ir.Value | None) -> bool:
        return value in self._twins

    def retype(self, node: ir.Node, positions: Collection[int] | None = None) -> None:
        """`positions` are the inputs to convert: by default, all that can be."""
        op = Builder(self._editor.opset)
        if positions := positions or operands_to_retype(node, op.opset, self._dtype):
            operands = [
                self._converted(op, value, node) if value and position in positions else value
                for position, value in enumerate(node.inputs)
            ]
            self._replace(op, node, op.like(node, operands))

    def widen_cast(self, node: ir.Node) -> None:
        """For a Cast to float16 whose result is needed in float32."""
        op, (source,) = Builder(self._editor.opset), node.inputs
        assert source
        self._replace(op, node, [op.cast(self._twins.get(source, source), FLOAT)])

    def scale_product(self, node: ir.Node, scales: Sequence[float]) -> None:
        """Compute in float16 on operands that are scaled down by these powers of two, and scale up in float32."""
        op, total = Builder(self._editor.opset), math.prod(scales)

        def scaled(value: ir.Value, scale: float) -> ir.Value:
            if scale == 1:
                return value if value.dtype == HALF else self._converted(op, value, node)
            return op.cast(op.Mul(self._twins.get(value, value), scale), HALF)

        operands = [value and scaled(value, scale) for value, scale in zip(node.inputs, (*scales, total), strict=False)]
        self._replace(op, node, [op.Mul(op.Cast(op.like(node, operands)[0], to=FLOAT), 1 / total)])

    def _converted(self, op: Builder, value: ir.Value, reader: ir.Node) -> ir.Value:
        if known := self._twins.get(value) or self._casts.get((reader.graph, value)):
            return known
        tensor = stored_tensor(value)
        if tensor is not None and tensor.size <= SMALL:
            return op.cast(value, self._dtype)
        if tensor is None or self._dtype == FLOAT:  # a weight that is widened stays float16 on disk
            return self._casts.setdefault((reader.graph, value), op.Cast(value, to=self._dtype))
        narrow = derived(op, tensor, HALF, tensor.shape.numpy(), np.asarray)
        if self._editor.model.ir_version >= FIRST_IR_WITH_PLAIN_INITIALIZERS and isinstance(value.graph, ir.Graph):
            narrow.name = self._editor.fresh_name(f"{value.name}_float16")
            value.graph.register_initializer(narrow)  # in the weight's own scope, so that branches share it
            self._twins[value] = narrow
        return narrow

    def _replace(self, op: Builder, node: ir.Node, results: Sequence[ir.Value]) -> None:
        pairs = [(old, new) for old, new in zip(node.outputs, results, strict=True)]
        outputs = [op.Cast(new, to=old.dtype) if old.name and new.dtype != old.dtype else new for old, new in pairs]
        self._editor.replace(node, op.draft(node, outputs))
        self._twins |= {output: new for output, new in zip(outputs, results, strict=True) if output is not new}
        self._editor.abandon(outputs)


def widen_boundaries(editor: Editor, node: ir.Node, wide: Collection[ir.Value]) -> Iterator[ir.Value]:
    """Have an If, a Loop or a Scan hand these tensors on in float32. Yields the float16 values beside the new Casts."""

    def widened(value: ir.Value, before: ir.Node | None, graph: ir.Graph) -> ir.Value:
        cast = _cast(editor, value, FLOAT)
        if before is None:
            graph.append(cast)
        else:
            graph.insert_before(before, cast)
        return cast.outputs[0]

    def narrowed(value: ir.Value, graph: ir.Graph) -> ir.Value:
        uses, cast, stated = list(value.uses()), _cast(editor, value, HALF), declared(value)
        if value.producer():
            graph.insert_after(node, cast)
        else:
            graph.insert_before(graph[0], cast)
        for reader, position in uses:
            reader.replace_input_with(position, cast.outputs[0])
        if value.is_graph_output() and value.producer():  # the Cast's result takes over the name
            editor.redirect(value, cast.outputs[0])
            cast.replace_input_with(0, value)
        value.type = ir.TensorType(FLOAT)
        declare(value, Declaration(value.type, stated.shape if stated else None))
        return cast.outputs[0]

    name, bodies, graph = op_name(node), list(subgraphs(node)), node.graph
    if name not in ("If", "Loop", "Scan") or graph is None or validity.damage(node):
        return
    if name == "Scan" and editor.opset < _FIRST_SCAN_WITHOUT_LENGTHS:
        return
    # A Loop's body returns its condition first, and takes that and its counter first.
    is_loop = name == "Loop"
    states = list(bodies[0].inputs)[2 * is_loop : len(node.inputs) - attribute(node, "num_scan_inputs", 0)]
    for index, (result, *inner) in enumerate(zip(node.outputs, *(b.outputs[is_loop:] for b in bodies), strict=False)):
        carried = states[index : index + 1]
        is_returned = any(value.is_graph_output() for value in carried)
        if result.type != ir.TensorType(HALF) or is_returned or not any(value in wide for value in (result, *inner)):
            continue
        for body, value in zip(bodies, inner, strict=True):
            body.outputs[index + is_loop] = twin = widened(value, None, body)
            declare(twin, Declaration(twin.type, stated.shape if (stated := declared(value)) else None))
        if carried and (initial := node.inputs[index + 2 * is_loop]):
            node.replace_input_with(index + 2 * is_loop, widened(initial, node, graph))
            yield narrowed(carried[0], bodies[0])
        yield from inner
        yield narrowed(result, graph)


def _cast(editor: Editor, value: ir.Value, dtype: ir.DataType) -> ir.Node:
    result = ir.Value(name=editor.fresh_name(f"{value.name}_{dtype.name.lower()}"), shape=value.shape)
    result.type, to = ir.TensorType(dtype), ir.AttrInt64("to", dtype)
    return ir.Node("", "Cast", [value], [to], outputs=[result], name=editor.fresh_name("Cast"), version=editor.opset)


def product_scales(node: ir.Node, wide: Mapping[ir.Value, float]) -> tuple[float, float] | None:
    """The factors for its two operands by which a product stays within float16, if it needs them and there are any."""
    if op_name(node) not in PRODUCTS or validity.damage(node) or (op_name(node) == "Einsum" and len(node.inputs) != 2):
        return None
    left, right, *bias = (wide.get(value, 1) if value else 1 for value in node.inputs)
    total = min(wide.get(node.outputs[0], 1), left * right, *bias)
    if not SMALLEST_NORMAL <= total < 1:
        return None
    # The rest goes on an activation. Small weights would underflow.
    return (left, total / left) if stored_tensor(node.inputs[0]) else (total / right, right)
