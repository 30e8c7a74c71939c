"""Infers types and shapes node by node, so that neither a contrib operator nor a broken node stops it.

What the file declared is set aside and restored before saving: inferred shapes never reach the output.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import arithmetic, contrib, ranks, size_names, unreliable_sizes
from onnxfix.graph.meta_keys import MODEL_INPUT, SPAN
from onnxfix.graph.nodes import all_nodes, all_values, attribute, op_name, subgraphs
from onnxfix.graph.onnx_inference import UNKNOWN, Annotation, ask_onnx, tensor_of
from onnxfix.graph.values import (
    CONTENTS,
    Dim,
    dims,
    shape_dims,
    shared_shape,
    spelled,
    stored_tensor,
)
from onnxfix.schemas import onnx_schema

DECLARED = "onnxfix.declared"
_ERROR = "onnxfix.inference_error"
_ERROR_KINDS = r"^(\[\w+\] )+"
_BORROWS_SIZES = "onnxfix.borrows_sizes"
_DEEPEST_REFINED_LOOP = 3  # a loop's body is inferred until it is stable, which multiplies with nesting


class Declaration(NamedTuple):
    """The file's own `value_info` or output type for a value."""

    type: ir.TypeProtocol | None
    shape: ir.Shape | None


def declared(value: ir.Value) -> Declaration | None:
    found: Declaration | None = value.meta.data.get(DECLARED)
    return found


def declare(value: ir.Value, declaration: Declaration | None) -> None:
    value.meta[DECLARED] = declaration


def inference_error(node: ir.Node) -> str | None:
    """Why onnx rejects the node's input types or shapes."""
    error: str | None = node.meta.data.get(_ERROR)
    return error


def set_declarations_aside(graph: ir.Graph) -> None:
    for value in all_values(graph):
        if value.type is not None or value.shape is not None:
            declare(value, Declaration(value.type, value.shape))


def restore_declarations(graph: ir.Graph) -> None:
    for value in all_values(graph):
        is_interface = value.is_graph_input() or value.is_graph_output()
        kind, shape = declared(value) or Declaration(None, None)
        if value.is_initializer() and not (is_interface or value.doc_string or value.metadata_props):
            kind, shape = None, None  # the tensor says it all
        elif kind is None and is_interface:
            kind = value.type
        value.type, value.shape = kind, size_names.without_tags(shape)


def infer_graph(graph: ir.Graph) -> None:
    """Infer all types and shapes. Declarations fill the gaps, but declared sizes are used only if none proves wrong."""
    for value in graph.inputs:
        value.meta[MODEL_INPUT] = True
    walk = _Inference(trust_sizes=True)
    walk.graph(graph, [])
    graph.meta[_BORROWS_SIZES] = walk.borrowed_size
    if walk.met_stale_size:
        _Inference(trust_sizes=False).graph(graph, [])


def borrows_sizes(graph: ir.Graph) -> bool:
    """Whether the last inference met a declared size that it could not derive."""
    return bool(graph.meta.get(_BORROWS_SIZES))


def trial_dims(graph: ir.Graph, trial_size: int) -> dict[ir.Value, tuple[Dim, ...] | None]:
    """The shapes when each dynamic input size is `trial_size`. Empty if no declared size could contradict them."""
    dynamic = {
        value: value.shape for value in graph.inputs if not all(isinstance(size, int) for size in dims(value) or ())
    }
    if not (dynamic and borrows_sizes(graph)):
        return {}
    for value in dynamic:
        value.shape = ir.Shape([size if isinstance(size, int) else trial_size for size in dims(value) or ()])
    _Inference(trust_sizes=False).graph(graph, [])
    found = {value: dims(value) for value in all_values(graph) if value not in dynamic}
    for value, shape in dynamic.items():
        value.shape = shape
    infer_graph(graph)
    return found


