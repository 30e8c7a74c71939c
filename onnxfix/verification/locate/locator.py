"""Finds the node, or the two nodes that an optimizer matches, at which a runtime goes wrong."""

import contextlib
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, op_name, rank, stored_tensor, subgraphs, type_name
from onnxfix.graph.chains import ELIMINATED, barrier, producers
from onnxfix.graph.inference import Declaration, declare
from onnxfix.graph.nodes import attribute_key
from onnxfix.graph.unreliable_sizes import SELECTING
from onnxfix.runtimes import Placement, RunFailure, Runner, outputs_of
from onnxfix.runtimes.runner import WHOLE_MODEL, Feed
from onnxfix.verification.compare.arrays import shape_difference
from onnxfix.verification.compare.comparer import Comparer, Comparison
from onnxfix.verification.compare.tolerance import leeway_of
from onnxfix.verification.locate import reproducers
from onnxfix.verification.model_under_test import CAPTURED
from onnxfix.verification.narrow_types import is_numpy_type

_QUOTED = re.compile(r"'([^']*)'|\(([^()]*)\)")
_MOST_MINIMIZING_RUNS = 40
_MOST_SEGMENTS, _MOST_COPIED_NODES = 48, 30_000
_MODEST_MISS = 0.25  # of the outputs' scale; a node that is really wrong mostly moves them by their whole size
_Item = TypeVar("_Item")


@dataclass
class Location:
    suspects: list[tuple[ir.Node, ...]] = field(default_factory=list)  # each is one node, or a node and its reader
    workaround: str | None = None  # a session option, if the optimizer is at fault
    reproducer: Callable[[], dict[str, bytes]] | None = None


class _Finding(NamedTuple):
    """What one segment of the graph showed."""

    fault: str | None = None
    shows_nothing: bool = False


