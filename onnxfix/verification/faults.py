"""Finds the node, or the two nodes that an optimizer matches, at which a runtime goes wrong."""

import contextlib
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from onnxfix.files.writing import in_memory
from onnxfix.graph import Builder, Editor, all_nodes, op_name, rank, stored_tensor, subgraphs, type_name
from onnxfix.graph.chains import ELIMINATED, barrier, producers
from onnxfix.graph.inference import restore_declarations
from onnxfix.graph.nodes import attribute_key
from onnxfix.runtime import RunFailure, outputs_of
from onnxfix.runtime.placement import WHOLE_MODEL, Placed
from onnxfix.runtime.rigs import Rig
from onnxfix.verification import optimizers, reproducers
from onnxfix.verification.compare import shape_difference
from onnxfix.verification.inputs import Feed
from onnxfix.verification.judge import Judge, Judgement
from onnxfix.verification.narrow_types import is_numpy_type
from onnxfix.verification.subject import Oracle
from onnxfix.verification.tolerance import leeway_of

_NAMED_NODE = re.compile(r"Name:'(.*?)'|Node \((.*?)\)|name '(.*?)'")
_NAMED_OPERATOR = re.compile(r"running (\w+) node|Op \((\w+)\)")
_MOST_SHIELDED_RUNS = 40
_MOST_SEGMENTS = 48
_Item = TypeVar("_Item")


@dataclass
class Location:
    suspects: list[tuple[ir.Node, ...]] = field(default_factory=list)  # each one node, or a node and its reader
    way_around: str | None = None  # a session option, if the optimizer is at fault
    amplifier: ir.Node | None = None  # it is right alone, and turns rounding errors into a difference
    reproducer: Callable[[], dict[str, bytes]] | None = None


class Verdict(NamedTuple):
    """On one stretch of the graph."""

    fault: str | None = None
    is_blind: bool = False


