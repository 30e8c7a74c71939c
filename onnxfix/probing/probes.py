"""A probe: one node as a model of its own, with a feed and the right outputs."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import all_nodes, dims, op_name, stored_tensor, subgraphs, type_name, wants
from onnxfix.graph.meta_keys import MODEL_INPUT
from onnxfix.graph.nodes import attribute_key
from onnxfix.graph.provenance import outer_inputs, upstream
from onnxfix.graph.values import shaping_contents
from onnxfix.legality.float16 import LARGEST
from onnxfix.legality.forms import is_stored
from onnxfix.probing import protos
from onnxfix.probing.samples import Samples
from onnxfix.runtimes.runner import Feed
from onnxfix.verification.compare.arrays import difference, leaves, shape_difference
from onnxfix.verification.compare.tolerance import FLOAT16, FLOAT32, Tolerance, leeway_of, precision
from onnxfix.verification.model_under_test import is_random
from onnxfix.verification.narrow_types import is_narrow


@dataclass(frozen=True)
class Probe:
    model: onnx.ModelProto
    feed: Feed
    expected: Sequence[Any]  # None for an output that nothing could compute
    share: float | None = FLOAT32  # the precision of the node's types. None if only the shapes are certain.
    leeways: Sequence[float] = ()

    @property
    def op_type(self) -> str:
        return str(self.model.graph.node[-1].op_type)

    @property
    def opset(self) -> int:
        return int(next(one.version for one in self.model.opset_import if not one.domain))

    @property
    def overflows_float16(self) -> bool:
        stored = map(onnx.numpy_helper.to_array, self.model.graph.initializer)
        floats = (leaf for leaf in leaves([*self.feed.values(), *stored, *self.expected]) if leaf.dtype.kind == "f")
        return not all((np.abs(leaf) <= LARGEST).all() for leaf in floats)

    def mistake(self, outputs: Sequence[Any], expected: Sequence[Any], *, rounds_float32: bool) -> str:
        """How the outputs differ from the expected ones, if they do."""
        share = Tolerance(max(self.share or 0, FLOAT16 * rounds_float32)).for_other_kernels().share
        for position, (got, want) in enumerate(zip(outputs, expected, strict=True)):
            leeway = self.leeways[position] if self.leeways else 0
            found = shape_difference(got, want) if self.share is None else difference(got, want, leeway)
            if want is not None and found.error > share:
                return f"its output {found.detail}"
        return ""


def form_of(node: ir.Node, opset: int) -> Hashable:
    """A key that is equal for nodes whose probes differ only in their weights and data."""

    def operand(value: ir.Value | None) -> Hashable:
        if value is None:
            return None
        known = shaping_contents(value, node)
        elements = None if known is None else tuple(known.flat) if known.dtype == object else known.tobytes()
        sizes = tuple(size if isinstance(size, int) else None for size in dims(value) or ()), dims(value) is None
        source = value.producer() if _needs_its_node(value) else None
        return type_name(value), sizes, is_stored(value), elements, source and form_of(source, opset)

    version = node.version if node.domain else schemas.since(node.op_type, opset)
    outputs = tuple((value.name == "", wants(node, position)) for position, value in enumerate(node.outputs))
    if subgraphs(node):
        bodies = digest([ir.serde.serialize_attribute(one).SerializeToString() for one in node.attributes.values()])
        return op_name(node), version, bodies, tuple(map(operand, [*node.inputs, *outer_inputs(node)])), outputs
    return op_name(node), version, attribute_key(node), tuple(map(operand, node.inputs)), outputs


def digest(form: object) -> str:
    return hashlib.sha256(repr(form).encode()).hexdigest()[:32]


def nodes_of(node: ir.Node) -> list[ir.Node]:
    """The node, after those that make its operands which cannot be fed."""
    return [*upstream(outer_inputs(node), lambda value: not _needs_its_node(value)), node]


def probes_of(node: ir.Node, opset: int, ir_version: int, samples: Samples, *, is_dynamic: bool) -> list[Probe]:
    """The node counts as working if any of these does. There are none if it cannot be tried alone.

    An operand that follows from sizes is stored, as the runtime may well fold it. If that leaves the model without
    inputs, which some runtimes refuse, a second probe feeds the first operand.
    """
    nodes = nodes_of(node)
    results = [value for position, value in enumerate(node.outputs) if wants(node, position)] or node.outputs[:1]
    others = (one for one in all_nodes(nodes) if one is not node)
    if not all(map(_can_cross, results)) or any(_means_otherwise(one, opset) for one in others):
        return []
    if any(subgraphs(one) and one.graph is None for one in nodes):  # a draft's values have no names yet
        return []
    read = [value for one in nodes for value in outer_inputs(one) if value.producer() not in nodes]
    expected = samples.computed([*results, *read])[: len(results)]
    operands = {value: samples.operand(value) for value in read}
    is_doubtful = any(tensor is None for tensor in expected) and _is_nested(node)  # its branch may not be taken
    if is_doubtful or any(tensor is None for tensor in operands.values()):
        return []
    share = None if is_random(node) else precision(nodes, is_optimized=True)

    def feeding(fed: dict[ir.Value, Any]) -> Probe:
        stored = {value: tensor for value, tensor in operands.items() if value not in fed}
        outputs = dict(zip(results, expected, strict=True))
        model, feed = protos.model_of(nodes, opset, ir_version, stored, fed, outputs, is_dynamic=is_dynamic)
        return Probe(model, feed, expected, share, [leeway_of(one, is_strict=True) for one in results])

    if data := {value: tensor for value, tensor in operands.items() if not is_stored(value)}:
        return [feeding(data)]
    computed = [value for value in operands if stored_tensor(value) is None] or list(operands)
    return [feeding({}), *(feeding({value: operands[value]}) for value in computed[:1] if _can_cross(value))]


def _can_cross(value: ir.Value) -> bool:
    """Whether every runner can take and return such a value."""
    return value.type is None or (isinstance(value.type, ir.TensorType) and not is_narrow(value.type))


def _needs_its_node(value: ir.Value) -> bool:
    return not _can_cross(value) and value.producer() is not None and stored_tensor(value) is None


def _means_otherwise(node: ir.Node, opset: int) -> bool:
    return not node.domain and schemas.since(node.op_type, node.version or opset) != schemas.since(node.op_type, opset)


def _is_nested(node: ir.Node) -> bool:
    """A draft is judged by the nodes that it reads."""
    graphs = (value.graph for value in (*node.outputs, *node.inputs) if value is not None and value.graph is not None)
    graph = next(graphs, None)
    return graph is None or not any(value.meta.get(MODEL_INPUT) for value in graph.inputs)