def rejected_at_load(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose inference error shows without evaluating shape arithmetic, as when a session is created."""
    _Inference(trust_sizes=True, evaluates=False).graph(graph, [])
    found = set(filter(inference_error, all_nodes(graph)))
    infer_graph(graph)
    return found


def with_input_shapes(error: str, node: ir.Node) -> str:
    """An error about a node, as a report gives it."""
    shapes = ", ".join(spelled(dims(value)) for value in node.inputs if value is not None)
    return f"{re.sub(_ERROR_KINDS, '', ' '.join(error.split())).rstrip('.')} (input shapes {shapes})"


def infer_node(node: ir.Node) -> None:
    _Inference(trust_sizes=True).node(node)


class _Inference:
    def __init__(self, trust_sizes: bool, evaluates: bool = True) -> None:
        self.trust_sizes, self.evaluates = trust_sizes, evaluates
        self.met_stale_size = self.borrowed_size = False
        self.loop_depth = 0

    def graph(self, graph: ir.Graph, given: Sequence[Annotation]) -> list[Annotation]:
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                value.type, value.shape = (
                    ir.TensorType(value.const_value.dtype),
                    shared_shape(tuple(value.const_value.shape.numpy())),
                )
        for value, annotation in zip(graph.inputs, given, strict=False):
            self._annotate(value, annotation)
        for node in graph:
            self.node(node)
        return [Annotation.of(value) for value in graph.outputs]

    def node(self, node: ir.Node) -> None:
        annotations = self._outputs(node)
        if unreliable_sizes.concern(node):
            annotations = _without_unreliable_sizes(node, annotations)
        for position, value in enumerate(node.outputs):
            self._annotate(value, annotations[position] if position < len(annotations) else UNKNOWN)
        if node.outputs and node.inputs:
            known = arithmetic.evaluate(node) if self.evaluates else None
            if known is not None or CONTENTS in node.outputs[0].meta.data:
                node.outputs[0].meta[CONTENTS] = known

    def _outputs(self, node: ir.Node) -> Sequence[Annotation]:
        if bodies := subgraphs(node):
            return self._control_flow(node, bodies)
        if not node.inputs and node.outputs and (tensor := stored_tensor(node.outputs[0])) is not None:
            return [Annotation(ir.TensorType(tensor.dtype), tuple(tensor.shape.numpy()))]
        schema = onnx_schema(op_name(node), node.version or 1)
        if schema is None:
            types, shapes = contrib.output_types(node), list(contrib.output_dims(node))
            shapes += [None] * len(types)
            return [Annotation(tensor_of(t), shape) for t, shape in zip(types, shapes, strict=False)]
        annotations, error = ask_onnx(schema, node)
        if error or _ERROR in node.meta.data:
            node.meta[_ERROR] = error
        if annotations and unreliable_sizes.unbinds(node) and any(node.inputs[1:]):
            return [_without_axis(annotations[0], attribute(node, "axis", 0))]
        if annotations and self.evaluates and (computed := arithmetic.computed_dims(node)) is not None:
            return [Annotation(annotations[0].type, computed)]
        if annotations and (sizes := annotations[0].dims) and None in sizes and len(annotations) == 1:
            return [Annotation(annotations[0].type, arithmetic.broadcast_dims(node, sizes))]
        if annotations and annotations[0].dims is None and (count := ranks.output_rank(node)) is not None:
            return [Annotation(annotation.type, (None,) * count) for annotation in annotations]
        return annotations

    def _annotate(self, value: ir.Value, inferred: Annotation) -> None:
        kind, shape = inferred
        value.meta.data.pop(SPAN, None)
        if declaration := declared(value):
            kind = kind or declaration.type
            if declaration.shape is not None:
                shape = self._fill(
                    shape, shape_dims(declaration.shape), may_borrow=not unreliable_sizes.is_doubted(value)
                )
        value.type, value.shape = kind, None if shape is None else shared_shape(shape)

    def _fill(self, inferred: tuple[Dim, ...] | None, stated: tuple[Dim, ...], *, may_borrow: bool) -> tuple[Dim, ...]:
        if inferred is None:
            inferred = (None,) * len(stated)
        pairs = list(zip(inferred, stated, strict=False))
        if len(inferred) != len(stated) or any(isinstance(b, int) and a not in (None, b) for a, b in pairs):
            self.met_stale_size = True
            return inferred
        if not may_borrow:
            return inferred
        self.borrowed_size |= any(a is None and isinstance(b, int) for a, b in pairs)
        # A declared name is not used, since exporters give one name to sizes that differ.
        # Nor is a declared 0, which some exporters write for an unknown size.
        return tuple(b if a is None and isinstance(b, int) and b and self.trust_sizes else a for a, b in pairs)

    def _control_flow(self, node: ir.Node, bodies: list[ir.Graph]) -> list[Annotation]:
        given = [Annotation.of(value) for value in node.inputs]
        match op_name(node):
            case "If":
                return [_join(branches) for branches in zip(*(self.graph(body, []) for body in bodies), strict=False)]
            case "Loop":
                return self._loop(bodies[0], given[2:])
            case "Scan" if (node.version or 0) > 8:
                return self._scan(node, bodies[0], given)
            case "SequenceMap":
                elements = [Annotation(a.type.elem_type, None) if isinstance(a.type, ir.SequenceType) else a
                            for a in given]  # fmt: skip
                return [Annotation(a.type and ir.SequenceType(a.type), None) for a in self.graph(bodies[0], elements)]
        for body in bodies:
            self.graph(body, [])
        return []

    def _loop(self, body: ir.Graph, carried: list[Annotation]) -> list[Annotation]:
        counters = [Annotation(ir.TensorType(dtype), None) for dtype in (ir.DataType.INT64, ir.DataType.BOOL)]
        for value in body.inputs[2:]:  # a loop-carried value may grow from one iteration to the next
            value.meta[unreliable_sizes.UNSTEADY] = True
        self.loop_depth += 1
        if self.loop_depth > _DEEPEST_REFINED_LOOP:
            carried = [Annotation(annotation.type, None) for annotation in carried]
        while True:
            results = self.graph(body, [*counters, *carried])[1:]
            widened = [_join(pair) for pair in zip(carried, results, strict=False)]
            if widened == carried:
                break
            carried = widened
        self.loop_depth -= 1
        return [*carried, *(_with_axis(result, 0) for result in results[len(carried) :])]

    def _scan(self, node: ir.Node, body: ir.Graph, given: list[Annotation]) -> list[Annotation]:
        states = max(0, len(given) - attribute(node, "num_scan_inputs", 0))
        input_axes = attribute(node, "scan_input_axes", [0] * len(given))
        slices = [_without_axis(scanned, axis) for scanned, axis in zip(given[states:], input_axes, strict=False)]
        results = self.graph(body, [*given[:states], *slices])
        output_axes = attribute(node, "scan_output_axes", [0] * len(results))
        return [*given[:states], *map(_with_axis, results[states:], output_axes)]


def _without_unreliable_sizes(node: ir.Node, annotations: Sequence[Annotation]) -> list[Annotation]:
    """Drop the sizes on which onnx and ONNX Runtime disagree, and mark the outputs whose sizes are unreliable."""
    first = annotations[0].dims if annotations and not node.domain else None
    disputed = unreliable_sizes.disputed_axes(node, first) if first else []
    is_unsteady = bool(disputed) or unreliable_sizes.is_sized_by_data(node)
    is_misinferred = bool(disputed) or (is_unsteady and unreliable_sizes.reads(node, unreliable_sizes.MISINFERRED))
    left = []
    for position, value in enumerate(node.outputs):
        kind, shape = annotations[position] if position < len(annotations) else UNKNOWN
        if disputed and shape:
            shape = tuple(None if axis in disputed else size for axis, size in enumerate(shape))
        if is_unsteady:
            value.meta[unreliable_sizes.UNSTEADY] = True
        # An output whose sizes are all known, as after a Reshape or a global pool, is reliable again.
        is_open = not all(isinstance(size, int) for size in (shape if shape is not None else [None]))
        if is_misinferred and is_open:
            value.meta[unreliable_sizes.MISINFERRED] = True
        if is_unsteady and is_open and unreliable_sizes.is_selected(node):
            value.meta[unreliable_sizes.SELECTED] = True
        left.append(Annotation(kind, shape))
    return left


def _join(alternatives: Iterable[Annotation]) -> Annotation:
    """The type and the sizes that the alternatives have in common."""
    kinds, shapes = zip(*alternatives, strict=True)
    kind = next(filter(None, kinds), None)
    if None in shapes or len(set(map(len, shapes))) > 1:
        return Annotation(kind, None)
    return Annotation(kind, tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)))


def _with_axis(annotation: Annotation, axis: int) -> Annotation:
    if annotation.dims is None:
        return annotation
    axis %= len(annotation.dims) + 1
    return Annotation(annotation.type, (*annotation.dims[:axis], None, *annotation.dims[axis:]))


def _without_axis(annotation: Annotation, axis: int) -> Annotation:
    if not annotation.dims:
        return Annotation(annotation.type, None)
    axis %= len(annotation.dims)
    return Annotation(annotation.type, annotation.dims[:axis] + annotation.dims[axis + 1 :])
