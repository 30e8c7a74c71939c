"""Patterns of several nodes, such as `Chain("MatMul Reshape|Transpose* [BatchNormalization]")`.

onnxscript's matcher is not used, since it has no repetition, cannot look at a node's readers or into a draft, and is
slow to import.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph.builder import Builder
from onnxfix.graph.folded import absorbed_input, idle_input, upstream
from onnxfix.graph.meta_keys import REPLACES
from onnxfix.graph.nodes import consumers, op_name
from onnxfix.graph.values import rank

ELIMINATED = frozenset(["Identity", "Dropout"])  # the optimizer removes these before it fuses
_LINK = re.compile(r"(?P<anchor>\[)?(?P<ops>[\w.:|]+)\]?(?P<shared>!)?(?P<count>[*?])?")
_LONGEST = 32

Neighbours = Callable[[ir.Node], list[ir.Node]]


class _Link(NamedTuple):
    ops: frozenset[str]
    repeat: str | None
    may_be_shared: bool


@dataclass(frozen=True)
class Match:
    nodes: tuple[ir.Node, ...]  # in the order in which the data flows

    def __getitem__(self, key: int | str) -> ir.Node:
        """By position, or the first node of an operator."""
        return self.nodes[key] if isinstance(key, int) else self.all(key)[0]

    def all(self, *ops: str) -> list[ir.Node]:
        return [node for node in self.nodes if op_name(node) in ops]


class Chain:
    """Operators in a row, each of which reads the one before it, at any input.

    `A|B` is either, `A?` is optional, and `A*` repeats. `[A]` is the node that the search starts from; by default,
    the last. A value inside the chain has no other reader, unless its node is marked `A!`. Nodes in between are passed
    over if the optimizer removes them, or merges them into a neighbour, before it matches (`folded.py`).
    """

    def __init__(self, text: str) -> None:
        parts = [_LINK.fullmatch(word) for word in text.split()]
        parsed = [part for part in parts if part]
        if len(parsed) != len(parts):
            raise ValueError(f"{text!r} is no chain")
        links = [_Link(frozenset(part["ops"].split("|")), part["count"], bool(part["shared"])) for part in parsed]
        at = next((position for position, part in enumerate(parsed) if part["anchor"]), len(links) - 1)
        self._before, self._anchor, self._after = links[:at][::-1], links[at], links[at + 1 :]
        self.anchors = self._anchor.ops
        self.required = [link.ops for link in links if not link.repeat]  # a match has one operator of each set

    def matches(self, node: ir.Node) -> Iterator[Match]:
        if op_name(node) not in self.anchors or (self._after and not _may_be_inside(node, self._anchor)):
            return
        for before in _follow(self._before, producers(node), downstream=False):
            for after in _follow(self._after, readers(node) if self._after else [], downstream=True):
                yield Match((*before[::-1], node, *after))


def producers(node: ir.Node) -> list[ir.Node]:
    return list(dict.fromkeys(source for value in node.inputs if value and (source := value.producer())))


def readers(node: ir.Node) -> list[ir.Node]:
    """The nodes that read a node's first output.

    For a draft, this includes the readers of the value that it replaces.
    """
    found: list[ir.Node] = []
    for value in successions(node):
        owner = value.producer()
        found += value.consumers() if owner and owner.graph is None else consumers(value)
    return found


def feeds(node: ir.Node, value: ir.Value | None) -> bool:
    """Whether `value` is the node's result or the value that it replaces, ignoring nodes that the optimizer removes."""
    return not set(successions(node)).isdisjoint(upstream(value, _skipped_to))


def is_returned(node: ir.Node) -> bool:
    return any(value.is_graph_output() for value in successions(node))


def home(node: ir.Node) -> ir.Graph | None:
    """The graph that a node is in, or that a draft's last node is meant for."""
    owners = (value.producer() for value in successions(node))
    return next((owner.graph for owner in owners if owner is not None and owner.graph is not None), None)


def reachable(node: ir.Node, neighbours: Neighbours, through: Callable[[ir.Node], bool]) -> Iterator[ir.Node]:
    """The nodes that can be reached by `neighbours`. The walk continues only past nodes for which `through` is true."""
    seen, pending = {node}, [node]
    while pending:
        for neighbour in neighbours(pending.pop()):
            if neighbour not in seen:
                seen.add(neighbour)
                yield neighbour
                if through(neighbour):
                    pending.append(neighbour)


def barrier(op: Builder, x: ir.Value) -> ir.Value:
    """A copy that prevents a fusion. The optimizer removes an Identity, but keeps a Concat, which takes every type."""
    return op.Reshape(op.Concat(op.Reshape(x, [1]), axis=0), []) if rank(x) == 0 else op.Concat(x, axis=0)


def successions(node: ir.Node) -> Iterator[ir.Value]:
    """A node's result, and the values that it is to replace if the node is a draft."""
    value = node.outputs[0] if node.outputs else None
    while value is not None:
        yield value
        value = value.meta.get(REPLACES)


def _skipped_to(node: ir.Node) -> ir.Value | None:
    return idle_input(node) or absorbed_input(node)


def _may_be_inside(node: ir.Node, link: _Link) -> bool:
    """Whether the node's value may lie inside a chain."""
    return link.may_be_shared or not any(v.is_graph_output() or len(consumers(v)) > 1 for v in successions(node))


def _follow(
    links: Sequence[_Link], candidates: list[ir.Node], *, downstream: bool, depth: int = 0
) -> Iterator[tuple[ir.Node, ...]]:
    """Each way to match `links` from one of the candidates on. Downstream, the last value is outside the chain."""
    if not links:
        yield ()
        return
    link, rest = links[0], links[1:]
    for node in candidates if depth < _LONGEST else ():
        if op_name(node) in link.ops and ((downstream and not rest) or _may_be_inside(node, link)):
            onward, beyond = links if link.repeat == "*" else rest, readers(node) if downstream else producers(node)
            yield from ((node, *tail) for tail in _follow(onward, beyond, downstream=downstream, depth=depth + 1))
            if link.repeat == "*":  # also skipping this node would find every match twice
                continue
        if (data := _skipped_to(node)) and _may_be_inside(node, link):
            beyond = readers(node) if downstream else list(filter(None, [data.producer()]))
            yield from _follow(links, beyond, downstream=downstream, depth=depth + 1)
    if link.repeat:
        yield from _follow(rest, candidates, downstream=downstream, depth=depth)