class Locator:
    """Compares segments of the result with the oracle. Without an oracle, it can locate only failures."""

    def __init__(self, comparer: Comparer, runner: Runner, oracle: Runner | None, feed: int | None) -> None:
        self._comparer, self._runner, self._oracle, self._result = comparer, runner, oracle, comparer.result
        self._feeds = comparer.reference.feeds[feed or 0 :][:1]
        self._nodes = list(comparer.result.model.graph)

    def locate(self, seen: Comparison) -> Location:
        """Locate the fault that `seen`, a comparison in a default session, has shown."""
        runner, plain = self._runner, self._runner.unoptimized()
        if plain is runner or not (unoptimized := self._comparer.run(plain)).matches:
            if node := self.wrong_node(plain, seen if plain is runner else unoptimized):
                position = self._nodes.index(node)
                return Location([(node,)], reproducer=partial(self._reproducer, position, position + 1))
            return self._approximated(seen) or self._bisect(plain, seen)
        workaround = runner.workaround(lambda other: self._comparer.run(other).matches)
        found = Location(edges) if (edges := self._fused_edges(runner)) else self._bisect(runner, seen)
        found.workaround = workaround
        return found

    def wrong_node(self, runner: Runner, seen: Comparison) -> ir.Node | None:
        """The first node that is wrong on the reference's tensors. Bisection would blame one that amplifies errors."""
        culprit = seen.culprit
        if culprit is None and seen.ran and seen.feed is not None and runner.computes and self._oracle:
            with contextlib.suppress(RunFailure):
                culprit = next(self._comparer.culprits(runner, [seen.feed]), None)
        sources = (node for node in self._nodes for value in node.outputs if culprit and value.name == culprit.tensor)
        return next(sources, None)

    def _approximated(self, seen: Comparison) -> Location | None:
        """Kernels that only approximate explain a modest miss, although each node is right to the tolerance."""
        suspects = [(node,) for node in all_nodes(self._nodes) if op_name(node) in self._runner.runtime.approximates]
        return Location([*suspects]) if suspects and seen.ran and seen.error < _MODEST_MISS else None

    def _bisect(self, runner: Runner, seen: Comparison) -> Location:
        """Find the shortest prefix of the graph that goes wrong, and blame its last node."""
        by_values = seen.ran and runner.computes
        if by_values and self._oracle is None:
            return Location()
        named = None if seen.ran else self._named_in(seen.detail)
        hints = [
            at + step for at, node in enumerate(self._nodes) if named and named in all_nodes([node]) for step in (0, 1)
        ]
        good, bad, is_confirmed = 0, len(self._nodes), False
        while bad - good > 1:
            middle = next((hint for hint in hints if good < hint < bad), (good + bad) // 2)
            if self._try(0, middle, runner, by_values).fault:
                bad, is_confirmed = middle, True
            else:
                good = middle
        if not bad or not (is_confirmed or self._try(0, bad, runner, by_values).fault):
            only = self._nodes[0] if len(self._nodes) == 1 else named  # a fault need not show in every run
            return Location([(only,)] if only else [])
        node = self._nodes[good]
        alone = self._try(good, bad, runner, by_values)
        suspects: list[tuple[ir.Node, ...]] = [(named if named and named in all_nodes([node]) else node,)]
        if not (alone.fault or alone.shows_nothing):
            if by_values and runner.runtime.is_probed and _decides_on_floats(node):
                return Location()  # it only turns the rounding errors before it into another class or mask
            if runner.runtime.is_probed or (runner is self._runner and runner.unoptimized() is not runner):
                # A copy does not stop this optimizer, so one of these nodes needs another form.
                suspects += [(source,) for source in producers(node) if stored_tensor(source.outputs[0]) is None]
            elif runner is not self._runner and not self._comparer.run(runner).matches:
                suspects = self._fused_edges(runner) or suspects  # Casts are merged even with the optimizer off
        return Location(suspects, reproducer=lambda: self._reproducer(good if alone.fault else 0, bad))

    def beyond_read_backs(self, read_backs: Collection[str]) -> tuple[Comparison, Location, int]:
        """Dry-run the model with these tensors fed from the oracle, and in ever shorter segments if it still stops.

        Also returns how many nodes were untried.
        """
        pending, untried = [(0, len(self._nodes))], 0
        # Each segment costs a copy of the whole graph. Once one has failed, the search has to find the node.
        affordable = min(_MOST_SEGMENTS, 1 + _MOST_COPIED_NODES // len(self._nodes)) if self._oracle else 0
        while pending and affordable:
            start, stop = pending.pop()
            segment = self._result.segment(start, stop, read_backs, SELECTING)
            fault, shows_nothing = self._try_segment(segment, self._runner)
            affordable += 1 if fault else -1
            if stop - start > 1 and (fault or shows_nothing):
                pending += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
            elif fault:
                where = Location([(self._nodes[start],)], reproducer=partial(self._reproducer, start, stop))
                return Comparison.failure(f"{fault}{self._comparer.reference.describe(0)}", 0), where, 0
            else:
                untried += shows_nothing or sum(node.op_type in SELECTING for node in self._nodes[start:stop])
        return Comparison(True), Location(), untried + sum(stop - start for start, stop in pending)

    def _named_in(self, error: str) -> ir.Node | None:
        """A hint: the node whose name the message quotes, or else the only one whose operator it mentions."""
        quoted, words = {text for groups in _QUOTED.findall(error) for text in groups}, set(re.findall(r"\w+", error))
        if by_name := next((node for node in all_nodes(self._nodes) if node.name in quoted), None):
            return by_name
        by_operator = [node for node in all_nodes(self._nodes) if node.op_type in words]
        return by_operator[0] if len(by_operator) == 1 else None

    def _try(self, start: int, stop: int, runner: Runner, by_values: bool = False) -> _Finding:
        return self._try_segment(self._result.segment(start, stop), runner, by_values)

    def _try_segment(self, model: ir.Model, runner: Runner, by_values: bool = False) -> _Finding:
        if not model.graph.outputs:
            return _Finding()
        for value in (*model.graph.inputs, *model.graph.outputs) if runner.runtime.is_probed else ():
            declare(value, Declaration(value.type, value.shape))  # some runtimes refuse any model that lacks these
        tolerance = self._comparer.tolerance(list(model.graph), [], runner=runner if runner.rounds_float32 else None)
        leeways = list(map(leeway_of, model.graph.outputs))
        if (feeds := self._feeds_for(model)) is None:
            return _Finding(shows_nothing=True)
        with self._result.temporary(model, is_fed=runner.is_fed) as path:
            try:
                got = [outputs_of(run) for run in runner.run(path, feeds)]
            except RunFailure as failure:
                return _Finding(str(failure))
            if not got or got[0] is None:
                return _Finding(shows_nothing=bool(got) and runner.is_fed)
            wanted: Any = None
            with contextlib.suppress(RunFailure):
                wanted = self._oracle and outputs_of(self._oracle.run(path, feeds)[0])
        for actual, expected, leeway in zip(got[0], wanted or (), leeways, strict=False):
            if misshapen := shape_difference(actual, expected).detail:
                return _Finding(f"its output {misshapen}")
            if by_values and not tolerance.accepts(actual, expected, leeway):
                return _Finding("its output differs")
        return _Finding(shows_nothing=by_values and not wanted)

    def _feeds_for(self, segment: ir.Model) -> list[Feed] | None:
        """The feeds for a segment, or None if the tensors that it reads cannot be captured."""
        given = {value.name for value in self._result.model.graph.inputs}
        cut = [value.name or "" for value in segment.graph.inputs if value.name not in given]
        if not (cut and self._feeds):
            return self._feeds
        with contextlib.suppress(RunFailure):
            if self._oracle:
                captured = self._result.capture(self._oracle, [n.removesuffix(CAPTURED) for n in cut], self._feeds[0])
                return [{**self._feeds[0], **dict(zip(cut, captured.values(), strict=True))}]
        return None

    def _reproducer(self, start: int, stop: int) -> dict[str, bytes]:
        model = self._result.segment(start, stop)
        return reproducers.files({"fault": model}, (self._feeds_for(model) or [{}])[0])

    def _fused_edges(self, runner: Runner) -> list[tuple[ir.Node, ...]]:
        """The fewest kinds of edge on which inserting a copy, which blocks fusion, fixes the fault."""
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
                return self._comparer.run(runner, copy=path).matches

        kinds = list(edges)
        return [edges[kind] for kind in _fewest(kinds, is_cured_by)] if kinds and is_cured_by(kinds) else []


def _decides_on_floats(node: ir.Node) -> bool:
    reads, gives = (any("float" in (type_name(value) or "") for value in side) for side in (node.inputs, node.outputs))
    return reads and not gives


def stranded_nodes(placement: Placement, graph: ir.Graph) -> Location:
    """Find the stranded nodes by name, or else by operator, since a log may omit names or show new ones."""
    ops, names = (set(column) for column in zip(*placement.stranded, strict=True))
    nodes = [node for node in all_nodes(graph) if op_name(node) != "Constant"]
    by_name = [node for node in nodes if node.name in names]
    inside = {inner for node in by_name for graph in subgraphs(node) for inner in all_nodes(graph)}
    by_name = [node for node in by_name if node not in inside]  # they only follow their If or Loop to the CPU
    return Location(
        [(node,) for node in by_name or nodes if by_name or not ops.isdisjoint([node.op_type, WHOLE_MODEL])]
    )


def _edges(graph: ir.Graph) -> list[tuple[ir.Node, ir.Node]]:
    """The edges where a copy can be inserted: between two nodes that the optimizer does not remove."""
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
    """A key that is equal for similar nodes, since a fault repeats in each layer of a network."""
    return tuple(
        (op_name(node), () if subgraphs(node) else attribute_key(node), *((type_name(v), rank(v)) for v in node.inputs))
        for node in nodes
    )


def _fewest(items: list[_Item], suffices: Callable[[Sequence[_Item]], bool]) -> list[_Item]:
    """Minimize a list by dropping ever smaller chunks of it, as long as the rest `suffices`."""
    size, runs = len(items), 0
    while size > 1 and runs < _MOST_MINIMIZING_RUNS:
        size, start = (size + 1) // 2, 0
        while start < len(items) and runs < _MOST_MINIMIZING_RUNS:
            rest, runs = items[:start] + items[start + size :], runs + 1
            if rest and suffices(rest):
                items = rest
            else:
                start += size
    return items
