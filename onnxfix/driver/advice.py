"""Names the `--freeze-value` or `--outputs` that would remove a node for which there is no repair."""

import shlex
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnxfix.findings import Occurrence
from onnxfix.graph import all_nodes, label, op_name, origin, stored_tensor
from onnxfix.graph.extraction import reads
from onnxfix.graph.freezing import freezing_flags
from onnxfix.graph.nodes import SMALL, all_values
from onnxfix.graph.provenance import Provenance, provenance, upstream
from onnxfix.graph.values import element_count
from onnxfix.legality import Target

_LARGEST_SETTING = 8  # elements. A larger input is data.
_MOST_OUTPUTS = 8


def with_options_to_add(
    remaining: Sequence[Occurrence], others: Sequence[Occurrence], graph: ir.Graph, target: Target
) -> list[Occurrence]:
    """`others` are the problems of the whole model, which have their advice already."""
    blocking = {one.where for one in remaining if target.is_blocked_by(one.problem)}
    if not blocking:
        return list(remaining)
    places = {
        name: (node, inner)
        for node in graph
        for inner in all_nodes([node])
        for name in (label(inner), *(value.name for value in inner.outputs))
        if name in blocking
    }
    # Where fixed sizes are needed anyway, they often cure these nodes too.
    needs_sizes = any("--freeze-shape" in (one.reason or "") for one in (*remaining, *others))
    may_cut = blocking <= places.keys() and not needs_sizes
    cut = _cutting_flags(graph, {node for node, _ in places.values()}) if may_cut else ""

    def advised(one: Occurrence) -> Occurrence:
        if one.where not in places or not target.is_blocked_by(one.problem):
            return one
        if flags := next(filter(None, (_freezing_flags(node, graph) for node in places[one.where])), None):
            return one._replace(reason=f"{one.reason}; if you always pass the same value, add {flags}")
        is_last_resort = cut and "--" not in (one.reason or "").replace("--custom-op", "")
        return (
            one._replace(reason=f"{one.reason}; to do this step outside the model, add {cut}")
            if is_last_resort
            else one
        )

    return list(map(advised, remaining))


def _freezing_flags(node: ir.Node, graph: ir.Graph) -> str:
    """The options that make a constant of the node's operands, as far as those follow from small inputs alone."""
    names, needs_sizes = dict[str, None](), False
    for operand in filter(None, node.inputs):
        nodes = list(upstream([operand], lambda value: provenance(value) != Provenance.DATA))
        read = [operand, *(value for one in nodes for value in reads(one))]
        sources = [value for value in read if value.producer() is None and stored_tensor(value) is None]
        if sources and all(value.graph is graph and _is_setting(value, node) for value in sources):
            names |= dict.fromkeys(value.name or "" for value in sources)
            needs_sizes |= Provenance.SIZES in map(provenance, read)
    flags = [f"--freeze-value {shlex.quote(f'{name}=VALUE')}" for name in names]
    is_all_it_reads = len(names) >= sum(not value.is_initializer() for value in graph.inputs)
    return "" if is_all_it_reads else " ".join([*flags, *[freezing_flags(graph)] * needs_sizes])


def _is_setting(value: ir.Value, reader: ir.Node) -> bool:
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    return element_count(value) <= (1 if is_float and op_name(reader) != "Resize" else _LARGEST_SETTING)


def _cutting_flags(graph: ir.Graph, unwanted: set[ir.Node]) -> str:
    """The options that end the model before these nodes, if that keeps most of it."""
    tail = set(unwanted)
    for node in graph:
        if any(value.producer() in tail for value in reads(node)):
            tail.add(node)
    needed = dict.fromkeys([*graph.outputs, *(value for node in graph if node in tail for value in reads(node))])
    ends = [v for v in needed if (source := v.producer()) and source not in tail and provenance(v) == Provenance.DATA]
    lost = _weight(value for node in tail for value in reads(node))
    if not 0 < len(ends) <= _MOST_OUTPUTS or 2 * lost > _weight(all_values(graph)) or any(map(_is_new, ends)):
        return ""
    return " ".join(f"--outputs {shlex.quote(value.name or '')}" for value in ends)


def _weight(values: Iterable[ir.Value]) -> int:
    return sum(tensor.size for tensor in map(stored_tensor, set(values)) if tensor and tensor.size > SMALL)


def _is_new(value: ir.Value) -> bool:
    """Whether a rewrite gave the value its name, so that the user's file does not have it."""
    source = value.producer()
    return bool(source and (made := origin(source)) and (value.name or "").startswith(f"{made.label}/"))
