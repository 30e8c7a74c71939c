"""Keeps in float32 the part of a float16 model that needs it."""

from collections.abc import Iterator, Mapping
from functools import cache, partial

import onnx_ir as ir

from onnxfix.graph import Editor, all_nodes, consumers, label, op_name, stored_tensor
from onnxfix.graph.nodes import ASK_FOR_SIZES, all_values
from onnxfix.legality import Effect, Problem, float16
from onnxfix.passes.float16.patterns import patterns
from onnxfix.passes.float16.retyping import (
    FLOAT,
    HALF,
    PRODUCTS,
    Retyper,
    operands_to_retype,
    product_scales,
    widen_boundaries,
)
from onnxfix.rewrite import Context, Defect, repairs

_LARGEST_GAP = 4  # nodes between two float32 regions that are widened too, if that saves Casts
_HEAVY = PRODUCTS | {"Attention", "GRU", "LSTM", "RNN"}
_WIDENED = "onnxfix.widened"  # in the `meta` of a float16 value that now has a float32 twin


@repairs
def keep_in_float32(context: Context) -> Iterator[Defect]:
    """Compute the nodes that float16 cannot hold in float32. Weights stay float16 on disk.

    A GPU rounds each node's result to float16, which ends at 65,504. It fires on the patterns that overflow on ordinary
    data, and on the tensors that verification has seen to overflow or to lose digits that matter. A MatMul or Conv
    whose result is only too large stays in float16, on an operand that is scaled down by a power of two.
    """
    graph, target = context.model.graph, context.target
    releases = float16.affected_releases(target.releases, converts=bool(target.wide_tensors))
    if not releases or float16.lacks_float32(releases):
        return
    learned = {tensor.name: tensor for plan in target.wide_tensors for tensor in plan}
    found = list(patterns(graph, HALF))
    seen = {value: learned[value.name] for value in all_values(graph) if value.name in learned and _can_widen(value)}
    wide = {value: tensor.scale for value, tensor in seen.items()}
    wide |= {value: 0 for pattern in found for value in pattern.tensors if value.dtype == HALF}
    faults = [(pattern.message, label(pattern.start)) for pattern in found]
    faults += [(one.fault, label(node)) for value, one in seen.items() if one.fault and (node := value.producer())]
    if wide and not faults:
        faults = [(float16.TOO_LARGE, "")]
    mend = cache(partial(_widen, context.editor, wide))  # the defects share one region, which is widened once
    for message, where in faults:
        yield Defect(Problem(float16.KIND, message, Effect.WRONG, releases), where, mend)


def _can_widen(value: ir.Value) -> bool:
    return value.dtype == HALF and value.producer() is not None and not value.meta.get(_WIDENED)


def _widen(editor: Editor, tensors: Mapping[ir.Value, float]) -> None:
    tensors = dict(tensors)
    for node in list(all_nodes(editor.model.graph)):
        tensors |= {value: tensors.get(value, 0) for value in widen_boundaries(editor, node, tensors)}
    region = {node for value in tensors for node in (value.producer(), *consumers(value)) if node}
    scaled = {node: scales for node in region if (scales := product_scales(node, tensors))}
    region |= _gaps(region - scaled.keys(), editor.opset) - scaled.keys()
    retyper, names = Retyper(editor, FLOAT), {value.name for value in tensors}
    for node in [node for node in all_nodes(editor.model.graph) if node in region]:
        if node in scaled:
            retyper.scale_product(node, scaled[node])
        elif op_name(node) == "Cast" and node.outputs[0].dtype == HALF:
            retyper.widen_cast(node)
        else:
            retyper.retype(node)
    for value in all_values(editor.model.graph):
        if value.name in names:
            value.meta[_WIDENED] = True


def _gaps(region: set[ir.Node], opset: int) -> set[ir.Node]:
    """The small groups of float16 nodes beside the region that need fewer Casts in float32."""

    def operands(node: ir.Node) -> list[ir.Value]:
        return [value for value in node.inputs if value and value.dtype == HALF and stored_tensor(value) is None]

    def readers(node: ir.Node) -> list[ir.Node]:
        found = (reader for value in node.outputs if value.dtype == HALF for reader in consumers(value))
        return [reader for reader in found if op_name(reader) not in ASK_FOR_SIZES]

    def is_light(node: ir.Node) -> bool:
        is_cheap = op_name(node) not in _HEAVY and not node.domain
        return node not in region and is_cheap and bool(operands_to_retype(node, opset, FLOAT))

    def casts(values: set[ir.Value], in_float32: set[ir.Node]) -> int:
        return sum(
            any((reader in in_float32) != (value.producer() in in_float32) for reader in consumers(value))
            or (value.is_graph_output() and value.producer() in in_float32)
            for value in values
        )

    joined: set[ir.Node] = set()
    for first in filter(is_light, {reader for node in region for reader in readers(node)}):
        group = [first]
        for node in group:
            group += [reader for reader in dict.fromkeys(readers(node)) if reader not in group and is_light(reader)]
            if len(group) > _LARGEST_GAP:
                break
        else:
            values = {value for node in group for value in (*operands(node), *node.outputs) if value.dtype == HALF}
            if casts(values, region | set(group)) < casts(values, region):
                joined.update(group)
    return joined
