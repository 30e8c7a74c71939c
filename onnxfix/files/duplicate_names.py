"""Gives each value a name of its own, since the IR cannot hold a graph that defines one name twice."""

import itertools
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import onnx

from onnxfix.files import protos
from onnxfix.graph.meta_keys import Redefinition


def separate_duplicates(scopes: list[protos.Scope]) -> list[Redefinition]:
    """Rename redefinitions in place. A reader gets the nearest definition before it, and a graph output the last.

    `scopes` begins with the main graph, whose input and output names stay.
    """
    taken = {name for scope in scopes for name in _definitions(scope)}
    found: list[Redefinition] = []
    for scope in scopes:
        if isinstance(scope, onnx.GraphProto):
            found += _drop_repeats(scope.initializer, "initializer")
            if scope is scopes[0]:  # a subgraph's inputs go by position
                found += _drop_repeats(scope.input, "input")
        if repeated := [name for name, count in Counter(_definitions(scope)).items() if count > 1]:
            found += _rename(scope, repeated, taken, is_main=scope is scopes[0])
    return found


def _inputs_and_initializers(scope: protos.Scope) -> list[str]:
    if isinstance(scope, onnx.FunctionProto):
        return list(scope.input)
    return list(dict.fromkeys([info.name for info in scope.input] + [tensor.name for tensor in scope.initializer]))


def _definitions(scope: protos.Scope) -> list[str]:
    return [*_inputs_and_initializers(scope), *(name for node in scope.node for name in node.output if name)]


def _drop_repeats(entries: Any, role: Literal["input", "initializer"]) -> list[Redefinition]:
    """Keep the last of each name, as ONNX Runtime does with initializers."""
    last = {entry.name: position for position, entry in enumerate(entries)}
    dropped = [(position, entry) for position, entry in enumerate(entries) if last[entry.name] != position]
    found = [Redefinition(entry.name, role, entry != entries[last[entry.name]]) for _, entry in dropped]
    for position, _ in reversed(dropped):
        del entries[position]
    return found


def _rename(scope: protos.Scope, repeated: list[str], taken: set[str], *, is_main: bool) -> Iterator[Redefinition]:
    given = set(_inputs_and_initializers(scope)).intersection(repeated)
    suffixes = {name: itertools.count(1) for name in repeated}
    remaining = Counter(name for node in scope.node for name in node.output if name in suffixes)
    current, unread, ambiguous = {name: name for name in given}, set(given), set()
    aliases: dict[str, list[str]] = defaultdict(list)
    for node in scope.node:
        for name in _rewire(node, ChainMap(current)) & suffixes.keys():
            if name not in current:  # it is read before any definition, so the order cannot decide which is meant
                ambiguous.add(name)
            unread.discard(name)
        for position, name in enumerate(node.output):
            if name not in suffixes:
                continue
            if name in unread:  # the previous definition has no reader yet, so a later reader may have meant that one
                ambiguous.add(name)
            unread.add(name)
            remaining[name] -= 1
            current[name] = name
            if remaining[name] or name in given:
                current[name] = next(alias for n in suffixes[name] if (alias := f"{name}_{n}") not in taken)
                node.output[position] = current[name]
                taken.add(current[name])
                aliases[name].append(current[name])

    clashing = set()
    if isinstance(scope, onnx.FunctionProto):
        scope.output[:] = [current.get(name, name) for name in scope.output]
    elif is_main:
        clashing = given.intersection(info.name for info in scope.output)
    else:
        for info in scope.output:
            info.name = current.get(info.name, info.name)
    for name in repeated:
        yield Redefinition(name, "interface" if name in clashing else "value", name in ambiguous, tuple(aliases[name]))


def _rewire(node: onnx.NodeProto, current: ChainMap[str, str]) -> set[str]:
    """Point a node and its subgraphs at the current definitions, and return the outer names that they read."""
    read = set(node.input)
    node.input[:] = [current.get(name, name) for name in node.input]
    for graph in protos.subgraphs(node):
        local = {name: name for name in _definitions(graph)}
        for inner in graph.node:
            read |= _rewire(inner, current.new_child(local)) - local.keys()
        for info in graph.output:
            if info.name not in local:
                read.add(info.name)
                info.name = current.get(info.name, info.name)
    return read
