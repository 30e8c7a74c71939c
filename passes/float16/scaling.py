"""Keeps tensors within float16's range on a target that has no float32, where that leaves the answers as they are."""

import math
from collections.abc import Iterator, Mapping
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, attribute, consumers, label, op_name, stored_tensor
from onnxfix.graph.fills import MOVES, fills
from onnxfix.graph.nodes import ASK_FOR_SIZES, SMALL, all_values, wants
from onnxfix.graph.values import Array
from onnxfix.legality import Effect, Problem, Trait, float16, releases_with, validity
from onnxfix.legality.float16 import LARGEST, WideTensor
from onnxfix.passes.float16.patterns import exponent
from onnxfix.passes.float16.retyping import FLOAT, HALF, PRODUCTS
from onnxfix.passes.quantized.scaling import derived
from onnxfix.rewrite import Context, Defect, repairs

# If all their float operands have one scale, their results have it too.
_LINEAR = MOVES | frozenset(
    """Abs Add AveragePool Cast Concat CumSum GlobalAveragePool GlobalMaxPool LeakyRelu Max MaxPool Mean Min Neg
    ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Sub Sum Where""".split()
)
_POWERS = {"Reciprocal": -1, "ReduceSumSquare": 2, "Sqrt": 0.5}
_NORMS = frozenset(
    "GroupNormalization InstanceNormalization LayerNormalization RMSNormalization SimplifiedLayerNormalization".split()
)
_INVARIANT = _NORMS | {"ArgMax", "ArgMin", "LpNormalization", *ASK_FOR_SIZES}  # to their first operand's scale
_FILL = 2.0**14  # three such masks still add up to a finite number
_LARGEST_STEP = 14  # a factor has to be a normal float16 itself
_LEAST_SCALE = 2.0**-40  # a tensor that needs less holds a stand-in for infinity, and its other elements would vanish
_SCALED = "onnxfix.scaled"  # in the `meta` of a value that now has a scaled twin


@repairs
def scale_into_float16(context: Context) -> Iterator[Defect]:
    """Scale the tensors that overflow float16 by a power of two, and cut a mask's fill to what float16 holds.

    It fires only for a target that computes float32 tensors in float16, as an NPU does. A tensor that verification has
    seen to overflow is scaled if every node that reads it can undo that or pass it on: a sum, a product, a power, a
    logarithm or a norm.
    """
    graph, editor = context.model.graph, context.editor
    if not float16.lacks_float32(context.target.releases):
        return

    def problem(message: str) -> Problem:
        return Problem(float16.KIND, message, Effect.WRONG, releases_with(Trait.ROUNDS_FLOAT32))

    masks = fills(graph)
    if beyond := [node for value, fill in masks.items() if fill > LARGEST and (node := value.producer())]:
        yield Defect(
            problem(f"a mask's fill reaches {max(masks.values()):.3g}; float16 ends at {LARGEST:,.0f}"),
            min(map(label, beyond)),
            partial(_cut_fills, editor, masks),
            description=f"Cut the mask's fill to {_FILL:,.0f} in magnitude.",
            caveat="rows that are masked entirely",
        )
    learned = {one.name: one for plan in context.target.wide_tensors for one in plan if one.scale >= _LEAST_SCALE}
    seen = {v: learned[v.name] for v in all_values(graph) if v.name in learned and not v.meta.get(_SCALED)}
    if wide := _scalable(seen):
        mend = cache(partial(_scale, editor, wide))
        faults = [(one.fault, label(node) if (node := v.producer()) else one.name) for v, one in wide.items()]
        for message, where in [one for one in faults if one[0]] or [(float16.TOO_LARGE, "")]:
            yield Defect(problem(message), where, mend, caveat="values so small that they underflow once scaled")


def _cut_fills(editor: Editor, masks: Mapping[ir.Value, float]) -> None:
    def cut(elements: Array) -> Array:
        return np.where(np.isfinite(elements), np.clip(elements, -_FILL, _FILL), elements)

    for value in masks:
        op, node = Builder(editor.opset), value.producer()
        if (tensor := stored_tensor(value)) is not None:
            finite = derived(op, tensor, tensor.dtype, tensor.shape.numpy(), cut)
            for reader, position in [use for use in value.uses() if use.node.outputs[0] in masks]:
                editor.set_input(reader, position, finite)
                finite = reader.inputs[position] or finite
        elif node and op_name(node) == "ConstantOfShape":
            node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(cut(attribute(node, "value").numpy())))


def _scalable(seen: Mapping[ir.Value, WideTensor]) -> dict[ir.Value, WideTensor]:
    """Leaves out each connected group with an overflow that no scale cures, so that the report names its own node."""

    def can_scale(value: ir.Value) -> bool:
        node = value.producer()
        is_made = stored_tensor(value) is not None or (node is not None and _passes_on_a_scale(node))
        return is_made and not value.is_graph_output() and all(_takes_a_scale(*use) for use in value.uses())

    left_out = {value for value in seen if not can_scale(value)}
    pending = [value for value in left_out if seen[value].overflows]
    while pending:
        value = pending.pop()
        nodes = filter(None, [value.producer(), *consumers(value)])
        beside = {other for node in nodes for other in (*node.inputs, *node.outputs) if other and other in seen}
        pending += beside - left_out
        left_out |= beside
    return {value: tensor for value, tensor in seen.items() if value not in left_out}


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in (FLOAT, HALF)


