"""Converts a float32 model to float16, for `--float16`."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, attribute, consumers, op_name, stored_tensor
from onnxfix.graph.fills import fills
from onnxfix.graph.nodes import ASK_FOR_SIZES, SMALL, all_values
from onnxfix.legality import Effect, Problem, Release, float16, validity
from onnxfix.legality.data_flow import is_data
from onnxfix.legality.float16 import LARGEST, SMALLEST_NORMAL
from onnxfix.legality.kernels import table_problems
from onnxfix.passes.float16.patterns import patterns, until_reduced
from onnxfix.passes.float16.retyping import (
    FLOAT,
    HALF,
    PRODUCTS,
    Retyper,
    drafted_in_float16,
    operands_to_retype,
    product_scales,
)
from onnxfix.passes.quantized.scaling import derived
from onnxfix.rewrite import Context, Defect, repairs

_PROBLEM = Problem(float16.CONVERSION, "the model computes in float32", Effect.HINT)
_FOLLOWERS = ("Cast", *ASK_FOR_SIZES)  # these read whichever type there is
_SUMS = ("CumSum", "ReduceSum")  # a kernel may round after each term, which emulation does not show
_SIZED_BY_FLOATS = ("Resize", "Upsample")
_HALF_FILL = 2.0**15  # it masks as well as any other, and leaves room for the scores that are added to it


@repairs
def convert_to_float16(context: Context) -> Iterator[Defect]:
    """Compute in float16, except where that would change the answers. Inputs and outputs keep their types.

    It fires with `--float16`. These stay in float32: what `keep-in-float32` would widen, sums along an axis, arithmetic
    on sizes, nodes for which the target has no float16 kernel, and the readers of a constant that float16 cannot hold,
    such as an epsilon of 1e-12. A mask is computed in float32, and its fill is cut to -32,768 where it meets the
    scores.
    """
    if not context.options.float16:
        return
    graph = context.model.graph
    masks = {value: fill for value, fill in fills(graph).items() if fill > _HALF_FILL and value.dtype == FLOAT}
    masking = {node for value in masks if (node := value.producer()) and _masks_scores(node, masks)}
    plans = () if float16.lacks_float32(context.target.releases) else context.target.wide_tensors
    learned = {tensor.name: tensor.scale for plan in plans for tensor in plan}
    wide = {value: learned[value.name] for value in all_values(graph) if value.name in learned and value not in masks}
    exact = {value for pattern in patterns(graph, FLOAT) for value in pattern.tensors if value not in masks}
    exact |= {*_sizes(graph), *_beyond_float16(graph, masks)} | {v for v in masks if v.producer() not in masking}
    wide |= dict.fromkeys(exact, 0)

    def stays(node: ir.Node) -> bool:
        values = [value for value in (*node.inputs, *node.outputs) if not (node in masking and value in masks)]
        return op_name(node) in _SUMS or (any(value in wide for value in values) and not product_scales(node, wide))

    floats = [node for node in all_nodes(graph) if operands_to_retype(node, context.editor.opset, HALF)]
    if nodes := [node for node in floats if not stays(node) and _has_kernel_in_float16(node, context)]:
        counted = [sum(op_name(node) not in _FOLLOWERS for node in some) for some in (nodes, floats)]
        description = f"Converted {counted[0]:,} of its {counted[1]:,} float32 nodes to float16."
        products = (node for node in floats if op_name(node) in PRODUCTS and stays(node))
        kept = [node for node in products if exact.isdisjoint([*node.inputs, *node.outputs])]
        mend = partial(_convert, context, nodes, masking, masks, wide, kept)
        yield Defect(_PROBLEM, mend=mend, loss="it rounds to float16", description=description)


def _masks_scores(node: ir.Node, masks: Mapping[ir.Value, float]) -> bool:
    """Whether it puts one mask onto the scores that a Softmax then reads."""
    readers = {op_name(reader) for reader in consumers(node.outputs[0])} - set(ASK_FOR_SIZES)
    is_last = readers == {"Softmax"} and not node.outputs[0].is_graph_output()
    return op_name(node) in ("Add", "Where") and is_last and sum(value in masks for value in node.inputs) == 1


def _sizes(graph: ir.Graph) -> set[ir.Value]:
    """The floats that are computed from sizes, and become sizes again. Rounding one would change a shape."""
    pending: list[ir.Value | None] = []
    for node in all_nodes(graph):
        is_to_integer = op_name(node) == "Cast" and (dtype := node.outputs[0].dtype) and dtype.is_integer()
        pending += node.inputs if is_to_integer else node.inputs[1:] if op_name(node) in _SIZED_BY_FLOATS else ()
    found: set[ir.Value] = set()
    while pending:
        if (value := pending.pop()) and value.dtype == FLOAT and value not in found and not is_data(value):
            found.add(value)
            pending += source.inputs if (source := value.producer()) else ()
    return {value for value in found if stored_tensor(value) is None}


def _beyond_float16(graph: ir.Graph, masks: Mapping[ir.Value, float]) -> Iterator[ir.Value]:
    """The constants that would become infinite or vanish, and the tensors that carry them on."""
    for value in all_values(graph):
        node = value.producer()
        tensor = attribute(node, "value") if node and op_name(node) == "ConstantOfShape" else stored_tensor(value)
        if tensor is None or tensor.dtype != FLOAT or value in masks:
            continue
        magnitudes = np.abs(tensor.numpy())
        largest = magnitudes.max(initial=0, where=np.isfinite(magnitudes))
        if largest > LARGEST or (0 < largest < SMALLEST_NORMAL and tensor.size == 1):
            yield value
            yield from until_reduced(value)


def _has_kernel_in_float16(node: ir.Node, context: Context) -> bool:
    """Other problems are left to their passes, which can cure some of them in float16."""
    opset, target = context.editor.opset, context.target

    def lacking(candidate: ir.Node) -> set[Release]:
        problems = table_problems(validity.signature_of(candidate, opset), target.runtimes)
        return {release for problem in problems for release in problem.releases & target.releases}

    with drafted_in_float16(node, opset, operands_to_retype(node, opset, HALF)) as narrow:
        return not validity.damage(narrow) and lacking(narrow) <= lacking(node)


def _convert(
    context: Context,
    nodes: list[ir.Node],
    masking: set[ir.Node],
    masks: Mapping[ir.Value, float],
    wide: Mapping[ir.Value, float],
    products_in_float32: list[ir.Node],
) -> None:
    editor = context.editor
    scaled = {node: scales for node in nodes if (scales := product_scales(node, wide))}
    clipped: dict[tuple[object, ir.Value], ir.Value] = {}
    for node in (node for node in nodes if node in masking):
        ((position, mask),) = ((at, value) for at, value in enumerate(node.inputs) if value and value in masks)
        if (node.graph, mask) not in clipped:
            op = Builder(editor.opset)
            clipped[node.graph, mask] = op.Min(op.Max(mask, -_HALF_FILL), _HALF_FILL)
            editor.insert(op.take(), before=node)
        editor.set_input(node, position, clipped[node.graph, mask])
    retyper = Retyper(editor, HALF)
    for node in nodes:
        if node in scaled:
            retyper.scale_product(node, scaled[node])
        elif op_name(node) not in _FOLLOWERS or retyper.has_twin(node.inputs[0]):
            retyper.retype(node)
    for node in products_in_float32:
        _store_weights_in_float16(editor, node, wide)


def _store_weights_in_float16(editor: Editor, node: ir.Node, wide: Mapping[ir.Value, float]) -> None:
    """A product that computes in float32 needs float32 on disk only for a weight whose own digits matter."""
    for position, value in enumerate(node.inputs):
        # A shared weight is left alone, since another reader may keep it in the file as float32.
        tensor = stored_tensor(value) if value and value not in wide and len(value.uses()) == 1 else None
        if tensor is not None and tensor.size > SMALL:
            op = Builder(editor.opset)
            widened = op.Cast(derived(op, tensor, HALF, tensor.shape.numpy(), np.asarray), to=FLOAT)
            editor.insert(op.take(), before=node)
            editor.set_input(node, position, widened)