class Locator:
    """The oracle gives what a stretch of the result should compute. Without one, only failures can be found."""

    def __init__(self, judge: Judge, rig: Rig, oracle: Oracle | None, feed: int | None) -> None:
        self._judge, self._rig, self._oracle, self._result = judge, rig, oracle, judge.result
        self._feeds = judge.reference.feeds[feed or 0 :][:1]
        self._nodes = list(judge.result.model.graph)

    def locate(self, seen: Judgement) -> Location:
        """`seen` is from a trial with optimizations on."""
        if not self._rig.has_optimizer or not self._judge.run(self._rig, "none").matches:
            return self.node("none", seen)
        way_around = optimizers.way_around(lambda level, off: self._judge.run(self._rig, level, off).matches)
        found = Location(edges) if (edges := self._fused_edges("all")) else self.node("all", seen)
        found.way_around, found.amplifier = way_around, None
        return found

    def node(self, level: str, seen: Judgement) -> Location:
        """The last node of the shortest beginning of the graph that goes wrong."""
        by_values = seen.ran and self._rig.computes
        if by_values and self._oracle is None:
            return Location()
        named = self._named_in(seen.detail)
        hints = [
            at + step for at, node in enumerate(self._nodes) if named and named in all_nodes([node]) for step in (0, 1)
        ]
        good, bad, is_confirmed = 0, len(self._nodes), False
        while bad - good > 1:
            middle = next((hint for hint in hints if good < hint < bad), (good + bad) // 2)
            if self._try(0, middle, level, by_values).fault:
                bad, is_confirmed = middle, True
            else:
                good = middle
        if not bad or not (is_confirmed or self._try(0, bad, level, by_values).fault):
            only = self._nodes[0] if len(self._nodes) == 1 else named  # a fault need not show in every run
            return Location([(only,)] if only else [])
        node = self._nodes[good]
        alone = self._try(good, bad, level, by_values)
        suspects: list[tuple[ir.Node, ...]] = [(named if named and named in all_nodes([node]) else node,)]
        if not (alone.fault or alone.is_blind):
            if level != "none":  # the optimizer sees through a copy, so it takes another form of one of these
                suspects += [(source,) for source in producers(node) if stored_tensor(source.outputs[0]) is None]
            elif by_values and self._amplifies(good):
                return Location(amplifier=node)
            elif self._rig.has_optimizer and not self._judge.run(self._rig, level).matches:
                suspects = self._fused_edges(level) or suspects  # Casts are merged at every level
        return Location(suspects, reproducer=lambda: self._reproducer(good if alone.fault else 0, bad))

    def _amplifies(self, position: int) -> bool:
        """Whether the oracle too gives other results for this node on the inputs that it gets in the rig."""
        model = self._result.segment(position, position + 1)
        tolerance, leeways = self._judge.tolerance(list(model.graph), []), list(map(leeway_of, model.graph.outputs))
        in_rig: Any = partial(self._rig.attempt, level="none")
        trusted, own = self._feeds_for(model), self._feeds_for(model, in_rig)
        with contextlib.suppress(RunFailure), self._result.temporary(model) as path:
            if trusted and own and self._oracle:
                wanted, moved = map(outputs_of, self._oracle(path, trusted + own))
                return not all(map(tolerance.accepts, moved, wanted, leeways))
        return True

    def beyond_read_backs(self) -> tuple[Judgement, Location, int]:
        """Dry-run the graph in ever shorter stretches, each on tensors from the oracle. Also counts the nodes left."""
        pending, untried = [(0, len(self._nodes))], 0
        for _ in range(_MOST_SEGMENTS if self._oracle else 0):
            if not pending:
                break
            start, stop = pending.pop()
            fault, is_blind = (
                Verdict(is_blind=True) if stop - start == len(self._nodes) else self._try(start, stop, "all")
            )
            if stop - start > 1 and (fault or is_blind):
                pending += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
            elif fault:
                where = Location([(self._nodes[start],)], reproducer=partial(self._reproducer, start, stop))
                return Judgement(False, float("inf"), detail=fault, ran=False, feed=0), where, 0
            else:
                untried += is_blind
        return Judgement(True), Location(), untried + sum(stop - start for start, stop in pending)

    def _named_in(self, error: str) -> ir.Node | None:
        names = {name for groups in _NAMED_NODE.findall(error) for name in groups}
        if by_name := next((node for node in all_nodes(self._nodes) if node.name in names), None):
            return by_name
        ops = {op for groups in _NAMED_OPERATOR.findall(error) for op in groups}
        of_its_type = [node for node in all_nodes(self._nodes) if node.op_type in ops]
        return of_its_type[0] if len(of_its_type) == 1 else None

    def _try(self, start: int, stop: int, level: str, by_values: bool = False) -> Verdict:
        model = self._result.segment(start, stop)
        if not model.graph.outputs:
            return Verdict()
        tolerance = self._judge.tolerance(list(model.graph), [])
        leeways = list(map(leeway_of, model.graph.outputs))
        if (feeds := self._feeds_for(model)) is None:
            return Verdict(is_blind=True)
        with self._result.temporary(model, as_it_is=not self._rig.is_fed) as path:
            try:
                got = [outputs_of(run) for run in self._rig.attempt(path, feeds, level)]
            except RunFailure as failure:
                return Verdict(str(failure))
            if not got or got[0] is None:
                return Verdict(is_blind=bool(got) and self._rig.has_optimizer)
            wanted: Any = None
            with contextlib.suppress(RunFailure):
                wanted = self._oracle and outputs_of(self._oracle(path, feeds)[0])
        for actual, expected, leeway in zip(got[0], wanted or (), leeways, strict=False):
            if misshapen := shape_difference(actual, expected).detail:
                return Verdict(f"its output {misshapen}")
            if by_values and not tolerance.accepts(actual, expected, leeway):
                return Verdict("its output differs")
        return Verdict(is_blind=by_values and not wanted)

    def _feeds_for(self, segment: ir.Model, oracle: Oracle | None = None) -> list[Feed] | None:
        """None if the tensors that it reads cannot be had."""
        given = {value.name for value in self._result.model.graph.inputs}
        cut = [value.name or "" for value in segment.graph.inputs if value.name not in given]
        if not (cut and self._feeds):
            return self._feeds
        with contextlib.suppress(RunFailure):
            if (oracle := oracle or self._oracle) and (captured := self._result.capture(oracle, cut, self._feeds)[0]):
                return [self._feeds[0] | captured]
        return None

    def _reproducer(self, start: int, stop: int) -> dict[str, bytes]:
        model = self._result.segment(start, stop)
        names, feed = {value.name for value in model.graph.inputs}, (self._feeds_for(model) or [{}])[0]
        restore_declarations(model.graph)
        content = in_memory(model).SerializeToString()
        return reproducers.files({"fault": content}, {name: item for name, item in feed.items() if name in names})

    def _fused_edges(self, level: str) -> list[tuple[ir.Node, ...]]:
        """The fewest kinds of edge on which a copy cures the fault."""
        edges = {_kind(*edge): edge for edge in _edges(self._result.model.graph)}

        def is_cured_by(kinds: Sequence[Hashable]) -> bool:
            model, chosen = self._result.fresh_model(), set(kinds)
            editor = Editor(model)
            for source, reader in [edge for edge in _edges(model.graph) if _kind(*edge) in chosen]:
                for position, value in enumerate(reader.inputs):
                    if value is not None and _source_of(value) is source:
                        copy = barrier(op := Builder(editor.opset), value)
                        editor.insert(op.take(), before=reader)
                        editor.set_input(reader, position, copy)
            with self._result.temporary(model) as path:
                return self._judge.run(self._rig, level, copy=path).matches

        kinds = list(edges)
        return [edges[kind] for kind in _fewest(kinds, is_cured_by)] if kinds and is_cured_by(kinds) else []


def located(stranded: Sequence[Placed], model: ir.Model) -> Location:
    """The log names no node if all are on the CPU, and the optimizer gives its own names to those that it remakes."""
    ops, names = (set(column) for column in zip(*stranded, strict=True))
    nodes = [node for node in all_nodes(model.graph) if op_name(node) != "Constant"]
    by_name = [node for node in nodes if node.name in names]
    return Location(
        [(node,) for node in by_name or nodes if by_name or not ops.isdisjoint([node.op_type, WHOLE_MODEL])]
    )


def _edges(graph: ir.Graph) -> list[tuple[ir.Node, ir.Node]]:
    """Where a copy can stand: between two nodes that an optimizer does not simply drop."""
    found = []
    for reader in all_nodes(graph):
        for value in filter(None, reader.inputs) if reader.op_type not in ELIMINATED else ():
            source = _source_of(value)
            is_plain = isinstance(value.type, ir.TensorType) and (
                is_numpy_type(value.type.dtype) or value.type.dtype == ir.DataType.BFLOAT16
            )
            if source and is_plain and stored_tensor(value) is None and rank(value) is not None:
                found.append((source, reader))
    return found


def _source_of(value: ir.Value) -> ir.Node | None:
    source = value.producer()
    while source and source.op_type in ELIMINATED and source.inputs[0]:
        source = source.inputs[0].producer()
    return source


def _kind(*nodes: ir.Node) -> Hashable:
    """Networks repeat their layers, and so their faults."""
    return tuple(
        (op_name(node), () if subgraphs(node) else attribute_key(node), *((type_name(v), rank(v)) for v in node.inputs))
        for node in nodes
    )


def _fewest(items: list[_Item], suffices: Callable[[Sequence[_Item]], bool]) -> list[_Item]:
    """Drop ever smaller shares of a list that suffices, while the rest still does."""
    size, runs = len(items), 0
    while size > 1 and runs < _MOST_SHIELDED_RUNS:
        size, start = (size + 1) // 2, 0
        while start < len(items) and runs < _MOST_SHIELDED_RUNS:
            rest, runs = items[:start] + items[start + size :], runs + 1
            if rest and suffices(rest):
                items = rest
            else:
                start += size
    return items