def _power(node: ir.Node) -> float | None:
    is_square = op_name(node) == "Mul" and node.inputs[0] is node.inputs[1]
    power = 2 if is_square else _POWERS.get(op_name(node), exponent(node))
    return power if power in (-1, -0.5, 0.5, 2, 3) else None


def _is_plain(node: ir.Node) -> bool:
    return not validity.damage(node) and not any(wants(node, position) for position in range(1, len(node.outputs)))


def _passes_on_a_scale(node: ir.Node) -> bool:
    name = op_name(node)
    if not (_is_plain(node) and _is_float(node.outputs[0]) and any(map(_is_float, node.inputs))):
        return False
    is_product = name in ("Div", "Mul") or (name in PRODUCTS and (name != "Einsum" or len(node.inputs) == 2))
    return name in _LINEAR or is_product or (_power(node) or 0) > 0


def _takes_a_scale(node: ir.Node, position: int) -> bool:
    is_first = position == 0 and _is_plain(node)
    return _passes_on_a_scale(node) or (is_first and (op_name(node) in (*_INVARIANT, "Log") or bool(_power(node))))


def _scale(editor: Editor, wide: Mapping[ir.Value, WideTensor]) -> None:
    region = {node for v in wide for node in (None if stored_tensor(v) else v.producer(), *consumers(v)) if node}
    scaler = _Scaler(editor, {value: int(math.log2(tensor.scale)) for value, tensor in wide.items()})
    for node in [node for node in all_nodes(editor.model.graph) if node in region]:
        scaler.rewrite(node)
    for value in wide:
        value.meta[_SCALED] = True


class _Scaler:
    """Give it the nodes in order. A scale is written as its exponent: a twin at -3 holds an eighth of the tensor."""

    def __init__(self, editor: Editor, limits: Mapping[ir.Value, int]) -> None:
        self._editor, self._limits = editor, limits  # the largest scale that each tensor may have
        self._scales = {value: scale for value, scale in limits.items() if stored_tensor(value) is not None}
        self._twins: dict[ir.Value, ir.Value] = {}

    def rewrite(self, node: ir.Node) -> None:
        """The result keeps its name and magnitude, behind a Mul that goes if it is unused."""
        op, name, is_wide = Builder(self._editor.opset), op_name(node), node.outputs[0] in self._limits
        scales, scale = self._choose(node, self._limits.get(node.outputs[0], 0))
        operands = [
            value and self._at(op, value, scales[at]) if at in scales else value for at, value in enumerate(node.inputs)
        ]
        if name == "Mul" and _power(node):
            operands = [operands[0]] * 2
        epsilon = {"epsilon": attribute(node, "epsilon", 1e-5) * 4.0 ** scales[0]} if name in _NORMS else {}
        twin = op.like(node, operands, **epsilon)[0]
        result = op.Sub(twin, scales[0] * math.log(2)) if name == "Log" else _times(op, twin, -scale)
        draft = op.draft(node, result)
        self._editor.replace(node, draft)
        if is_wide and (result := draft.outputs[0] or result):
            self._twins[result], self._scales[result], result.meta[_SCALED] = twin, scale, True
            self._editor.abandon([result])

    def _choose(self, node: ir.Node, limit: int) -> tuple[dict[int, int], int]:
        """The scales at which the node reads its operands, by position, and the scale of its result."""
        name = op_name(node)
        now = {at: self._scales.get(value, 0) for at, value in enumerate(node.inputs) if value and _is_float(value)}
        if name in _INVARIANT or name == "Log":
            return {0: now[0]}, 0
        if power := _power(node):
            scale = min(now[0], math.floor(limit / power)) if power > 0 else now[0]
            scale -= scale * power % 1 != 0  # a root needs an even exponent
            return {0: scale}, int(scale * power)
        if name in _LINEAR:
            scale = min(limit, *now.values())
            return dict.fromkeys(now, scale), scale
        signs, tensors = (1, -1 if name == "Div" else 1), list(map(stored_tensor, node.inputs[:2]))
        scale, limit = now[0] + signs[1] * now[1], min(limit, now.get(2, 0))
        # A factor takes any change for free. Otherwise an activation is scaled down, since weights would underflow.
        small = [at for at, one in enumerate(tensors) if one is not None and one.size <= SMALL and not now[at]]
        factors = [] if name in PRODUCTS else small
        if factors or scale > limit:
            at = factors[0] if factors else int(tensors[0] is not None and name != "Div")
            now[at], scale = now[at] + signs[at] * (limit - scale), limit
        return now | ({2: scale} if 2 in now else {}), scale

    def _at(self, op: Builder, value: ir.Value, scale: int) -> ir.Value:
        if (tensor := stored_tensor(value)) is not None and scale:
            return derived(op, tensor, tensor.dtype, tensor.shape.numpy(), lambda array: np.ldexp(array, scale))
        if value in self._twins:
            return _times(op, self._twins[value], scale - self._scales[value])
        return _times(op, value, scale)


def _times(op: Builder, value: ir.Value, scale: int) -> ir.Value:
    while step := max(-_LARGEST_STEP, min(scale, _LARGEST_STEP)):
        value, scale = op.Mul(value, 2.0**step), scale - step
    return value
