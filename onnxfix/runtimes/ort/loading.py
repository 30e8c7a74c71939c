"""The graph that ONNX Runtime places: bodies inlined, constants folded, and equal nodes merged."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

import onnx_ir as ir

from onnxfix.errors import Unsupported
from onnxfix.graph import Builder, attribute, dims, functions, op_name, stored_tensor
from onnxfix.graph.folded import is_repeatable
from onnxfix.graph.inference import declared
from onnxfix.graph.nodes import ASK_FOR_SIZES, attribute_key, detach
from onnxfix.graph.values import shape_dims, small_constant
from onnxfix.legality.folding import folding_releases
from onnxfix.legality.forecast import Survivor
from onnxfix.legality.validity import signature_of
from onnxfix.runtimes import Release
from onnxfix.runtimes.versions import Version

_SHAPE_OPERANDS = dict.fromkeys("Expand Pad Reshape Resize Slice Split Tile TopK".split(), 1)  # where they start
_SHAPE_OPERANDS |= {"ConstantOfShape": 0, "Range": 0}
_SIZES_UNKNOWN_THROUGH = {"Einsum": Version(1, 19), "OneHot": Version(1, 22)}  # only the rank is inferred
_LARGEST_SHARED_CONSTANT = 8  # elements (constant_sharing.cc)
_DEEPEST_INLINING = 4

_Body = tuple[list[ir.Node], list[ir.Value | None]]  # its nodes and its outputs


class Bodies(contextlib.ExitStack):
    """Expands each node's function body once for all releases. On exit, detaches the bodies from the model."""

    def __init__(self, opset: int) -> None:
        super().__init__()
        self.opset = opset
        self._expanded: dict[ir.Node, _Body | None] = {}

    def of(self, node: ir.Node) -> _Body | None:
        if node not in self._expanded:
            self._expanded[node], op = None, Builder(self.opset)
            with contextlib.suppress(Unsupported):
                outputs, nodes = functions.expand(op, node), op.take()
                self._expanded[node] = nodes, outputs
                self.callback(detach, nodes)
        return self._expanded[node]


class Loader:
    def __init__(self, release: Release, bodies: Bodies, is_inlined: Callable[[ir.Node], bool]) -> None:
        self._release, self._bodies, self._is_inlined = release, bodies, is_inlined
        self._folded: set[ir.Value] = set()
        self._not_inferred: set[ir.Value] = set()  # onnxfix knows more about their sizes than ONNX Runtime does
        self._same: dict[ir.Value | None, ir.Value | None] = {}
        self._equals: dict[Hashable, list[ir.Node]] = defaultdict(list)

    def is_constant(self, value: ir.Value) -> bool:
        return value in self._folded or (value.producer() is None and stored_tensor(value) is not None)

    def survivors(self, nodes: Iterable[ir.Node], owner: ir.Node | None = None, depth: int = 0) -> Iterator[Survivor]:
        for node in nodes:
            inputs = tuple(self._same.get(value, value) for value in node.inputs)
            if depth < _DEEPEST_INLINING and self._is_inlined(node) and (body := self._bodies.of(node)):
                yield from self.survivors(body[0], owner or node, depth + 1)
                self._same |= {old: self._same.get(new, new) for old, new in zip(node.outputs, body[1], strict=False)}
            elif op_name(node) == "Constant" or (not owner and self._folds(node, inputs)):
                self._folded.update(node.outputs)
            elif owner:  # a body is inlined after the optimizer has run
                yield Survivor(node, inputs, owner, [node])
            elif _does_nothing(node):
                self._same[node.outputs[0]] = inputs[0]
            elif (duplicates := self._duplicates(node, inputs))[0] is not node:
                self._same.update(zip(node.outputs, duplicates[0].outputs, strict=True))
            else:
                self._track_sizes(node, inputs)
                yield Survivor(node, inputs, node, duplicates)

    def _folds(self, node: ir.Node, inputs: tuple[ir.Value | None, ...]) -> bool:
        if op_name(node) == "Shape" and inputs and _is_fixed(dims(inputs[0])) and inputs[0] not in self._not_inferred:
            return True
        if not (all(value is None or self.is_constant(value) for value in inputs) and is_repeatable(node)):
            return False
        signature = signature_of(node, self._bodies.opset)
        return self._release in folding_releases(signature) and not any("(" in (t or "") for t in signature.outputs)

    def _duplicates(self, node: ir.Node, inputs: tuple[ir.Value | None, ...]) -> list[ir.Node]:
        if not is_repeatable(node) or any(value.is_graph_output() for value in node.outputs):
            return [node]
        key = node.graph, op_name(node), attribute_key(node), tuple(map(self._identity, inputs)), len(node.outputs)
        self._equals[key].append(node)
        return self._equals[key]

    def _identity(self, value: ir.Value | None) -> Hashable:
        known = small_constant(value) if value is not None and self.is_constant(value) else None
        if known is None or known.size > _LARGEST_SHARED_CONSTANT:
            return value
        return known.dtype, known.shape, known.tobytes()

    def _track_sizes(self, node: ir.Node, inputs: tuple[ir.Value | None, ...]) -> None:
        """Note unknown sizes. ONNX Runtime infers none through arithmetic, but trusts what the file declares."""
        given = inputs[_SHAPE_OPERANDS.get(node.op_type, len(inputs)) :]
        is_computed = any(value is not None and not self.is_constant(value) for value in given)
        if (
            is_computed
            or hides_sizes(node.op_type, self._release)
            or (node.op_type not in ASK_FOR_SIZES and not self._not_inferred.isdisjoint(inputs))
        ):
            self._not_inferred.update(value for value in node.outputs if not _is_declared_fixed(value))


def hides_sizes(op: str, release: Release) -> bool:
    return op in _SIZES_UNKNOWN_THROUGH and release.version <= _SIZES_UNKNOWN_THROUGH[op]


def _is_fixed(shape: tuple[object, ...] | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


def _is_declared_fixed(value: ir.Value) -> bool:
    declaration = declared(value)
    return bool(declaration and declaration.shape is not None and _is_fixed(shape_dims(declaration.shape)))


def _does_nothing(node: ir.Node) -> bool:
    if node.domain or len(node.inputs) != 1 or len(node.outputs) != 1 or node.outputs[0].is_graph_output():
        return False
    is_idle_cast = node.op_type == "Cast" and node.inputs[0] and node.inputs[0].dtype == attribute(node, "to")
    return node.op_type in ("Identity", "Dropout") or bool(is_idle_cast)
